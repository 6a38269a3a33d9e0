//! Moves a branch through the graph, one node at a time.

use serde_json::Value;

use super::branch::{Attempt, Branch, BranchId, Waiting};
use super::controls::NodeResult;
use super::{Boundary, Broken, Ending, Interpreter, MAIN, Outcome, measure};
use crate::MAX_VISITS;
use crate::data::Data;
use crate::name::Name;
use crate::outline::{NodeId, Outline};
use crate::program::Program;
use crate::syntax::{AnswerSelector, Channel, Flow, Group, Kind};
use crate::task::Contract;

pub(super) enum Step {
    Enter(NodeId),
    /// The execution that the branch waits for has an outcome.
    Settle(Outcome),
    /// The node that the branch was in has completed.
    Continue,
    /// The branch's fork may enter another branch or item.
    AdvanceFork,
    /// The branch has reached a terminal node.
    End(Terminal),
}

pub(super) enum Terminal {
    Succeed { node: Name, output: Data },
    Fail { node: Name, reason: Name },
}

impl Interpreter {
    pub(super) fn run_step(&mut self, program: &Program, id: BranchId, step: Step) -> Result<(), Broken> {
        // A branch can be cancelled while one of its steps is still due.
        let Some(mut branch) = self.branches.remove(&id) else { return Ok(()) };
        let outline = program.outline();
        let next = match step {
            Step::Enter(node) => self.enter(outline, id, &mut branch, node)?,
            Step::Settle(Outcome::Error(error)) if let Some(node) = branch.unhandled(outline, error) => {
                self.abandon();
                self.batch.ending = Some(Ending::Failed { node: node.clone(), reason: Name::known("unhandled") });
                return Ok(());
            }
            Step::Settle(outcome) => self.record(outline, id, &mut branch, outcome)?,
            Step::AdvanceFork => self.advance_fork(outline, id, &mut branch),
            Step::Continue if branch.frames.is_empty() => return self.complete(outline, branch, id),
            Step::Continue => Some(self.proceed(program, &mut branch)?),
            Step::End(terminal) => return self.end(outline, &branch, id, terminal),
        };
        if let Some(step) = next {
            self.pending_steps.push((id, step));
        }
        self.branches.insert(id, branch);
        Ok(())
    }

    fn enter(
        &mut self,
        outline: &Outline,
        id: BranchId,
        branch: &mut Branch,
        node: NodeId,
    ) -> Result<Option<Step>, Broken> {
        let name = outline[node].name();
        let children = &outline[node].children;
        let group = match outline[node].kind() {
            Kind::Group(group) => group,
            Kind::Executable(executable) => {
                count(&mut self.node_visits, "visits of nodes")?;
                let input = branch.payload(name, &executable.input_bindings)?;
                self.attempt(outline, id, branch, Attempt { node, attempt: 1, input, number: None });
                return Ok(None);
            }
            Kind::Succeed { bindings, .. } => {
                let output = branch.payload(name, bindings)?;
                return Ok(Some(Step::End(Terminal::Succeed { node: name.clone(), output })));
            }
            Kind::Fail { reason } => {
                return Ok(Some(Step::End(Terminal::Fail { node: name.clone(), reason: reason.clone() })));
            }
        };
        let position = match &group.flow {
            Flow::Par { .. } | Flow::Map { .. } => {
                self.note_boundary(id, branch, name);
                return super::fork::open(outline, branch, node, group).map(Some);
            }
            Flow::Seq => 0,
            Flow::Loop { .. } => {
                count(&mut self.loop_iterations, "loop iterations")?;
                branch.loop_iterations.push(1);
                0
            }
            Flow::Choice { guards } => {
                let view = self.view(branch);
                guards.iter().position(|guard| view.holds(guard)).unwrap_or(guards.len())
            }
        };
        let child = children.get(position).ok_or_else(|| {
            Broken(format!(
                "no guard of choice {name} is true, and it has no `otherwise`; \
                 the nodes inside a par that did not join have no controls"
            ))
        })?;
        branch.open(node);
        Ok(Some(Step::Enter(*child)))
    }

    fn attempt(&mut self, outline: &Outline, id: BranchId, branch: &mut Branch, attempt: Attempt) {
        self.note_boundary(id, branch, outline[attempt.node].name());
        branch.waiting = Some(Waiting::Execution(attempt));
        self.batch.starting.push(id);
    }

    /// Nothing runs while the main branch moves. Of the nodes that it enters in one batch, only the last
    /// starts anything.
    fn note_boundary(&mut self, id: BranchId, branch: &Branch, node: &Name) {
        if id == MAIN {
            self.batch.boundary =
                Some(Boundary { node: node.clone(), loop_iterations: branch.loop_iterations.clone() });
        }
    }

    fn record(
        &mut self,
        outline: &Outline,
        id: BranchId,
        branch: &mut Branch,
        outcome: Outcome,
    ) -> Result<Option<Step>, Broken> {
        let Some(Waiting::Execution(attempt)) = branch.waiting.take() else { return Ok(None) };
        let node = attempt.node;
        let Some(executable) = outline[node].executable() else { return Ok(None) };
        let result = match outcome {
            Outcome::Error(error) if attempt.is_repeated_after(error, executable) => {
                self.attempt(outline, id, branch, Attempt { attempt: attempt.attempt + 1, number: None, ..attempt });
                return Ok(None);
            }
            Outcome::Error(error) => NodeResult::Failed(error),
            Outcome::Answer(answer) => {
                let answer = by_channel(&executable.task.contract, answer);
                for write in &executable.write_bindings {
                    // An optional field that the answer omits leaves the state as it is.
                    if let Some(value) = self.select_from_answer(branch, node, &answer, &write.value)? {
                        branch.scope.write(&write.target, value);
                    }
                }
                let signals = answer.field(Channel::Signal.field()).cloned();
                NodeResult::Answered { signals, answer: outline[node].is_answer_used.then_some(answer) }
            }
        };
        branch.results.set(node, result);
        Ok(Some(Step::Continue))
    }

    /// The value that `writer`, which has just given `own_answer`, selects from its own or an earlier answer.
    fn select_from_answer(
        &self,
        branch: &Branch,
        writer: NodeId,
        own_answer: &Data,
        selector: &AnswerSelector,
    ) -> Result<Option<Data>, Broken> {
        let select = |answer: &Data| answer.field(selector.channel.field())?.get(&selector.path).cloned();
        let view = self.view(branch);
        let writer = view.outline[writer].name();
        if selector.node == *writer {
            return Ok(select(own_answer));
        }
        match view.outline.find(&selector.node).and_then(|source| view.result(source)) {
            Some(NodeResult::Answered { answer: Some(answer), .. }) => Ok(select(answer)),
            _ => Err(Broken(format!(
                "node {writer} writes from the answer of {}, which has none: \
                 it failed, or sits in a par that did not join",
                selector.node
            ))),
        }
    }

    /// Goes on in the innermost open group, whose child has completed.
    fn proceed(&mut self, program: &Program, branch: &mut Branch) -> Result<Step, Broken> {
        let outline = program.outline();
        let Some(mut frame) = branch.frames.pop() else { return Ok(Step::Continue) };
        let entry = &outline[frame.group];
        let Some(group) = entry.group() else { return Ok(Step::Continue) };
        let next = match &group.flow {
            Flow::Seq => {
                frame.child += 1;
                entry.children.get(frame.child).copied()
            }
            Flow::Loop { until, .. } => {
                let converged = until.as_ref().is_some_and(|guard| self.view(branch).holds(guard));
                let iteration = branch.loop_iterations.pop().unwrap_or_default();
                if converged || iteration >= program.max_iterations(frame.group) {
                    set_control(branch, frame.group, group, converged);
                    None
                } else {
                    count(&mut self.loop_iterations, "loop iterations")?;
                    branch.loop_iterations.push(iteration + 1);
                    branch.results.remove_range(entry.span.clone());
                    branch.scope.start_iteration();
                    entry.children.first().copied()
                }
            }
            _ => None,
        };
        if let Some(child) = next {
            branch.frames.push(frame);
            return Ok(Step::Enter(child));
        }
        frame.outer.promote(&branch.scope, group);
        branch.scope = frame.outer;
        Ok(Step::Continue)
    }
}

impl Terminal {
    pub(super) fn into_ending(self) -> Result<Ending, Broken> {
        match self {
            Self::Succeed { node, output } => {
                measure(&output, || format!("the output of node {node}"))?;
                Ok(Ending::Succeeded { output: Value::from(&output) })
            }
            Self::Fail { node, reason } => Ok(Ending::Failed { node, reason }),
        }
    }
}

fn count(counter: &mut u64, what: &str) -> Result<(), Broken> {
    *counter += 1;
    if *counter > MAX_VISITS {
        return Err(Broken(format!("the graph took more than {MAX_VISITS} {what}")));
    }
    Ok(())
}

pub(super) fn set_control(branch: &mut Branch, node: NodeId, group: &Group, met: bool) {
    if let Some(control) = group.flow.control() {
        branch.results.set(node, NodeResult::Group(if met { control.met } else { control.unmet }));
    }
}

/// Gives a step's answer the form of a verifier's, which has a field for each channel.
fn by_channel(contract: &Contract, answer: Value) -> Data {
    match contract {
        Contract::Step { .. } => Value::from_iter([(Channel::Out.field(), answer)]).into(),
        Contract::Verifier { .. } => answer.into(),
    }
}
