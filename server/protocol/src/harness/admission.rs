//! Refuses what a plan asks of an agent and would not get.

use serde_json::{Map, Value};
use zeroshot_graph::{AgentBinding, Binding, HarnessConfig, Lane, RuntimePlan};

use super::address::check_address;
use super::{Harness, named};
use crate::submission::connections_of;

const ITS_OWN: &str = "is the server's to set";

/// What chooses a CLI's model, session, credentials or output format. This guards against mistakes, not against a
/// plan's author, whose agent can run anything.
#[derive(Clone, Copy)]
pub struct Reserved {
    /// Not for a run's environment.
    pub variables: &'static [&'static str],
    /// Not for `harnessConfig.args`. Spaces separate them.
    pub flags: &'static str,
    /// Not for `harnessConfig.options`. Spaces separate them, and dots lead into objects.
    pub options: &'static str,
}

impl Reserved {
    fn check(self, config: &HarnessConfig) -> Result<(), String> {
        if config.args.first().is_some_and(|first| !first.starts_with('-')) || config.args.iter().any(|it| it == "--") {
            return Err("harnessConfig.args: only flags and their values may be given".to_owned());
        }
        let is_given = |flag: &&str| config.args.iter().any(|argument| after_flag(argument, flag).is_some());
        if let Some(flag) = self.flags.split_whitespace().find(is_given) {
            return Err(format!("harnessConfig.args: {flag} {ITS_OWN}"));
        }
        self.check_options("harnessConfig.options", &config.options)
    }

    pub(super) fn check_options(self, field: &str, options: &Map<String, Value>) -> Result<(), String> {
        let reserved = self.options.split_whitespace().find(|path| sets(options, path));
        reserved.map_or(Ok(()), |path| Err(format!("{field}: {path} {ITS_OWN}")))
    }
}

/// Whether `options` set what is at `path`, a part of it, or something that holds it. A key may be a path too.
fn sets(options: &Map<String, Value>, path: &str) -> bool {
    options.iter().any(|(key, value)| match (path.strip_prefix(key).and_then(|rest| rest.strip_prefix('.')), value) {
        (Some(rest), Value::Object(inner)) => sets(inner, rest),
        _ => key.split('.').zip(path.split('.')).all(|(given, reserved)| given == reserved),
    })
}

/// If `argument` is this flag, the value that is joined to it, which may be empty.
pub(super) fn after_flag<'a>(argument: &'a str, flag: &str) -> Option<&'a str> {
    let rest = argument.strip_prefix(flag)?;
    rest.strip_prefix('=').or((rest.is_empty() || !flag.starts_with("--")).then_some(rest))
}

pub fn problems_in(plan: &RuntimePlan) -> Vec<String> {
    problems_with_variables(plan, &[])
}

/// `variables` are the names of the run's plain variables.
pub fn problems_with_variables(plan: &RuntimePlan, variables: &[&str]) -> Vec<String> {
    if let Err(problem) = harness_of(&plan.lane) {
        return vec![format!("runtime: {problem}")];
    }
    let problems = plan.nodes.iter().filter_map(|(node, binding)| match binding {
        Binding::Agent(agent) => check(agent, plan, variables).err().map(|it| format!("node {node}: {it}")),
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

fn check(agent: &AgentBinding, plan: &RuntimePlan, variables: &[&str]) -> Result<(), String> {
    let lane = plan.lane_of(agent);
    let harness = harness_of(lane)?;
    for (field, limit) in [("contextWindow", agent.tuning.context_window), ("maxTokens", agent.tuning.max_tokens)] {
        if limit.is_some() && !harness.takes_token_limits(lane.provider) {
            return Err(format!("{field} cannot be set for {} with the provider {}", lane.harness, lane.provider));
        }
    }
    harness.reserved().check(&agent.tuning.config)?;
    check_address(harness, lane.provider, &connections_of(agent, plan), variables)?;
    harness.check(agent)
}
