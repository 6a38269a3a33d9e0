//! A graph as a person would sketch it: the work and the ways to success, without the routing around them.
//!
//! Most nodes of a real graph only check for errors and lead to a `fail`. Whatever holds neither work nor a success
//! is left out, and a group that is left with one part is replaced by that part.

use serde_json::Value;

use crate::admission::delivery::{COMMENT_WORKER, GitWorker};
use crate::admission::requests::RequestWorker;
use crate::name::Name;
use crate::syntax::{Executable, Flow, Graph, Group, Guard, Join, Kind, Node};
use crate::task::{CONDUCTOR_WORKER, Contract};

#[derive(Clone, Debug, PartialEq)]
pub enum Diagram {
    Work {
        name: Name,
        role: Role,
    },
    Success {
        name: Name,
    },
    Sequence(Vec<Diagram>),
    Parallel {
        caption: String,
        branches: Vec<Diagram>,
    },
    /// Each branch is a [`Diagram::Conditional`], except that the last may be unconditional.
    Choice(Vec<Diagram>),
    Conditional {
        summary: String,
        condition: String,
        then: Box<Diagram>,
    },
    Loop {
        name: Name,
        limit: u64,
        until: Option<String>,
        body: Box<Diagram>,
    },
    Map {
        over: String,
        body: Box<Diagram>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Step,
    Verifier,
    GitDelivery,
    CommentDelivery,
    /// It asks a person, or waits for a time.
    Request,
    /// The server answers it at once.
    Rule,
    /// A verifier that chooses a route for the task, and does not judge the files.
    Conductor,
}

impl Diagram {
    /// The graph need not have been admitted. `input` may set the limits of loops.
    pub fn of(graph: &Graph, input: &Value) -> Self {
        fold(&graph.root, input).unwrap_or(Self::Sequence(Vec::new()))
    }

    pub fn parts(&self) -> &[Self] {
        match self {
            Self::Work { .. } | Self::Success { .. } => &[],
            Self::Sequence(parts) | Self::Choice(parts) | Self::Parallel { branches: parts, .. } => parts,
            Self::Conditional { then: part, .. } | Self::Loop { body: part, .. } | Self::Map { body: part, .. } => {
                std::slice::from_ref(part)
            }
        }
    }

    /// This diagram and all inside it, in the order of the text.
    pub fn walk(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || pending.pop().inspect(|diagram| pending.extend(diagram.parts().iter().rev())))
    }

    /// The executable nodes.
    pub fn work(&self) -> impl Iterator<Item = (&Name, Role)> {
        self.walk().filter_map(|diagram| match diagram {
            Self::Work { name, role } => Some((name, *role)),
            _ => None,
        })
    }
}

fn fold(node: &Node, input: &Value) -> Option<Diagram> {
    let name = node.name.clone();
    match &node.kind {
        Kind::Executable(executable) => Some(Diagram::Work { name, role: role_of(executable) }),
        Kind::Succeed { .. } => Some(Diagram::Success { name }),
        Kind::Fail { .. } => None,
        Kind::Group(group) => fold_group(name, group, input),
    }
}

fn fold_group(name: Name, group: &Group, input: &Value) -> Option<Diagram> {
    let kept = |(index, child): (usize, &std::sync::Arc<Node>)| {
        let diagram = fold(child, input)?;
        Some(match (&group.flow, group.flow.guards().get(index)) {
            (Flow::Choice { .. }, Some(guard)) => {
                Diagram::Conditional { summary: summary(guard), condition: guard.to_string(), then: diagram.into() }
            }
            _ => diagram,
        })
    };
    let mut parts: Vec<Diagram> = group.children.iter().enumerate().filter_map(kept).collect();
    Some(match &group.flow {
        Flow::Loop { until, max_iterations, max_iterations_input } => {
            let given = max_iterations_input.as_ref().and_then(|path| path.value_in(input)?.as_u64());
            let limit = given.unwrap_or(*max_iterations);
            let until = until.as_ref().map(Guard::to_string);
            Diagram::Loop { name, limit, until, body: parts.pop()?.into() }
        }
        Flow::Map { over, .. } => Diagram::Map { over: over.path.to_string(), body: parts.pop()?.into() },
        _ if parts.len() <= 1 => parts.pop()?,
        Flow::Seq => Diagram::Sequence(parts),
        Flow::Choice { .. } => Diagram::Choice(parts),
        Flow::Par { join } => {
            let caption = match join {
                Join::All => String::new(),
                Join::Any => "any one".to_owned(),
                Join::Quorum { count } => format!("any {count}"),
                Join::First { when } => format!("first: {}", summary(when)),
            };
            Diagram::Parallel { caption, branches: parts }
        }
    })
}

fn role_of(node: &Executable) -> Role {
    match node.task.contract {
        _ if GitWorker::named(&node.worker.0).is_some() => Role::GitDelivery,
        _ if node.worker.0 == COMMENT_WORKER => Role::CommentDelivery,
        _ if matches!(RequestWorker::named(&node.worker.0), Some(RequestWorker::Rule(_))) => Role::Rule,
        _ if RequestWorker::named(&node.worker.0).is_some() => Role::Request,
        Contract::Verifier { .. } if node.worker.0 == CONDUCTOR_WORKER => Role::Conductor,
        Contract::Verifier { .. } => Role::Verifier,
        Contract::Step { .. } => Role::Step,
    }
}

/// The guard in a few words, if it asks the same of each node that it names. Otherwise the whole guard.
fn summary(guard: &Guard) -> String {
    let labels_of = |guard: &Guard| match guard {
        Guard::In { labels, .. } => Some(Vec::from_iter(labels.iter().map(Name::as_str)).join(", ")),
        _ => None,
    };
    let shared = |guards: &[Guard]| {
        labels_of(guards.first()?).filter(|first| guards.iter().all(|other| labels_of(other).as_ref() == Some(first)))
    };
    let words = match guard {
        Guard::All(guards) => shared(guards).map(|labels| format!("all {labels}")),
        Guard::Any(guards) => shared(guards).map(|labels| format!("any {labels}")),
        other => labels_of(other),
    };
    words.unwrap_or_else(|| guard.to_string())
}
