//! The built-in workers that ask a person, wait for a time or apply a rule: what a node must declare to use one, and
//! where it may be.

use super::GraphErrors;
use crate::name::{Labels, Name};
use crate::outline::{NodeId, Outline};
use crate::syntax::{Executable, Flow};
use crate::task::Contract;
use crate::types::Type;

const PREFIX: &str = "builtin.request.";

/// The server answers for these workers itself, whatever their binding. No model may give a person's approval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestWorker {
    Ask,
    Wait,
    Rule(Rule),
}

/// A question that the server answers at once, from what it knows of the run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Whether the change touches a path that the project calls critical.
    Critical,
    /// Whether every review since the last work has accepted the change.
    Tally,
}

impl RequestWorker {
    /// The longest that either may wait.
    pub const MAX_MILLISECONDS: u64 = 30 * 24 * 3600 * 1000;

    pub(crate) fn named(worker: &str) -> Option<Self> {
        match worker.strip_prefix(PREFIX)? {
            "ask@1" => Some(Self::Ask),
            "wait@1" => Some(Self::Wait),
            "critical@1" => Some(Self::Rule(Rule::Critical)),
            "tally@1" => Some(Self::Rule(Rule::Tally)),
            _ => None,
        }
    }
}

pub(super) fn check(outline: &Outline, problems: &mut GraphErrors) {
    for (id, node) in outline.executables() {
        let worker = &node.worker.0;
        let verdict = match RequestWorker::named(worker) {
            Some(RequestWorker::Ask) => check_place(outline, id).and_then(|()| check_ask(node)),
            Some(RequestWorker::Wait) => check_place(outline, id).and_then(|()| check_wait(node)),
            Some(RequestWorker::Rule(rule)) => check_place(outline, id).and_then(|()| check_rule(node, rule)),
            None if worker.starts_with(PREFIX) => {
                Err(format!("this server does not serve {worker}, and no model may answer in its place"))
            }
            None => Ok(()),
        };
        if let Err(problem) = verdict {
            problems.at(outline[id].name(), problem);
        }
    }
}

/// The whole run waits, so nothing may run beside the node.
fn check_place(outline: &Outline, id: NodeId) -> Result<(), String> {
    let forks = |group: &NodeId| matches!(outline[*group].flow(), Some(Flow::Par { .. } | Flow::Map { .. }));
    match outline.ancestors(id).find(forks) {
        Some(group) => {
            Err(format!("a node that the server answers may not be in a par or map, as {} is", outline[group].name()))
        }
        None => Ok(()),
    }
}

fn check_ask(node: &Executable) -> Result<(), String> {
    let Contract::Verifier { output, diagnostic, .. } = &node.task.contract else {
        return Err("a node that asks must be a verifier".to_owned());
    };
    let has_text = node.input == only_string("text");
    let asks_its_instructions = is_empty(&node.input) && node.task.instructions.is_some();
    if !has_text && !asks_its_instructions {
        return Err("its input must be a record with one required string, text".to_owned());
    }
    let is_scalar = |ty: &Type| !matches!(ty, Type::Null | Type::Array { .. } | Type::Record { .. });
    let is_flat =
        matches!(output, Type::Null | Type::Record { .. }) && output.fields().all(|(_, it)| is_scalar(&it.ty));
    if !is_flat {
        return Err("its output must be a record of booleans, numbers, strings and enums".to_owned());
    }
    if node.task.timeout_ms.is_some_and(|timeout| timeout > RequestWorker::MAX_MILLISECONDS) {
        return Err("a question may stay open for at most 30 days (timeoutMs)".to_owned());
    }
    check_diagnostic(diagnostic)
}

fn check_wait(node: &Executable) -> Result<(), String> {
    let Contract::Verifier { output, signals, diagnostic } = &node.task.contract else {
        return Err("a node that waits must be a verifier".to_owned());
    };
    let is_known =
        |name: &Name, ty: &Type| matches!((name.as_str(), ty), ("dueAt", Type::String) | ("durationMs", Type::Integer));
    if node.input.fields().next().is_none() || !node.input.fields().all(|(name, field)| is_known(name, &field.ty)) {
        return Err("its input must be a record with a string dueAt, an integer durationMs, or both".to_owned());
    }
    let only_elapses = signals.len() == 1 && signals.get("wait").is_some_and(|labels| labels.contains("elapsed"));
    if *output != Type::Null || !only_elapses {
        return Err("its output must be null, and its one signal wait, with the label elapsed".to_owned());
    }
    if node.task.timeout_ms.is_some() {
        return Err("a node that waits takes no timeoutMs".to_owned());
    }
    check_diagnostic(diagnostic)
}

fn check_rule(node: &Executable, rule: Rule) -> Result<(), String> {
    let (output, signal, labels) = match rule {
        Rule::Critical => ("base", "change", ["critical", "ordinary"]),
        Rule::Tally => ("findings", "reviews", ["clear", "rejected"]),
    };
    let contract = Contract::Verifier {
        output: only_string(output),
        signals: [(Name::known(signal), Labels::known(&labels))].into(),
        diagnostic: only_string("message"),
    };
    if node.task.contract == contract && is_empty(&node.input) {
        return Ok(());
    }
    Err(format!(
        "it must be a verifier with no input, the required strings {output} as its output and message as its \
         diagnostic, and the signal {signal} with the labels {}",
        labels.join(" and ")
    ))
}

fn check_diagnostic(diagnostic: &Type) -> Result<(), String> {
    if *diagnostic == Type::Null || *diagnostic == only_string("message") {
        return Ok(());
    }
    Err("its diagnostic must be a record with one required string, message".to_owned())
}

fn only_string(field: &'static str) -> Type {
    Type::record([(Name::known(field), Type::String)])
}

fn is_empty(ty: &Type) -> bool {
    *ty == Type::Null || *ty == Type::record([])
}
