//! Tells whether a node's work may be judged next, with no other work in between.

use crate::outline::NodeId;
use crate::program::Program;
use crate::syntax::{Flow, Kind};

/// What a branch may meet first in a part of the graph.
#[derive(Clone, Copy)]
struct Ahead {
    /// A review, a Git delivery or a success.
    judgement: bool,
    /// The part's end.
    end: bool,
}

impl Ahead {
    const WORK_OR_FAILURE: Self = Self { judgement: false, end: false };
    const JUDGEMENT: Self = Self { judgement: true, end: false };
    const END: Self = Self { judgement: false, end: true };
}

impl Program {
    /// Guards are not evaluated, so it holds if any route leads to a judgement. `iterations` are those of the loops
    /// around the node, outermost first.
    pub(crate) fn may_be_judged_after(&self, mut id: NodeId, iterations: &[u64]) -> bool {
        let outline = self.outline();
        let mut iterations = iterations.iter().rev();
        while let Some(parent) = outline[id].parent {
            let children = &outline[parent].children;
            let ahead = match outline[parent].flow() {
                Some(Flow::Seq) => self.ahead_in_sequence(children.iter().filter(|child| **child > id)),
                Some(Flow::Loop { until, .. }) => {
                    let is_last = iterations.next().is_none_or(|iteration| *iteration >= self.max_iterations(parent));
                    let body = if is_last { Ahead::END } else { self.ahead_in_sequence(children) };
                    Ahead { end: body.end || until.is_some(), ..body }
                }
                _ => Ahead::END,
            };
            if ahead.judgement || !ahead.end {
                return ahead.judgement;
            }
            id = parent;
        }
        false
    }

    fn ahead_in(&self, id: NodeId) -> Ahead {
        let entry = &self.outline()[id];
        let flow = match entry.kind() {
            Kind::Executable(_) if self.is_work(entry.name()) => return Ahead::WORK_OR_FAILURE,
            Kind::Executable(_) if self.is_judgement(entry.name()) => return Ahead::JUDGEMENT,
            Kind::Executable(_) => return Ahead::END,
            Kind::Succeed { .. } => return Ahead::JUDGEMENT,
            Kind::Fail { .. } => return Ahead::WORK_OR_FAILURE,
            Kind::Group(group) => &group.flow,
        };
        if matches!(flow, Flow::Seq | Flow::Loop { .. }) {
            return self.ahead_in_sequence(&entry.children);
        }
        let branches = Vec::from_iter(entry.children.iter().map(|child| self.ahead_in(*child)));
        let end = match flow {
            Flow::Choice { .. } => branches.iter().any(|branch| branch.end),
            _ => branches.iter().all(|branch| branch.end),
        };
        Ahead { judgement: branches.iter().any(|branch| branch.judgement), end }
    }

    fn ahead_in_sequence<'a>(&self, nodes: impl IntoIterator<Item = &'a NodeId>) -> Ahead {
        for id in nodes {
            let ahead = self.ahead_in(*id);
            if ahead.judgement || !ahead.end {
                return ahead;
            }
        }
        Ahead::END
    }
}
