//! `par` and `map`: starting branches side by side, and joining them again.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::branch::{Branch, BranchId, Fork, Waiting};
use super::step::{Step, Terminal, set_control};
use super::{Action, Broken, CancelReason, Interpreter};
use crate::data::Data;
use crate::outline::{NodeId, Outline};
use crate::syntax::{Flow, Group, Join};

pub(super) fn open(outline: &Outline, branch: &mut Branch, node: NodeId, group: &Group) -> Result<Step, Broken> {
    let (items, width, window) = match &group.flow {
        Flow::Map { over, max_items } => {
            let name = outline[node].name();
            let Data::Array(items) = branch.read(name, over)? else {
                return Err(Broken(format!("map {name} runs over {over}, which is not an array")));
            };
            if items.len() as u64 > outline[node].item_limit {
                set_control(branch, node, group, false);
                return Ok(Step::Continue);
            }
            (items.clone(), items.len(), usize::try_from(*max_items).unwrap_or(usize::MAX))
        }
        _ => (Arc::default(), group.children.len(), usize::MAX),
    };
    let fork = Fork { group: node, items, width, window, entered: 0, running: BTreeSet::new(), completed: Vec::new() };
    branch.waiting = Some(Waiting::Fork(fork));
    Ok(Step::AdvanceFork)
}

impl Interpreter {
    /// Joins the branch's fork if it is decided, or else enters its next branch or item, if one is left.
    pub(super) fn advance_fork(&mut self, outline: &Outline, id: BranchId, branch: &mut Branch) -> Option<Step> {
        let Some(Waiting::Fork(fork)) = &mut branch.waiting else { return None };
        let entry = &outline[fork.group];
        let group = entry.group()?;
        let needed = match &group.flow {
            Flow::Par { join } => join.winners_needed(fork.width),
            _ => fork.width,
        };
        let met = fork.completed.len() >= needed;
        if met || (fork.entered == fork.width && fork.running.is_empty()) {
            let Some(Waiting::Fork(fork)) = branch.waiting.take() else { return None };
            self.cancel(&fork.running, CancelReason::ParallelJoin);
            set_control(branch, fork.group, group, met);
            match group.flow {
                Flow::Map { .. } => collect_items(branch, group, fork),
                _ if met => merge_winners(branch, group, fork),
                _ => {}
            }
            return Some(Step::Continue);
        }
        if fork.entered < fork.width && fork.running.len() < fork.window {
            let position = fork.entered;
            let item = fork.items.get(position).cloned();
            let child = entry.children[if item.is_some() { 0 } else { position }];
            self.last_branch += 1;
            fork.entered += 1;
            fork.running.insert(self.last_branch);
            self.branches.insert(self.last_branch, branch.child(id, position, item));
            self.pending_steps.extend([(id, Step::AdvanceFork), (self.last_branch, Step::Enter(child))]);
        }
        None
    }

    /// Hands a branch that has completed its node to the fork that waits for it.
    pub(super) fn complete(&mut self, outline: &Outline, branch: Branch, id: BranchId) -> Result<(), Broken> {
        let Some((parent, position)) = branch.origin else {
            return Err(Broken(
                "the graph ran to its end without a result; \
                 `succeed` or `fail` inside a par ends only that branch, so the par needs a node after it"
                    .to_owned(),
            ));
        };
        let is_winner = match self.fork_of(parent).and_then(|fork| outline[fork.group].flow()) {
            Some(Flow::Par { join: Join::First { when } }) => self.view(&branch).holds(when),
            _ => true,
        };
        if let Some(fork) = self.leave(parent, id)
            && is_winner
        {
            fork.completed.push((position, branch.scope, branch.results));
        }
        Ok(())
    }

    /// A terminal node ends the run, unless a `par` is around it: then it ends only that branch.
    pub(super) fn end(
        &mut self,
        outline: &Outline,
        branch: &Branch,
        id: BranchId,
        terminal: Terminal,
    ) -> Result<(), Broken> {
        let Some((parent, _)) = branch.origin else {
            self.batch.ending = Some(terminal.into_ending()?);
            return Ok(());
        };
        if let Some(fork) = self.leave(parent, id)
            && matches!(outline[fork.group].flow(), Some(Flow::Map { .. }))
        {
            let other_items = std::mem::take(&mut fork.running);
            self.cancel(&other_items, CancelReason::MapTerminal);
            self.pending_steps.push((parent, Step::End(terminal)));
        }
        Ok(())
    }

    fn fork_of(&mut self, branch: BranchId) -> Option<&mut Fork> {
        match &mut self.branches.get_mut(&branch)?.waiting {
            Some(Waiting::Fork(fork)) => Some(fork),
            _ => None,
        }
    }

    /// Takes a branch out of its parent's fork, and schedules a step for that fork.
    fn leave(&mut self, parent: BranchId, branch: BranchId) -> Option<&mut Fork> {
        // While a fork is still entering its branches, its next step is already scheduled.
        if !matches!(self.pending_steps.last(), Some((pending, Step::AdvanceFork)) if *pending == parent) {
            self.pending_steps.push((parent, Step::AdvanceFork));
        }
        let fork = self.fork_of(parent)?;
        fork.running.remove(&branch);
        Some(fork)
    }

    fn cancel(&mut self, branches: &BTreeSet<BranchId>, reason: CancelReason) {
        for id in branches {
            match self.branches.remove(id).and_then(|branch| branch.waiting) {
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

fn merge_winners(branch: &mut Branch, group: &Group, fork: Fork) {
    for (_, scope, results) in fork.completed {
        branch.scope.merge(&scope, group);
        branch.results.add_branch(results);
    }
}

fn collect_items(branch: &mut Branch, group: &Group, mut fork: Fork) {
    fork.completed.sort_by_key(|(position, ..)| *position);
    for path in &group.promoted {
        let elements = fork.completed.iter().map(|(_, scope, _)| scope.written_value(path).cloned());
        if let Some(elements) = elements.collect() {
            branch.scope.write(path, Data::Array(elements));
        }
    }
    for (_, _, results) in fork.completed {
        branch.results.add_item(results);
    }
}
