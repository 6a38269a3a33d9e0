//! The connections that a run needs. An agent's lane adds to those that its node declares.

use zeroshot_graph::{AgentBinding, Binding, RuntimePlan};
use zeroshot_protocol::secrets::{Declared, declared};
use zeroshot_protocol::submission::Submission;

use crate::fields_of;

/// Every connection that the nodes, the hooks and the source need.
pub fn declared_connections(submission: &Submission) -> Declared {
    merge([submission.preparation_connections(), connections_in(&submission.runtime)])
}

/// Every connection that a plan's nodes need.
pub fn connections_in(plan: &RuntimePlan) -> Declared {
    merge(plan.nodes.values().map(|binding| match binding {
        Binding::Agent(agent) => connections_of(agent, plan),
        delivery => declared(delivery.connections()),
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
