//! Checks the graph's executable nodes against the runtime plan.

use std::collections::BTreeMap;

use super::GraphErrors;
use super::requests::RequestWorker;
use crate::outline::Outline;
use crate::plan::{Binding, RuntimePlan};
use crate::task::Contract;

pub(super) fn check(outline: &Outline, plan: &RuntimePlan, problems: &mut GraphErrors) {
    let mut first_users = BTreeMap::new();
    for (id, node) in outline.executables() {
        let name = outline[id].name();
        let Some(binding) = plan.nodes.get(name) else {
            problems.at(name, "the runtime plan has no binding for it");
            continue;
        };
        let worker = &node.worker.0;
        let is_request = RequestWorker::named(worker).is_some();
        match (binding, &node.task.instructions) {
            (Binding::Request(_) | Binding::Agent(_), _) if is_request => {}
            (Binding::Request(_), _) => problems.at(name, format_args!("{worker} cannot have a request binding")),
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
        let usage = (&node.input, &node.task.contract, std::mem::discriminant(binding));
        let (first, first_usage) = first_users.entry(worker).or_insert((name, usage));
        // Each question has its own signals and output.
        if *first_usage != usage && !is_request {
            problems.at(name, format_args!("it shares the worker {worker} with {first}, but not its types and kind"));
        }
    }
    for name in plan.nodes.keys() {
        if outline.find(name).is_none_or(|id| outline[id].executable().is_none()) {
            problems.add(format_args!("the runtime plan binds {name}, which is not a step or a verifier"));
        }
    }
    if let Some(source) = &plan.postmortem_source
        && !matches!(plan.nodes.get(source), Some(Binding::Agent(_) | Binding::Request(Some(_))))
    {
        problems.add(format_args!("globalAgents.postmortem.sourceNode names {source}, which is not an agent"));
    }
}
