//! Moves a strand through the graph, one node at a time.

use serde_json::Value;

use super::controls::Mark;
use super::strand::{Attempt, Strand, StrandId, Waiting};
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
    /// The execution that the strand waits for has an outcome.
    Settle(Outcome),
    /// The node that the strand was in has completed.
    Continue,
    /// The strand's fork may enter another branch or item.
    Spread,
    /// The strand has reached a terminal node.
    End(Terminal),
}

pub(super) enum Terminal {
    Succeed { node: Name, output: Data },
    Fail { node: Name, reason: Name },
}

impl Interpreter {
    pub(super) fn take(&mut self, program: &Program, id: StrandId, step: Step) -> Result<(), Broken> {
        // A strand can be cancelled while one of its steps is still due.
        let Some(mut strand) = self.strands.remove(&id) else { return Ok(()) };
        let outline = program.outline();
        let next = match step {
            Step::Enter(node) => self.enter(outline, id, &mut strand, node)?,
            Step::Settle(Outcome::Error(error)) if let Some(node) = strand.unhandled(outline, error) => {
                self.abandon();
                self.batch.ending = Some(Ending::Failed { node: node.clone(), reason: Name::known("unhandled") });
                return Ok(());
            }
            Step::Settle(outcome) => self.record(outline, id, &mut strand, outcome)?,
            Step::Spread => self.spread(outline, id, &mut strand),
            Step::Continue if strand.frames.is_empty() => return self.complete(outline, strand, id),
            Step::Continue => Some(self.proceed(program, &mut strand)?),
            Step::End(terminal) => return self.end(outline, &strand, id, terminal),
        };
        self.agenda.extend(next.map(|step| (id, step)));
        self.strands.insert(id, strand);
        Ok(())
    }

    fn enter(
        &mut self,
        outline: &Outline,
        id: StrandId,
        strand: &mut Strand,
        node: NodeId,
    ) -> Result<Option<Step>, Broken> {
        let (name, children) = (outline[node].name(), &outline[node].children);
        let group = match outline[node].kind() {
            Kind::Group(group) => group,
            Kind::Executable(executable) => {
                count(&mut self.node_visits, "visits of nodes")?;
                let input = strand.payload(name, &executable.input_bindings)?;
                self.attempt(outline, id, strand, Attempt { node, attempt: 1, input, number: None });
                return Ok(None);
            }
            Kind::Succeed { bindings, .. } => {
                let output = strand.payload(name, bindings)?;
                return Ok(Some(Step::End(Terminal::Succeed { node: name.clone(), output })));
            }
            Kind::Fail { reason } => {
                return Ok(Some(Step::End(Terminal::Fail { node: name.clone(), reason: reason.clone() })));
            }
        };
        let position = match &group.flow {
            Flow::Par { .. } | Flow::Map { .. } => {
                self.note_boundary(id, strand, name);
                return super::fork::open(outline, strand, node, group).map(Some);
            }
            Flow::Seq => 0,
            Flow::Loop { .. } => {
                count(&mut self.loop_iterations, "loop iterations")?;
                strand.loop_iterations.push(1);
                0
            }
            Flow::Choice { guards } => {
                let view = self.view(strand);
                guards.iter().position(|guard| view.holds(guard)).unwrap_or(guards.len())
            }
        };
        let child = children.get(position).ok_or_else(|| {
            Broken(format!(
                "no guard of choice {name} is true, and it has no `otherwise`; \
                 the nodes inside a par that did not join have no controls"
            ))
        })?;
        strand.open(node);
        Ok(Some(Step::Enter(*child)))
    }

    fn attempt(&mut self, outline: &Outline, id: StrandId, strand: &mut Strand, attempt: Attempt) {
        self.note_boundary(id, strand, outline[attempt.node].name());
        strand.waiting = Some(Waiting::Execution(attempt));
        self.batch.starting.push(id);
    }

    /// Nothing runs while the main strand moves. Of the nodes that it enters in one batch, only the last
    /// starts anything.
    fn note_boundary(&mut self, id: StrandId, strand: &Strand, node: &Name) {
        if id == MAIN {
            self.batch.boundary =
                Some(Boundary { node: node.clone(), loop_iterations: strand.loop_iterations.clone() });
        }
    }

    fn record(
        &mut self,
        outline: &Outline,
        id: StrandId,
        strand: &mut Strand,
        outcome: Outcome,
    ) -> Result<Option<Step>, Broken> {
        let Some(Waiting::Execution(attempt)) = strand.waiting.take() else { return Ok(None) };
        let node = attempt.node;
        let Some(executable) = outline[node].executable() else { return Ok(None) };
        let mark = match outcome {
            Outcome::Error(error) if attempt.is_repeated_after(error, executable) => {
                self.attempt(outline, id, strand, Attempt { attempt: attempt.attempt + 1, number: None, ..attempt });
                return Ok(None);
            }
            Outcome::Error(error) => Mark::Failed(error),
            Outcome::Answer(answer) => {
                let answer = by_channel(&executable.task.contract, answer);
                for write in &executable.write_bindings {
                    // An optional field that the answer omits leaves the state as it is.
                    if let Some(value) = self.quote(strand, node, &answer, &write.value)? {
                        strand.scope.write(&write.target, value);
                    }
                }
                let signals = answer.field(Channel::Signal.field()).cloned();
                Mark::Answered { signals, answer: outline[node].is_quoted.then_some(answer) }
            }
        };
        strand.marks.set(node, mark);
        Ok(Some(Step::Continue))
    }

    /// The value that `writer`, which has just given `own_answer`, selects from its own or an earlier answer.
    fn quote(
        &self,
        strand: &Strand,
        writer: NodeId,
        own_answer: &Data,
        selector: &AnswerSelector,
    ) -> Result<Option<Data>, Broken> {
        let select = |answer: &Data| answer.field(selector.channel.field())?.get(&selector.path).cloned();
        let view = self.view(strand);
        let writer = view.outline[writer].name();
        if selector.node == *writer {
            return Ok(select(own_answer));
        }
        match view.outline.find(&selector.node).and_then(|source| view.mark(source)) {
            Some(Mark::Answered { answer: Some(answer), .. }) => Ok(select(answer)),
            _ => Err(Broken(format!(
                "node {writer} writes from the answer of {}, which has none: \
                 it failed, or sits in a par that did not join",
                selector.node
            ))),
        }
    }

    /// Goes on in the innermost open group, whose child has completed.
    fn proceed(&mut self, program: &Program, strand: &mut Strand) -> Result<Step, Broken> {
        let outline = program.outline();
        let Some(mut frame) = strand.frames.pop() else { return Ok(Step::Continue) };
        let entry = &outline[frame.group];
        let Some(group) = entry.group() else { return Ok(Step::Continue) };
        let next = match &group.flow {
            Flow::Seq => {
                frame.child += 1;
                entry.children.get(frame.child).copied()
            }
            Flow::Loop { until, .. } => {
                let converged = until.as_ref().is_some_and(|guard| self.view(strand).holds(guard));
                let iteration = strand.loop_iterations.pop().unwrap_or_default();
                if converged || iteration >= program.max_iterations(frame.group) {
                    set_control(strand, frame.group, group, converged);
                    None
                } else {
                    count(&mut self.loop_iterations, "loop iterations")?;
                    strand.loop_iterations.push(iteration + 1);
                    strand.marks.forget(entry.span.clone());
                    strand.scope.start_iteration();
                    entry.children.first().copied()
                }
            }
            _ => None,
        };
        if let Some(child) = next {
            strand.frames.push(frame);
            return Ok(Step::Enter(child));
        }
        frame.outer.promote(&strand.scope, group);
        strand.scope = frame.outer;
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
    (*counter <= MAX_VISITS)
        .then_some(())
        .ok_or_else(|| Broken(format!("the graph took more than {MAX_VISITS} {what}")))
}

pub(super) fn set_control(strand: &mut Strand, node: NodeId, group: &Group, met: bool) {
    if let Some(control) = group.flow.control() {
        strand.marks.set(node, Mark::Group(if met { control.met } else { control.unmet }));
    }
}

/// Gives a step's answer the form of a verifier's, which has a field for each channel.
fn by_channel(contract: &Contract, answer: Value) -> Data {
    match contract {
        Contract::Step { .. } => Value::from_iter([(Channel::Out.field(), answer)]).into(),
        Contract::Verifier { .. } => answer.into(),
    }
}
