//! Builds the command that has a worker carry out an execution.

use std::collections::BTreeMap;
use std::time::Duration;

use zeroshot_agents::connections_of;
use zeroshot_graph::{AgentBinding, Binding, Contract, Execution, PullRequestFeedback, SessionScope, Task};
use zeroshot_protocol::ids::ExecutionRef;
use zeroshot_protocol::link::{Command, Delivery, Job};
use zeroshot_protocol::receipt::{Receipt, Review};
use zeroshot_protocol::state::RunState;

use super::Machine;

impl Machine {
    /// `None` if the node has no task or binding, which admission rules out.
    pub(super) fn command_for(&self, state: &RunState, execution: &Execution) -> Option<Command> {
        let task = self.progress.program.task(&execution.node)?;
        match self.config.submission.runtime.nodes.get(&execution.node)? {
            Binding::Agent(agent) => Some(Command::Execute(Box::new(self.job_for(execution, task, agent)))),
            _ => Some(Command::Deliver(Box::new(self.delivery_for(state, execution)?))),
        }
    }

    fn job_for(&self, execution: &Execution, task: &Task, agent: &AgentBinding) -> Job {
        let plan = &self.config.submission.runtime;
        Job {
            execution: execution.into(),
            instance: execution.instance,
            instructions: task.instructions.clone().unwrap_or_default(),
            contract: task.contract.clone(),
            is_review: self.progress.program.is_review(task),
            timeout: task.timeout_ms.map(Duration::from_millis),
            input: execution.input.clone(),
            lane: plan.lane_of(agent).clone(),
            model: agent.model.clone(),
            effort: agent.effort,
            tuning: agent.tuning.clone(),
            connections: connections_of(agent, plan),
            variables: self.variables_for(execution, task),
            shares_session: agent.session_scope == SessionScope::NodeInstance,
            steers: self.progress.steers.for_execution(execution),
            check_plan: self.check_plan(),
            must_pass_checks: self.progress.program.may_be_judged_next(execution) && !self.has_work_in_line(),
            resumed: None,
        }
    }

    pub(super) fn delivery_for(&self, state: &RunState, execution: &Execution) -> Option<Delivery> {
        let program = &self.progress.program;
        let task = program.task(&execution.node)?;
        let binding = self.config.submission.runtime.nodes.get(&execution.node)?;
        let may_ask_for_repair = matches!(&task.contract, Contract::Verifier { signals, .. }
            if signals.values().any(|labels| labels.contains("repair_required")));
        Some(Delivery {
            execution: execution.into(),
            git_worker: program.git_delivery().map(|(_, worker)| worker.to_owned()),
            may_ask_for_repair,
            ignores_feedback: matches!(
                binding,
                Binding::GitDelivery { pull_request_feedback: PullRequestFeedback::Ignore, .. }
            ),
            timeout: task.timeout_ms.map(Duration::from_millis),
            input: execution.input.clone(),
            chain: self.config.chain,
            follow_ups: self.progress.steers.follow_ups(),
            needs_approval: self.progress.project().delivery.approval == Some(true),
            check_plan: self.check_plan(),
            has_run_hooks: !state.needs_hooks,
            receipt: self.receipt(state),
            has_unheard_message: may_ask_for_repair && self.progress.steers.has_unheard(),
            round: self.progress.decisions,
            state: self.progress.delivery_state.clone(),
            resumed: None,
        })
    }

    fn receipt(&self, state: &RunState) -> Receipt {
        let mut reviews = Vec::new();
        for (node, verdict) in &self.progress.evidence.verdicts {
            if let Some(Binding::Agent(agent)) = self.config.submission.runtime.nodes.get(node) {
                reviews.push(Review { node: node.to_string(), model: agent.model.clone(), verdict: verdict.clone() });
            }
        }
        let run_url = self.config.is_page_public.then(|| self.config.page_url.clone());
        Receipt { reviews, run_url, spending: state.total_spending() }
    }

    fn variables_for(&self, execution: &Execution, task: &Task) -> BTreeMap<String, String> {
        let kind = if matches!(task.contract, Contract::Step { .. }) { "step" } else { "verifier" };
        let variables = [
            ("RUN_ID", self.config.id.to_string()),
            ("NODE_NAME", execution.node.to_string()),
            ("NODE_KIND", kind.to_owned()),
            ("NODE_INSTANCE_ID", execution.instance.to_string()),
            ("EXECUTION_REF", ExecutionRef::from(execution).to_string()),
            ("NODE_ATTEMPT", execution.attempt.to_string()),
            ("NODE_ITERATION", execution.loop_iterations.last().unwrap_or(&0).to_string()),
        ];
        variables.map(|(name, value)| (format!("ZEROSHOT_{name}"), value)).into()
    }
}
