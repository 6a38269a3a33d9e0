//! What runs one node.

use serde::Deserialize;

use super::{Connections, HarnessConfig, Lane, Tuning, Within};
use crate::name::{Invalid, require};
use crate::string_enum::string_enum;
use crate::tagged::tagged;

const MAX_MODEL_CHARACTERS: usize = 2048;
const MAX_TOKENS: u64 = 10_000_000;

string_enum!(Effort { Low = "low", Medium = "medium", High = "high", XHigh = "xhigh", Max = "max" });
string_enum!(SessionScope { Execution = "execution", NodeInstance = "node_instance" });
string_enum!(PullRequestFeedback { Consider = "consider", Ignore = "ignore" });

#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    Agent(AgentBinding),
    GitDelivery {
        connections: Connections,
        pull_request_feedback: PullRequestFeedback,
    },
    CommentDelivery {
        connections: Connections,
    },
    /// For a node that asks or waits. Client 10.19 knows no such binding, and sends an agent's, which never runs.
    Request(Option<AgentBinding>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentBinding {
    pub model: String,
    pub effort: Option<Effort>,
    pub tuning: Tuning,
    pub session_scope: SessionScope,
    /// Replaces the plan's harness and provider for this node.
    pub lane: Option<Lane>,
    pub connections: Connections,
}

impl Binding {
    /// `None` unless it is a delivery's.
    pub fn delivery_connections(&self) -> Option<&Connections> {
        match self {
            Self::GitDelivery { connections, .. } | Self::CommentDelivery { connections } => Some(connections),
            Self::Agent(_) | Self::Request(_) => None,
        }
    }

    pub(crate) fn is_delivery(&self) -> bool {
        self.delivery_connections().is_some()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum BindingKind {
    Agent,
    GitDelivery,
    CommentDelivery,
    Request,
}

tagged! {
    struct BindingSlots {
        "kind" => kind: BindingKind,
        "model" => model: String,
        "effort" => effort: Option<Effort>,
        "contextWindow" => context_window: Option<Within<MAX_TOKENS>>,
        "maxTokens" => max_tokens: Option<Within<MAX_TOKENS>>,
        "harnessConfig" => config: Option<HarnessConfig>,
        "sessionScope" => session_scope: SessionScope,
        "lane" => lane: Option<Lane>,
        "connections" => connections: Connections,
        "pullRequestFeedback" => feedback: PullRequestFeedback,
    }
    impl Binding = build;
}

impl BindingSlots {
    fn build(&mut self) -> Result<Binding, Invalid> {
        let connections = self.connections.value.take().unwrap_or_default();
        Ok(match self.kind.take()? {
            BindingKind::Agent => {
                let model = self.model.take()?;
                require!(
                    (1..=MAX_MODEL_CHARACTERS).contains(&model.chars().count()) && !model.contains(char::is_control),
                    "`model` must have 1 to {MAX_MODEL_CHARACTERS} characters, and no control character"
                );
                Binding::Agent(AgentBinding {
                    model,
                    effort: self.effort.optional(),
                    tuning: Tuning {
                        context_window: self.context_window.optional().map(|Within(tokens)| tokens),
                        max_tokens: self.max_tokens.optional().map(|Within(tokens)| tokens),
                        config: self.config.optional().unwrap_or_default().checked()?,
                    },
                    session_scope: self.session_scope.value.take().unwrap_or(SessionScope::Execution),
                    lane: self.lane.optional(),
                    connections,
                })
            }
            BindingKind::GitDelivery => Binding::GitDelivery {
                connections,
                pull_request_feedback: self.feedback.value.take().unwrap_or(PullRequestFeedback::Consider),
            },
            BindingKind::CommentDelivery => Binding::CommentDelivery { connections },
            BindingKind::Request => {
                require!(connections == Connections::default(), "a request binding takes no `connections`");
                Binding::Request(None)
            }
        })
    }
}
