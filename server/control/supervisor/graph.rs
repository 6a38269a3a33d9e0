//! Carries out the interpreter's actions on the worker, and feeds it the outcomes in the order that they are recorded.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use serde_json::Value;
use zeroshot_graph::{Action, Binding, Ending, Execution, Interpreter, Outcome, Program, SessionScope};
use zeroshot_protocol::event::{Event, Failure, Level, Position, Reason};
use zeroshot_protocol::link::{Command, Job, Report};

use super::cause::Evidence;
use super::recording::{lost_worker, record_end};
use super::{Supervisor, saving};
use crate::ledger::Journal;

/// The interpreter, and what it has asked for that has not been done yet.
pub struct Course {
    program: Program,
    interpreter: Interpreter,
    actions: VecDeque<Action>,
    outcomes: usize,
}

impl Course {
    /// Brings the interpreter to where `prior` leads. What it asks for on the way was done in earlier attempts.
    pub fn replay(program: Program, prior: Vec<(u64, Outcome)>, journal: &mut Journal) -> Self {
        let ((mut interpreter, mut actions), outcomes) = (Interpreter::start(program.clone()), prior.len());
        for (execution, outcome) in prior {
            journal.push(&Event::PriorOutcome { execution, outcome: outcome.clone() });
            actions = interpreter.settle(execution, outcome);
        }
        let mut course = Self { program, interpreter, actions: VecDeque::new(), outcomes };
        course.queue(actions, journal);
        course
    }

    fn settle(&mut self, execution: u64, outcome: Outcome, journal: &mut Journal) {
        self.outcomes += 1;
        let actions = self.interpreter.settle(execution, outcome);
        self.queue(actions, journal);
    }

    /// A boundary is recorded with the outcome that led to it, so that a run that ends before its checkpoint is taken
    /// still resumes there.
    fn queue(&mut self, actions: Vec<Action>, journal: &mut Journal) {
        for action in &actions {
            if let Action::Checkpoint(boundary) = action {
                let (node, loop_iterations) = (boundary.node.to_string(), boundary.loop_iterations.clone());
                journal.push(&Event::BoundaryReached(Position {
                    node,
                    loop_iterations,
                    outcomes: self.outcomes,
                }));
            }
        }
        self.actions.extend(actions);
    }
}

impl Supervisor {
    pub(super) async fn execute(&mut self, mut course: Course) -> Result<Value, Failure> {
        self.journal.push(&Event::GraphStarted);
        let _ = self.handle.chores.set(self.worker.as_ref().ok_or_else(lost_worker)?.link.chores.clone());
        // Cancelled executions may still be changing the workspace, so nothing else goes ahead until they are gone.
        let mut voiding = HashMap::new();
        let mut evidence = Evidence::default();
        loop {
            let mut commands = Vec::new();
            while let Some(action) = course
                .actions
                .pop_front_if(|next| voiding.is_empty() || matches!(next, Action::Cancel { .. }))
            {
                match action {
                    Action::Cancel { execution, reason }
                        if self.journal.state().execution(execution).is_some() =>
                    {
                        voiding.insert(execution, reason);
                        commands.push(Command::Cancel { execution });
                    }
                    Action::Cancel { .. } => {}
                    Action::Checkpoint(_) => self.checkpoint().await?,
                    Action::Start(execution) => {
                        let job = self.job(&course.program, &execution)?;
                        evidence.started(&execution, &job.contract);
                        commands.push(Command::Execute(Box::new(job)));
                        self.journal.push(&Event::ExecutionStarted(execution));
                    }
                    Action::Finish(Ending::Succeeded { output }) => return Ok(output),
                    Action::Finish(Ending::Failed { node, reason }) => {
                        return Err(Failure { reason: reason.to_string(), cause: evidence.cause(&node) });
                    }
                    Action::Finish(Ending::Broken { cause }) => {
                        return Err(Reason::RuntimeFailed.because(cause));
                    }
                }
            }
            self.command(commands).await;

            let (execution, completion) = match self.next_report().await? {
                Report::Ended { execution, completion } => (execution, Some(completion)),
                Report::Cancelled { execution } => (execution, None),
                _ => continue,
            };
            if let Some(reason) = voiding.remove(&execution) {
                self.journal.push(&Event::ExecutionVoided { execution, reason });
            } else if let Some(completion) = completion {
                evidence.ended(execution, &completion);
                record_end(&mut self.journal, execution, completion.clone());
                course.settle(execution, completion.into(), &mut self.journal);
            }
        }
    }

    /// An agent cannot work on a full disk. Any other trouble with a checkpoint is not worth the run.
    async fn checkpoint(&mut self) -> Result<(), Failure> {
        let link = &mut self.worker.as_mut().ok_or_else(lost_worker)?.link;
        let saving = saving::checkpoint(&self.attempt, link, &mut self.journal, false);
        let Err(error) = self.handle.stop.unless_stopped(saving).await?.ok_or_else(lost_worker)? else {
            return Ok(());
        };
        let cause = format!("The checkpoint before {} failed: {error}", self.journal.state().position.node);
        if error.is_out_of_space {
            return Err(Reason::DiskSpaceExhausted.because(cause));
        }
        self.journal.push(&Event::note(Level::Warn, cause));
        Ok(())
    }

    fn job(&self, program: &Program, execution: &Execution) -> Result<Job, Failure> {
        let (plan, node) = (&self.submission.runtime, &execution.node);
        let (Some(task), Some(Binding::Agent(agent))) = (program.task(node), plan.nodes.get(node)) else {
            return Err(Reason::RuntimeFailed.because(format!("Node {node} is not bound to an agent")));
        };
        Ok(Job {
            execution: execution.into(),
            instructions: task.instructions.clone().unwrap_or_default(),
            contract: task.contract.clone(),
            timeout: task.timeout_ms.map(Duration::from_millis),
            input: execution.input.clone(),
            lane: plan.lane_of(agent),
            model: agent.model.clone(),
            effort: agent.effort,
            connections: self.submission.connections_of(agent),
            shared_session: (agent.session_scope == SessionScope::NodeInstance).then_some(execution.instance),
        })
    }
}
