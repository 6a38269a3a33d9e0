//! Carries out the interpreter's actions on the worker, and feeds it the outcomes in the order that they are recorded.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use serde_json::Value;
use zeroshot_graph::{
    Action, Binding, Contract, Ending, Execution, Interpreter, Name, Outcome, Program, PullRequestFeedback,
    SessionScope, Task,
};
use zeroshot_protocol::event::{DeliveryMemory, Event, Failure, Level, Position, Reason};
use zeroshot_protocol::link::{Command, Delivery, Job, Report};
use zeroshot_protocol::submission::connections_of;

use super::cause::Evidence;
use super::recording::{lost_worker, record_end};
use super::{Supervisor, delivery, saving};
use crate::ledger::Journal;

/// The interpreter, and what it has asked for that has not been done yet.
pub struct Course {
    pub program: Program,
    interpreter: Interpreter,
    actions: VecDeque<Action>,
    outcomes: usize,
    /// The node of each execution that has no outcome yet.
    unsettled: HashMap<u64, Name>,
    last_outcome: Option<(Name, Outcome)>,
    memory: DeliveryMemory,
}

impl Course {
    /// Brings the interpreter to where `prior` leads. What it asks for on the way was done in earlier attempts.
    pub fn replay(program: Program, prior: Vec<(u64, Outcome)>, memory: DeliveryMemory, journal: &mut Journal) -> Self {
        if memory != DeliveryMemory::default() {
            journal.push(&Event::Remembered(memory.clone()));
        }
        let (interpreter, mut actions) = Interpreter::start(program.clone());
        let (unsettled, last_outcome) = (HashMap::new(), None);
        let mut course =
            Self { program, interpreter, actions: VecDeque::new(), outcomes: 0, unsettled, last_outcome, memory };
        course.note_starts(&actions);
        for (execution, outcome) in prior {
            journal.push(&Event::PriorOutcome { execution, outcome: outcome.clone() });
            actions = course.settle(execution, outcome);
        }
        course.queue(actions, journal);
        course
    }

    fn settle(&mut self, execution: u64, outcome: Outcome) -> Vec<Action> {
        self.outcomes += 1;
        self.last_outcome = self.unsettled.remove(&execution).map(|node| (node, outcome.clone()));
        let actions = self.interpreter.settle(execution, outcome);
        self.note_starts(&actions);
        actions
    }

    fn note_starts(&mut self, actions: &[Action]) {
        for action in actions {
            if let Action::Start(execution) = action {
                self.unsettled.insert(execution.number, execution.node.clone());
            }
        }
    }

    /// A boundary is recorded with the outcome that led to it, so that a run that ends before its checkpoint is taken
    /// still resumes there.
    fn queue(&mut self, actions: Vec<Action>, journal: &mut Journal) {
        for action in &actions {
            if let Action::Checkpoint(boundary) = action {
                let (node, loop_iterations) = (boundary.node.to_string(), boundary.loop_iterations.clone());
                journal.push(&Event::BoundaryReached(Position { node, loop_iterations, outcomes: self.outcomes }));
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
            while let Some(action) =
                course.actions.pop_front_if(|next| voiding.is_empty() || matches!(next, Action::Cancel { .. }))
            {
                match action {
                    Action::Cancel { execution, reason } if self.journal.state().execution(execution).is_some() => {
                        voiding.insert(execution, reason);
                        commands.push(Command::Cancel { execution });
                    }
                    Action::Cancel { .. } => {}
                    Action::Checkpoint(_) => self.checkpoint().await?,
                    Action::Start(execution) => {
                        let unknown = || Reason::RuntimeFailed.because(format!("Node {} has no task", execution.node));
                        let task = course.program.task(&execution.node).ok_or_else(unknown)?;
                        evidence.started(&execution, &task.contract);
                        commands.push(self.command_for(&execution, task, &course).ok_or_else(unknown)?);
                        self.journal.push(&Event::ExecutionStarted(execution));
                    }
                    Action::Finish(Ending::Succeeded { output }) => {
                        return delivery::check_receipt(&course.program, course.last_outcome.as_ref(), &output)
                            .map(|()| output);
                    }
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
                Report::Remember(memory) => {
                    self.journal.push(&Event::Remembered(memory.clone()));
                    course.memory = memory;
                    self.command(vec![Command::Remembered]).await;
                    continue;
                }
                _ => continue,
            };
            if let Some(reason) = voiding.remove(&execution) {
                self.journal.push(&Event::ExecutionVoided { execution, reason });
            } else if let Some(completion) = completion {
                evidence.ended(execution, &completion);
                record_end(&mut self.journal, execution, completion.clone());
                let actions = course.settle(execution, completion.into());
                course.queue(actions, &mut self.journal);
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

    fn command_for(&self, execution: &Execution, task: &Task, course: &Course) -> Option<Command> {
        let (plan, timeout) = (&self.submission.runtime, task.timeout_ms.map(Duration::from_millis));
        Some(match plan.nodes.get(&execution.node)? {
            Binding::Agent(agent) => Command::Execute(Box::new(Job {
                execution: execution.into(),
                instructions: task.instructions.clone().unwrap_or_default(),
                contract: task.contract.clone(),
                timeout,
                input: execution.input.clone(),
                lane: plan.lane_of(agent),
                model: agent.model.clone(),
                effort: agent.effort,
                connections: connections_of(agent, plan),
                shared_session: (agent.session_scope == SessionScope::NodeInstance).then_some(execution.instance),
            })),
            delivery => Command::Deliver(Box::new(Delivery {
                execution: execution.into(),
                git_worker: course.program.git_delivery().map(|(_, worker)| worker.to_owned()),
                may_ask_for_repair: matches!(&task.contract, Contract::Verifier { signals, .. }
                    if signals.values().any(|labels| labels.contains("repair_required"))),
                ignores_feedback: matches!(
                    delivery,
                    Binding::GitDelivery { pull_request_feedback: PullRequestFeedback::Ignore, .. }
                ),
                timeout,
                input: execution.input.clone(),
                chain: self.attempt.chain,
                memory: course.memory.clone(),
            })),
        })
    }
}
