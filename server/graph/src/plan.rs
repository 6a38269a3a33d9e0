//! The runtime plan: what runs each executable node.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::name::{Invalid, Name, is_identifier, require};
use crate::tagged::tagged;

const MAX_MODEL_CHARACTERS: usize = 2048;
const MAX_KEY_BYTES: usize = 128;
const MAX_VARIABLE_BYTES: usize = 128;
const MAX_VARIABLES: usize = 64;
const MAX_MEMORY_BUDGET_BYTES: u64 = 16_384;
const MAX_POSTMORTEM_MS: u64 = 600_000;

/// Declares an enum that is read, written and displayed as one word.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$meta])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const ALL: [Self; [$($word),+].len()] = [$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}
pub(crate) use words;

words!(Harness { Codex = "codex", Claude = "claude", Pi = "pi", Copilot = "copilot" });
words!(Provider {
    OpenAi = "openai",
    Anthropic = "anthropic",
    OpenRouter = "openrouter",
    Bedrock = "bedrock",
    Gateway = "gateway",
    GitHub = "github",
});
words!(Size {
    #[serde(alias = "tiny")]
    Small = "small",
    #[serde(alias = "standard")]
    Medium = "medium",
    Large = "large",
});
words!(Effort { Low = "low", Medium = "medium", High = "high", XHigh = "xhigh", Max = "max" });
words!(SessionScope { Execution = "execution", NodeInstance = "node_instance" });
words!(PullRequestFeedback { Consider = "consider", Ignore = "ignore" });

/// An agent CLI, with a provider that it can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Lane {
    pub harness: Harness,
    pub provider: Provider,
}

impl Lane {
    pub fn all() -> impl Iterator<Item = Self> {
        let lanes_of = |&harness| Provider::ALL.iter().filter_map(move |&provider| Self::new(harness, provider).ok());
        Harness::ALL.iter().flat_map(lanes_of)
    }

    fn new(harness: Harness, provider: Provider) -> Result<Self, Invalid> {
        let pairs = match provider {
            Provider::OpenAi => matches!(harness, Harness::Codex | Harness::Pi),
            Provider::Anthropic => matches!(harness, Harness::Claude | Harness::Pi),
            Provider::OpenRouter | Provider::Bedrock | Provider::Gateway => harness != Harness::Copilot,
            Provider::GitHub => harness == Harness::Copilot,
        };
        require!(pairs, "the harness {harness} cannot use the provider {provider}");
        Ok(Self { harness, provider })
    }
}

tagged! {
    struct LaneSlots {
        "harness" => harness: Harness,
        "provider" => provider: Provider,
    }
    impl Lane = build;
}

impl LaneSlots {
    fn build(&mut self) -> Result<Lane, Invalid> {
        Lane::new(self.harness.take()?, self.provider.take()?)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "WirePlan")]
pub struct RuntimePlan {
    pub harness: Harness,
    pub provider: Provider,
    pub size: Size,
    pub nodes: BTreeMap<Name, Binding>,
    pub(crate) postmortem_source: Option<Name>,
}

impl RuntimePlan {
    pub fn lane_of(&self, agent: &AgentBinding) -> Lane {
        agent.lane.unwrap_or(Lane { harness: self.harness, provider: self.provider })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WirePlan {
    harness: Harness,
    provider: Provider,
    size: Size,
    nodes: BTreeMap<Name, Binding>,
    #[serde(default, rename = "activeMemory")]
    _active_memory: ActiveMemory,
    #[serde(default)]
    global_agents: GlobalAgents,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ActiveMemory {
    repository: bool,
    graph: bool,
    budget_bytes: Within<MAX_MEMORY_BUDGET_BYTES>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GlobalAgents {
    postmortem: Postmortem,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Postmortem {
    enabled: bool,
    source_node: Option<Name>,
    timeout_ms: Within<MAX_POSTMORTEM_MS>,
}

/// A number from 1 to `MAX`, which is checked and then dropped.
#[derive(Default, Deserialize)]
#[serde(try_from = "u64")]
struct Within<const MAX: u64>;

impl<const MAX: u64> TryFrom<u64> for Within<MAX> {
    type Error = Invalid;

    fn try_from(number: u64) -> Result<Self, Invalid> {
        require!((1..=MAX).contains(&number), "{number} is not from 1 to {MAX}");
        Ok(Self)
    }
}

impl TryFrom<WirePlan> for RuntimePlan {
    type Error = Invalid;

    fn try_from(wire: WirePlan) -> Result<Self, Invalid> {
        let Lane { harness, provider } = Lane::new(wire.harness, wire.provider)?;
        let postmortem_source = wire.global_agents.postmortem.source_node;
        Ok(Self { harness, provider, size: wire.size, nodes: wire.nodes, postmortem_source })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    Agent(AgentBinding),
    GitDelivery { connections: Connections, pull_request_feedback: PullRequestFeedback },
    CommentDelivery { connections: Connections },
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentBinding {
    pub model: String,
    pub effort: Option<Effort>,
    pub session_scope: SessionScope,
    /// Replaces the plan's harness and provider for this node.
    pub lane: Option<Lane>,
    pub connections: Connections,
}

impl Binding {
    pub fn connections(&self) -> &Connections {
        match self {
            Self::Agent(AgentBinding { connections, .. })
            | Self::GitDelivery { connections, .. }
            | Self::CommentDelivery { connections } => connections,
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum BindingKind {
    Agent,
    GitDelivery,
    CommentDelivery,
}

tagged! {
    struct BindingSlots {
        "kind" => kind: BindingKind,
        "model" => model: String,
        "effort" => effort: Option<Effort>,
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
        })
    }
}

/// The environment variables that a node or a hook asks for, by the key of the connection that holds them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Vec<VariableName>>")]
pub struct Connections(BTreeMap<String, Vec<VariableName>>);

impl Connections {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[VariableName])> {
        self.0.iter().map(|(key, names)| (key.as_str(), names.as_slice()))
    }
}

impl TryFrom<BTreeMap<String, Vec<VariableName>>> for Connections {
    type Error = Invalid;

    fn try_from(connections: BTreeMap<String, Vec<VariableName>>) -> Result<Self, Invalid> {
        let mut seen = BTreeSet::new();
        for (key, names) in &connections {
            require!(
                (1..=MAX_KEY_BYTES).contains(&key.len()) && !key.contains(char::is_control),
                "a connection's key has 1 to {MAX_KEY_BYTES} bytes, and no control character"
            );
            require!(!names.is_empty(), "the connection {key:?} names no variable");
            for name in names {
                require!(seen.insert(name), "the variable {name} is listed twice");
            }
        }
        require!(seen.len() <= MAX_VARIABLES, "at most {MAX_VARIABLES} variables may be listed");
        Ok(Self(connections))
    }
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct VariableName(String);

impl VariableName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for VariableName {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        // The text is not quoted: a secret put here by mistake would end up in the message.
        require!(
            text.len() <= MAX_VARIABLE_BYTES && is_identifier(&text, "_"),
            "a variable's name has at most {MAX_VARIABLE_BYTES} letters, digits and `_`, and no digit first"
        );
        Ok(Self(text))
    }
}

impl std::str::FromStr for VariableName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.to_owned().try_into()
    }
}

impl Borrow<str> for VariableName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for VariableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
