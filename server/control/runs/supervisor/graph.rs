//! Carries out the interpreter's actions on the worker, and feeds it the outcomes in the order that they are recorded.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde_json::Value;
use zeroshot_agents::connections_of;
use zeroshot_graph::{Action, Binding, Contract, Ending, Execution, PullRequestFeedback, SessionScope, Task};
use zeroshot_protocol::event::{Event, Failure, Level, Reason};
use zeroshot_protocol::ids::ExecutionRef;
use zeroshot_protocol::link::{Command, Delivery, Job, Report};

use super::course::Course;
use super::recording::{lost_worker, record_end};
use super::{Supervisor, delivery, saving};

impl Supervisor {
    pub(super) async fn execute(&mut self, mut course: Course) -> Result<Value, Failure> {
        if !self.journal.state().graph_started {
            self.journal.push(&Event::GraphStarted);
        }
        self.open_workspace();
        // Cancelled executions may still be changing the workspace, so nothing else goes ahead until they are gone.
        let mut voiding = HashMap::new();
        loop {
            let mut commands = Vec::new();
            while let Some(action) = course.actions.pop_front_if(|next| match (next, self.journal.state()) {
                (Action::Cancel { .. }, _) => true,
                (Action::Start(it), state) if state.execution(it.number).is_none() => {
                    voiding.is_empty() && state.active.len() < course.program.concurrency()
                }
                _ => voiding.is_empty(),
            }) {
                match action {
                    Action::Cancel { execution, reason } if self.journal.state().execution(execution).is_some() => {
                        voiding.insert(execution, reason);
                        commands.push(Command::Cancel { execution });
                    }
                    Action::Cancel { .. } => {}
                    Action::Checkpoint(_) if self.submission.runtime.has_checkpoints => self.checkpoint().await?,
                    Action::Checkpoint(_) => {}
                    Action::Start(execution) => {
                        let unknown = || Reason::RuntimeFailed.because(format!("Node {} has no task", execution.node));
                        let task = course.program.task(&execution.node).ok_or_else(unknown)?;
                        commands.push(self.command_for(&execution, task, &course).ok_or_else(unknown)?);
                        // An earlier server may have recorded it, and died before the worker heard.
                        if self.journal.state().execution(execution.number).is_none() {
                            self.journal.push(&Event::ExecutionStarted(execution));
                        }
                    }
                    Action::Finish(Ending::Succeeded { output }) => {
                        return delivery::check_receipt(&course.program, course.last_outcome.as_ref(), &output)
                            .map(|()| output);
                    }
                    Action::Finish(Ending::Failed { node, reason }) => {
                        return Err(Failure { reason: reason.to_string(), cause: course.evidence.cause(&node) });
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
                Report::DeliveryState(memory) => {
                    self.journal.push(&Event::DeliveryStateSaved(memory.clone()));
                    course.memory = memory;
                    continue;
                }
                _ => continue,
            };
            if let Some(reason) = voiding.remove(&execution) {
                self.journal.push(&Event::ExecutionVoided { execution, reason });
            } else if let Some(completion) = completion.filter(|_| self.journal.state().execution(execution).is_some())
            {
                record_end(&mut self.journal, execution, completion.clone());
                let actions = course.complete(execution, completion);
                course.queue(actions, &mut self.journal);
            }
        }
    }

    /// Lets downloads ask the worker for it.
    pub(super) fn open_workspace(&self) {
        self.worker.iter().for_each(|worker| drop(self.handle.requester.set(worker.link.requester.clone())));
    }

    /// An agent cannot work on a full disk. Any other trouble with a checkpoint is not worth the run.
    async fn checkpoint(&mut self) -> Result<(), Failure> {
        let link = &mut self.worker.as_mut().ok_or_else(lost_worker)?.link;
        let saving = saving::checkpoint(&self.attempt, link, &mut self.journal, &self.services, false);
        let Err(error) = self.handle.stop.unless_stopped(saving).await?.ok_or_else(lost_worker)? else {
            return Ok(());
        };
        let cause = format!("The checkpoint before {} failed: {error}", self.journal.state().position.node);
        if error.is_out_of_space {
            return Err(Reason::DiskSpaceExhausted.because(cause));
        }
        self.journal.push(&Event::log(Level::Warn, cause));
        Ok(())
    }

    fn variables_for(&self, execution: &Execution, task: &Task) -> BTreeMap<String, String> {
        let kind = if matches!(task.contract, Contract::Step { .. }) { "step" } else { "verifier" };
        let variables = [
            ("RUN_ID", self.attempt.id().to_string()),
            ("NODE_NAME", execution.node.to_string()),
            ("NODE_KIND", kind.to_owned()),
            ("NODE_INSTANCE_ID", execution.instance.to_string()),
            ("EXECUTION_REF", ExecutionRef::from(execution).to_string()),
            ("NODE_ATTEMPT", execution.attempt.to_string()),
            ("NODE_ITERATION", execution.loop_iterations.last().unwrap_or(&0).to_string()),
        ];
        variables.map(|(name, value)| (format!("ZEROSHOT_{name}"), value)).into()
    }

    fn command_for(&self, execution: &Execution, task: &Task, course: &Course) -> Option<Command> {
        let (plan, timeout) = (&self.submission.runtime, task.timeout_ms.map(Duration::from_millis));
        Some(match plan.nodes.get(&execution.node)? {
            Binding::Agent(agent) => Command::Execute(Box::new(Job {
                execution: execution.into(),
                instructions: task.instructions.clone().unwrap_or_default(),
                contract: task.contract.clone(),
                is_review: course.program.is_review(task),
                timeout,
                input: execution.input.clone(),
                lane: plan.lane_of(agent).clone(),
                model: agent.model.clone(),
                effort: agent.effort,
                tuning: agent.tuning.clone(),
                connections: connections_of(agent, plan),
                variables: self.variables_for(execution, task),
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
                state: course.memory.clone(),
                resumed: None,
            })),
        })
    }
}
