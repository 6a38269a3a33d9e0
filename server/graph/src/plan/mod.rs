//! The runtime plan: what runs each executable node.

mod binding;
mod connections;
mod lane;
mod size;
mod tuning;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use self::binding::{AgentBinding, Binding, Effort, PullRequestFeedback, SessionScope};
pub use self::connections::{Connections, VariableName};
pub use self::lane::{Lane, Provider};
pub use self::size::Size;
pub use self::tuning::{HarnessConfig, Tuning};
use crate::name::{Invalid, Name, require};
use crate::syntax::Graph;

const MAX_CONCURRENCY: u64 = 65_536;
const MAX_MEMORY_BUDGET_BYTES: u64 = 16_384;
const MAX_POSTMORTEM_MS: u64 = 600_000;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WirePlan")]
pub struct RuntimePlan {
    /// The lane of the agents that do not name their own.
    pub lane: Lane,
    /// `None` for the server's default size.
    pub size: Option<Size>,
    pub max_concurrency: Option<u64>,
    /// Without checkpoints, the workspace is saved only when the run ends.
    pub has_checkpoints: bool,
    /// Whether lessons are to be kept between runs, as they are unless a plan turns that off.
    pub asks_for_memory: bool,
    pub nodes: BTreeMap<Name, Binding>,
    pub(crate) postmortem_source: Option<Name>,
}

impl RuntimePlan {
    pub fn lane_of<'a>(&'a self, agent: &'a AgentBinding) -> &'a Lane {
        agent.lane.as_ref().unwrap_or(&self.lane)
    }

    /// Gives the graph's nodes that ask or wait a request binding, if they came with an agent's.
    pub fn bind_requests(&mut self, graph: &Graph) {
        for node in graph.request_nodes() {
            if let Some(binding) = self.nodes.get_mut(node)
                && let Binding::Agent(agent) = binding
            {
                *binding = Binding::Request(Some(agent.clone()));
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WirePlan {
    harness: Name,
    provider: Provider,
    size: Option<Size>,
    max_concurrency: Option<Within<MAX_CONCURRENCY>>,
    workspace_checkpoints: Option<bool>,
    nodes: BTreeMap<Name, Binding>,
    #[serde(default)]
    active_memory: ActiveMemory,
    #[serde(default)]
    global_agents: GlobalAgents,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ActiveMemory {
    repository: Option<bool>,
    graph: Option<bool>,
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

/// A number from 1 to `MAX`.
#[derive(Default, Deserialize)]
#[serde(try_from = "u64")]
struct Within<const MAX: u64>(u64);

impl<const MAX: u64> TryFrom<u64> for Within<MAX> {
    type Error = Invalid;

    fn try_from(number: u64) -> Result<Self, Invalid> {
        require!((1..=MAX).contains(&number), "{number} is not from 1 to {MAX}");
        Ok(Self(number))
    }
}

impl From<WirePlan> for RuntimePlan {
    fn from(wire: WirePlan) -> Self {
        let memory = wire.active_memory;
        Self {
            lane: Lane { harness: wire.harness, provider: wire.provider },
            size: wire.size,
            max_concurrency: wire.max_concurrency.map(|Within(count)| count),
            has_checkpoints: wire.workspace_checkpoints.unwrap_or(true),
            asks_for_memory: memory.repository.unwrap_or(true) || memory.graph.unwrap_or(true),
            nodes: wire.nodes,
            postmortem_source: wire.global_agents.postmortem.source_node,
        }
    }
}
