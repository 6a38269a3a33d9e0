//! `par` and `map`: starting strands side by side, and joining them again.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::step::{Step, Terminal, set_control};
use super::strand::{Fork, Strand, StrandId, Waiting};
use super::{Action, Broken, CancelReason, Interpreter};
use crate::data::Data;
use crate::outline::{NodeId, Outline};
use crate::syntax::{Flow, Group, Join};

pub(super) fn open(outline: &Outline, strand: &mut Strand, node: NodeId, group: &Group) -> Result<Step, Broken> {
    let (items, width, window) = match &group.flow {
        Flow::Map { over, max_items } => {
            let name = outline[node].name();
            let Data::Array(items) = strand.read(name, over)? else {
                return Err(Broken(format!("map {name} runs over {over}, which is not an array")));
            };
            if items.len() as u64 > outline[node].most_items {
                set_control(strand, node, group, false);
                return Ok(Step::Continue);
            }
            (items.clone(), items.len(), usize::try_from(*max_items).unwrap_or(usize::MAX))
        }
        _ => (Arc::default(), group.children.len(), usize::MAX),
    };
    let fork = Fork { group: node, items, width, window, entered: 0, running: BTreeSet::new(), arrived: Vec::new() };
    strand.waiting = Some(Waiting::Fork(fork));
    Ok(Step::Spread)
}

impl Interpreter {
    /// Joins the strand's fork if it is decided, or else enters its next branch or item, if one is left.
    pub(super) fn spread(&mut self, outline: &Outline, id: StrandId, strand: &mut Strand) -> Option<Step> {
        let Some(Waiting::Fork(fork)) = &mut strand.waiting else { return None };
        let entry = &outline[fork.group];
        let group = entry.group()?;
        let needed = match &group.flow {
            Flow::Par { join } => join.winners_needed(fork.width),
            _ => fork.width,
        };
        let met = fork.arrived.len() >= needed;
        if met || (fork.entered == fork.width && fork.running.is_empty()) {
            let Some(Waiting::Fork(fork)) = strand.waiting.take() else { return None };
            self.cancel(&fork.running, CancelReason::ParallelJoin);
            set_control(strand, fork.group, group, met);
            match group.flow {
                Flow::Map { .. } => collect_items(strand, group, fork),
                _ if met => merge_winners(strand, group, fork),
                _ => {}
            }
            return Some(Step::Continue);
        }
        if fork.entered < fork.width && fork.running.len() < fork.window {
            let position = fork.entered;
            let item = fork.items.get(position).cloned();
            let child = entry.children[if item.is_some() { 0 } else { position }];
            self.last_strand += 1;
            fork.entered += 1;
            fork.running.insert(self.last_strand);
            self.strands.insert(self.last_strand, strand.offshoot(id, position, item));
            self.agenda.extend([(id, Step::Spread), (self.last_strand, Step::Enter(child))]);
        }
        None
    }

    /// Hands a strand that has completed its node to the fork that waits for it.
    pub(super) fn complete(&mut self, outline: &Outline, strand: Strand, id: StrandId) -> Result<(), Broken> {
        let Some((parent, position)) = strand.origin else {
            return Err(Broken(
                "the graph ran to its end without a result; \
                 `succeed` or `fail` inside a par ends only that branch, so the par needs a node after it"
                    .to_owned(),
            ));
        };
        let counts = match self.fork_of(parent).and_then(|fork| outline[fork.group].flow()) {
            Some(Flow::Par { join: Join::First { when } }) => self.view(&strand).holds(when),
            _ => true,
        };
        if let Some(fork) = self.leave(parent, id).filter(|_| counts) {
            fork.arrived.push((position, strand.scope, strand.marks));
        }
        Ok(())
    }

    /// A terminal node ends the run, unless a `par` is around it: then it only takes that branch out.
    pub(super) fn end(
        &mut self,
        outline: &Outline,
        strand: &Strand,
        id: StrandId,
        terminal: Terminal,
    ) -> Result<(), Broken> {
        let Some((parent, _)) = strand.origin else {
            self.batch.ending = Some(terminal.into_ending()?);
            return Ok(());
        };
        if let Some(fork) = self.leave(parent, id)
            && matches!(outline[fork.group].flow(), Some(Flow::Map { .. }))
        {
            let other_items = std::mem::take(&mut fork.running);
            self.cancel(&other_items, CancelReason::MapTerminal);
            self.agenda.push((parent, Step::End(terminal)));
        }
        Ok(())
    }

    fn fork_of(&mut self, strand: StrandId) -> Option<&mut Fork> {
        match &mut self.strands.get_mut(&strand)?.waiting {
            Some(Waiting::Fork(fork)) => Some(fork),
            _ => None,
        }
    }

    /// Takes a strand out of its parent's fork, which will then be looked at again.
    fn leave(&mut self, parent: StrandId, strand: StrandId) -> Option<&mut Fork> {
        // While a fork is still entering its branches, its next look is already due.
        if !matches!(self.agenda.last(), Some((due, Step::Spread)) if *due == parent) {
            self.agenda.push((parent, Step::Spread));
        }
        let fork = self.fork_of(parent)?;
        fork.running.remove(&strand);
        Some(fork)
    }

    fn cancel(&mut self, strands: &BTreeSet<StrandId>, reason: CancelReason) {
        for id in strands {
            match self.strands.remove(id).and_then(|strand| strand.waiting) {
                Some(Waiting::Fork(fork)) => self.cancel(&fork.running, reason),
                Some(Waiting::Execution(attempt)) => {
                    if let Some(execution) = attempt.number {
                        self.running.remove(&execution);
                        self.batch.cancelled.push(Action::Cancel { execution, reason });
                    }
                }
                None => {}
            }
        }
    }
}

fn merge_winners(strand: &mut Strand, group: &Group, fork: Fork) {
    for (_, scope, marks) in fork.arrived {
        strand.scope.merge(&scope, group);
        strand.marks.add_branch(marks);
    }
}

fn collect_items(strand: &mut Strand, group: &Group, mut fork: Fork) {
    fork.arrived.sort_by_key(|(position, ..)| *position);
    for path in &group.promoted {
        let elements = fork.arrived.iter().map(|(_, scope, _)| scope.written_value(path).cloned());
        if let Some(elements) = elements.collect() {
            strand.scope.write(path, Data::Array(elements));
        }
    }
    for (_, _, marks) in fork.arrived {
        strand.marks.add_item(marks);
    }
}
