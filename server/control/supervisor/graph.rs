//! Carries out the interpreter's actions on the worker, and feeds it the outcomes in the order that they are recorded.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use serde_json::Value;
use zeroshot_graph::{Action, Binding, Ending, Execution, Interpreter, Program, SessionScope};
use zeroshot_protocol::event::{Event, Failure, Reason};
use zeroshot_protocol::link::{Command, Job, Report};

use super::cause::Evidence;
use super::{Supervisor, record_end};

impl Supervisor {
    pub(super) async fn execute(&mut self, program: Program) -> Result<Value, Failure> {
        self.journal.push(&Event::GraphStarted);
        let (mut interpreter, first) = Interpreter::start(program.clone());
        let mut actions = VecDeque::from(first);
        // Cancelled executions may still be changing the workspace, so nothing else goes ahead until they are gone.
        let mut voiding = HashMap::new();
        let mut evidence = Evidence::default();
        loop {
            let mut commands = Vec::new();
            while let Some(action) =
                actions.pop_front_if(|next| voiding.is_empty() || matches!(next, Action::Cancel { .. }))
            {
                match action {
                    Action::Cancel { execution, reason }
                        if self.journal.state().execution(execution).is_some() =>
                    {
                        voiding.insert(execution, reason);
                        commands.push(Command::Cancel { execution });
                    }
                    Action::Cancel { .. } | Action::Checkpoint(_) => {}
                    Action::Start(execution) => {
                        let job = self.job(&program, &execution)?;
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
                actions.extend(interpreter.settle(execution, completion.into()));
            }
        }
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
