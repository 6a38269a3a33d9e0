//! Admits a submission, unless it asks something of an agent that the agent would not do.

use std::collections::BTreeSet;

use zeroshot_graph::{AgentBinding, Binding, Lane, Program, RuntimePlan};
use zeroshot_protocol::prices::Prices;
use zeroshot_protocol::secrets::{Declared, Secrets};
use zeroshot_protocol::submission::{InvalidSubmission, RESERVED_NAMES, Submission, check_name_count};

use crate::access::check_one_way;
use crate::address::check_address;
use crate::connections::{connections_of, declared_connections, needed_connections};
use crate::{Access, Harness, named};

/// Applies every rule of admission, and reports the first that is broken.
pub fn admit(submission: &Submission, secrets: &Secrets) -> Result<Program, InvalidSubmission> {
    let program = submission.admit_graph()?;
    let variables = Vec::from_iter(submission.environment.variables.keys().map(|name| name.as_str()));
    if let Some(problem) = problems_with_variables(&submission.runtime, &variables).into_iter().next() {
        return Err(InvalidSubmission::Rejected(problem));
    }
    submission.check(&program)?;
    let declared = declared_connections(submission);
    check_names(submission, &variables, &declared).map_err(InvalidSubmission::Rejected)?;
    secrets.check(&needed_connections(submission), &declared).map_err(InvalidSubmission::Connections)?;
    Ok(program)
}

fn check_names(submission: &Submission, variables: &[&str], declared: &Declared) -> Result<(), String> {
    let plan = &submission.runtime;
    let harnesses = plan.nodes.values().filter_map(|binding| match binding {
        Binding::Agent(agent) => named(plan.lane_of(agent).harness.as_str()).ok(),
        _ => None,
    });
    let reserved =
        BTreeSet::from_iter(harnesses.flat_map(|harness| harness.reserved().variables).chain(&RESERVED_NAMES));
    let hook_fields = submission.environment.connections.iter().flat_map(|(_, names)| names).map(|name| name.as_str());
    if let Some(name) = variables.iter().copied().chain(hook_fields).find(|name| reserved.contains(name)) {
        return Err(format!("the environment may not set {name}, which the server sets itself"));
    }
    check_name_count(declared.values().flatten().map(String::as_str).chain(variables.iter().copied()))
}

/// The first of a plan's models that has no price.
pub fn unpriced_model<'a>(plan: &'a RuntimePlan, prices: &Prices) -> Option<&'a str> {
    plan.nodes.values().find_map(|binding| {
        let Binding::Agent(agent) = binding else { return None };
        let lane = plan.lane_of(agent);
        let harness = named(lane.harness.as_str()).ok()?;
        let is_proxied =
            matches!(Access::of(harness, lane.provider, &connections_of(agent, plan)), Access::Proxied { .. });
        let is_priced_later = is_proxied && harness.is_model_alias(&agent.model);
        (!is_priced_later && prices.of(lane.provider, &agent.model).is_none()).then_some(agent.model.as_str())
    })
}

/// What a plan asks of its agents that they would not do.
pub fn problems_in(plan: &RuntimePlan) -> Vec<String> {
    problems_with_variables(plan, &[])
}

/// `variables` are the names of the run's plain variables.
fn problems_with_variables(plan: &RuntimePlan, variables: &[&str]) -> Vec<String> {
    if let Err(problem) = harness_of(&plan.lane) {
        return vec![format!("runtime: {problem}")];
    }
    let problems = plan.nodes.iter().filter_map(|(node, binding)| match binding {
        Binding::Agent(agent) => {
            check_agent(agent, plan, variables).err().map(|problem| format!("node {node}: {problem}"))
        }
        _ => None,
    });
    problems.collect()
}

fn harness_of(Lane { harness: name, provider }: &Lane) -> Result<&'static dyn Harness, String> {
    let harness = named(name.as_str()).map_err(|error| error.to_string())?;
    if !harness.providers().contains(provider) {
        let others = Vec::from_iter(harness.providers().iter().map(|provider| provider.as_str())).join(", ");
        return Err(format!("the harness {name} cannot use the provider {provider}, only {others}"));
    }
    Ok(harness)
}

fn check_agent(agent: &AgentBinding, plan: &RuntimePlan, variables: &[&str]) -> Result<(), String> {
    let lane = plan.lane_of(agent);
    let harness = harness_of(lane)?;
    for (field, limit) in [("contextWindow", agent.tuning.context_window), ("maxTokens", agent.tuning.max_tokens)] {
        if limit.is_some() && !harness.takes_token_limits(lane.provider) {
            return Err(format!("{field} cannot be set for {} with the provider {}", lane.harness, lane.provider));
        }
    }
    harness.reserved().check(&agent.tuning.config)?;
    let connections = connections_of(agent, plan);
    check_address(harness, lane.provider, &connections, variables)?;
    check_one_way(harness, lane.provider, &connections)?;
    harness.check(agent)
}
