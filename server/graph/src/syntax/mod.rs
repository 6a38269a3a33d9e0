//! A graph as it was written: well formed, but not yet admitted.

mod guard;
mod read;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub(crate) use self::guard::{Control, Guard, Source};
use crate::admission::requests::RequestWorker;
use crate::name::{Name, Path, Reference};
use crate::task::Task;
use crate::types::Type;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub struct Graph {
    pub(crate) profile: Profile,
    pub(crate) initial_input: Type,
    policy: Policy,
    pub(crate) root: Arc<Node>,
    #[serde(default)]
    networks: NoNetworks,
    #[serde(skip)]
    pub edition: Edition,
}

/// Later clients give the same JSON another meaning, so the code that reads a graph must set its edition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edition {
    /// For client 10.19. A map with more than `maxItems` items runs none, and a graph goes on after any error.
    #[default]
    First,
    /// `maxItems` is how many items are in progress, and an error that no guard reads fails the run.
    Second,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "BTreeMap<String, IgnoredAny>")]
struct NoNetworks;

impl TryFrom<BTreeMap<String, IgnoredAny>> for NoNetworks {
    type Error = &'static str;

    fn try_from(networks: BTreeMap<String, IgnoredAny>) -> Result<Self, Self::Error> {
        networks.is_empty().then_some(Self).ok_or("this server does not let agents message each other")
    }
}

impl Graph {
    /// The fields that every input must have.
    pub fn required_input(&self) -> impl Iterator<Item = &Name> {
        self.initial_input.fields().filter(|(_, field)| field.required).map(|(name, _)| name)
    }

    /// What the agent of that name is told.
    pub fn instructions(&self, node: &Name) -> Option<&str> {
        self.root.instructions(node)
    }

    /// The nodes that the server answers itself.
    pub(crate) fn request_nodes(&self) -> Vec<&Name> {
        let mut found = Vec::new();
        let mut pending = vec![&self.root];
        while let Some(node) = pending.pop() {
            match &node.kind {
                Kind::Executable(it) if RequestWorker::named(&it.worker.0).is_some() => found.push(&node.name),
                Kind::Group(group) => pending.extend(&group.children),
                _ => {}
            }
        }
        found
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) enum Profile {
    #[serde(rename = "openengine.graph.full/v1")]
    Full,
    #[serde(rename = "openengine.graph.single-worker/v1")]
    SingleWorker,
}

/// Every graph must have a policy, though it has no effect.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Policy {
    policy: Reference,
    default: PolicyDefault,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum PolicyDefault {
    Deny,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Node {
    pub name: Name,
    pub kind: Kind,
}

impl Node {
    fn instructions(&self, node: &Name) -> Option<&str> {
        match &self.kind {
            Kind::Executable(executable) if self.name == *node => executable.task.instructions.as_deref(),
            Kind::Group(group) => group.children.iter().find_map(|child| child.instructions(node)),
            _ => None,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Kind {
    Executable(Box<Executable>),
    Group(Box<Group>),
    Succeed { output: Type, bindings: Vec<InputBinding> },
    Fail { reason: Name },
}

/// A `step` or a `verifier`.
#[derive(Debug, PartialEq)]
pub(crate) struct Executable {
    pub worker: Reference,
    pub task: Task,
    pub input: Type,
    pub input_bindings: Vec<InputBinding>,
    pub write_bindings: Vec<WriteBinding>,
    pub attempts: u64,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Group {
    pub state: Type,
    pub promoted: BTreeSet<Path>,
    pub flow: Flow,
    /// Never empty. A loop or a map has one child: its body.
    pub children: Vec<Arc<Node>>,
}

/// How a group runs its children.
#[derive(Debug, PartialEq)]
pub(crate) enum Flow {
    Seq,
    /// Each guard leads to the child in its position. A child beyond them is the `otherwise`.
    Choice {
        guards: Vec<Guard>,
    },
    Par {
        join: Join,
    },
    Loop {
        until: Option<Guard>,
        max_iterations: u64,
        max_iterations_input: Option<Path>,
    },
    Map {
        over: Selector,
        max_items: u64,
    },
}

#[derive(Debug, PartialEq)]
pub(crate) enum Join {
    All,
    Any,
    Quorum { count: u64 },
    First { when: Guard },
}

impl Join {
    pub fn winners_needed(&self, branches: usize) -> usize {
        match self {
            Self::All => branches,
            Self::Any | Self::First { .. } => 1,
            Self::Quorum { count } => usize::try_from(*count).unwrap_or(usize::MAX),
        }
    }
}

/// The one control that a `loop`, a `map` or a `par` sets when it completes.
#[derive(Clone, Copy)]
pub(crate) struct GroupControl {
    pub field: &'static str,
    /// The label for a group that met its condition: it joined, converged or did not overflow.
    pub met: &'static str,
    pub unmet: &'static str,
}

impl Flow {
    pub fn guards(&self) -> &[Guard] {
        match self {
            Self::Choice { guards } => guards,
            Self::Loop { until, .. } => until.as_slice(),
            Self::Par { join: Join::First { when } } => std::slice::from_ref(when),
            _ => &[],
        }
    }

    pub fn control(&self) -> Option<GroupControl> {
        let (field, met, unmet) = match self {
            Self::Seq | Self::Choice { .. } => return None,
            Self::Par { join: Join::First { .. } } => ("raced", "satisfied", "no_satisfier"),
            Self::Par { .. } => ("joined", "reached", "quorum_unreachable"),
            Self::Loop { .. } => ("terminated", "converged", "exhausted"),
            Self::Map { .. } => ("overflow", "ok", "overflow"),
        };
        Some(GroupControl { field, met, unmet })
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Selector {
    pub source: Origin,
    pub path: Path,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    State,
    /// The current item of the innermost map.
    Item,
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.source {
            Origin::State => write!(f, "state.{}", self.path),
            Origin::Item => write!(f, "item.{}", self.path),
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct InputBinding {
    pub target: Path,
    pub value: Selector,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WriteBinding {
    pub target: Path,
    pub value: AnswerSelector,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AnswerSelector {
    pub node: Name,
    pub channel: Channel,
    pub path: Path,
}

impl std::fmt::Display for AnswerSelector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{} of {}", self.channel.field(), self.path, self.node)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Channel {
    Out,
    Signal,
    Diagnostic,
}

impl Channel {
    /// The field of a verifier's answer that holds this channel.
    pub fn field(self) -> &'static str {
        match self {
            Self::Out => "output",
            Self::Signal => "signals",
            Self::Diagnostic => "diagnostic",
        }
    }
}
