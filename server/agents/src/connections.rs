//! The connections that a run needs. An agent's lane adds to those that its node declares.

use zeroshot_graph::{AgentBinding, Binding, RuntimePlan};
use zeroshot_protocol::secrets::{Declared, declared};
use zeroshot_protocol::submission::Submission;

use crate::fields_of;

/// Every connection that the nodes, the hooks and the source need.
pub fn needed_connections(submission: &Submission) -> Declared {
    merge([submission.preparation_connections(), connections_in(&submission.runtime)])
}

/// Adds those of the agents that client 10.19 binds to nodes that ask or wait. It expects to hear of these too.
pub fn declared_connections(submission: &Submission) -> Declared {
    let plan = &submission.runtime;
    let unused = plan.nodes.values().filter_map(|binding| match binding {
        Binding::Request(Some(agent)) => Some(connections_of(agent, plan)),
        _ => None,
    });
    merge(unused.chain([needed_connections(submission)]))
}

/// Every connection that a plan's nodes need.
pub fn connections_in(plan: &RuntimePlan) -> Declared {
    merge(plan.nodes.values().map(|binding| match binding {
        Binding::Agent(agent) => connections_of(agent, plan),
        other => other.delivery_connections().map(declared).unwrap_or_default(),
    }))
}

/// What an agent declares, and whatever its lane needs beyond that.
pub fn connections_of(agent: &AgentBinding, plan: &RuntimePlan) -> Declared {
    let mut all = declared(&agent.connections);
    let lane = plan.lane_of(agent);
    for names in fields_of(lane) {
        if !all.values().flatten().any(|name| names.contains(&name.as_str())) {
            all.entry(lane.provider.to_string()).or_default().insert(names[0].to_owned());
        }
    }
    all
}

fn merge(parts: impl IntoIterator<Item = Declared>) -> Declared {
    let mut all = Declared::new();
    for (key, names) in parts.into_iter().flatten() {
        all.entry(key).or_default().extend(names);
    }
    all
}
