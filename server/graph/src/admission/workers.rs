//! Checks the graph's executable nodes against the runtime plan.

use std::collections::BTreeMap;

use super::GraphErrors;
use crate::outline::Outline;
use crate::plan::{Binding, RuntimePlan};
use crate::task::Contract;

/// Workers that ask a person or wait. A client binds them to an agent, which would then give the approval.
const REQUEST_WORKERS: &str = "builtin.request.";

pub(super) fn refuse_requests(outline: &Outline, problems: &mut GraphErrors) {
    for (id, node) in outline.executables() {
        let worker = &node.worker.0;
        if worker.starts_with(REQUEST_WORKERS) {
            let problem = format_args!("this server does not serve {worker}, and no model may answer in its place");
            problems.at(outline[id].name(), problem);
        }
    }
}

pub(super) fn check(outline: &Outline, plan: &RuntimePlan, problems: &mut GraphErrors) {
    let mut first_users = BTreeMap::new();
    for (id, node) in outline.executables() {
        let name = outline[id].name();
        let Some(binding) = plan.nodes.get(name) else {
            problems.at(name, "the runtime plan has no binding for it");
            continue;
        };
        match (binding, &node.task.instructions) {
            (Binding::Agent(_), None) => problems.at(name, "an agent needs instructions"),
            (Binding::GitDelivery { .. } | Binding::CommentDelivery { .. }, Some(_)) => {
                problems.at(name, "a delivery node takes no instructions");
            }
            _ => {}
        }
        match (&node.task.contract, binding, node.attempts) {
            (Contract::Step { .. }, _, 2..) => problems.at(name, "a step has exactly 1 attempt"),
            (_, Binding::GitDelivery { .. }, 2..) => problems.at(name, "Git delivery has exactly 1 attempt"),
            (_, _, 3..) => problems.at(name, "a verifier has at most 2 attempts"),
            _ => {}
        }
        let worker = &node.worker.0;
        let usage = (&node.input, &node.task.contract, std::mem::discriminant(binding));
        let (first, first_usage) = first_users.entry(worker).or_insert((name, usage));
        if *first_usage != usage {
            problems.at(name, format_args!("it shares the worker {worker} with {first}, but not its types and kind"));
        }
    }
    for name in plan.nodes.keys() {
        if outline.find(name).is_none_or(|id| outline[id].executable().is_none()) {
            problems.add(format_args!("the runtime plan binds {name}, which is not a step or a verifier"));
        }
    }
    if let Some(source) = &plan.postmortem_source
        && !matches!(plan.nodes.get(source), Some(Binding::Agent(_)))
    {
        problems.add(format_args!("globalAgents.postmortem.sourceNode names {source}, which is not an agent"));
    }
}
