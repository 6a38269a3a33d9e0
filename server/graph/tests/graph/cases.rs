//! Runs `tests/cases/graphs`, whose README describes the format, with scripted outcomes in place of agents.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_graph::{Ending, Execution, NodeError, Outcome, Program};

use crate::support::{Run, admit, default_plan, executables};

#[derive(Deserialize)]
struct Case {
    graph: Option<Value>,
    input: Value,
    runtime: Option<Value>,
    admission: Option<String>,
    message: Option<String>,
    #[serde(default)]
    replies: BTreeMap<String, Vec<Value>>,
    result: Option<Value>,
    #[serde(default)]
    inputs: BTreeMap<String, Option<Vec<Value>>>,
}

#[test]
fn admission_cases() {
    check_all("admit-", |case, _, admitted| match (case.admission.as_deref(), admitted) {
        (Some("accepted"), admitted) => admitted.map(drop),
        (Some("refused"), Err(message)) => check_message(case, &message),
        (expected, _) => Err(format!("expected {expected:?}")),
    });
}

#[test]
fn execution_cases() {
    check_all("run-", |case, graph, admitted| {
        let run = play(case, &admitted?)?;
        let result = match run.ending.as_ref().ok_or("the run did not end")? {
            Ending::Succeeded { output } => json!({"status": "succeeded", "output": output}),
            Ending::Failed { reason, .. } => json!({"status": "failed", "reason": reason}),
            Ending::Broken { cause } => {
                check_message(case, cause)?;
                json!({"status": "failed", "reason": "runtime_failed"})
            }
        };
        if case.result.as_ref() != Some(&result) {
            return Err(format!("the result is {result}"));
        }
        executables(graph, false)
            .into_iter()
            .try_for_each(|(node, mapped)| check_inputs(case, &run, node["name"].as_str().unwrap_or_default(), mapped))
    });
}

fn check_all(prefix: &str, check: impl Fn(&Case, &Value, Result<Program, String>) -> Result<(), String>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases/graphs");
    let mut checked = 0;
    let mut failures = Vec::new();
    for file in folder.read_dir().unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        if !name.starts_with(prefix) {
            continue;
        }
        let case: Case = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).expect(&name);
        // Only the client can print a template, so those cases are left to the end-to-end tests.
        let Some(graph) = &case.graph else { continue };
        let mut plan = default_plan(graph);
        case.runtime.iter().for_each(|patch| merge_patch(&mut plan, patch));
        let verdict = check(&case, graph, admit(graph, &case.input, &plan));
        failures.extend(verdict.err().map(|problem| format!("{name}: {problem}")));
        checked += 1;
    }
    assert!(checked > 0, "no cases in {}", folder.display());
    assert!(failures.is_empty(), "{} of {checked} cases failed:\n{}", failures.len(), failures.join("\n"));
}

fn merge_patch(value: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return value.clone_from(patch) };
    let mut fields = value.as_object().cloned().unwrap_or_default();
    for (key, change) in changes {
        match change {
            Value::Null => {
                fields.remove(key);
            }
            _ => merge_patch(fields.entry(key).or_insert(Value::Null), change),
        }
    }
    *value = fields.into();
}

fn check_message(case: &Case, message: &str) -> Result<(), String> {
    match &case.message {
        Some(expected) if message.contains(expected) => Ok(()),
        _ => Err(format!("the message is: {message}")),
    }
}

/// Settles the earliest execution whose reply is due, again and again. A timeout comes last.
fn play(case: &Case, program: &Program) -> Result<Run, String> {
    let mut run = Run::start(program.clone());
    let mut unused = case.replies.clone();
    let mut replies = BTreeMap::new();
    while run.ending.is_none() {
        for execution in run.executions().skip(replies.len()) {
            replies.insert(execution.number, next_reply(&mut unused, execution)?);
        }
        let has_started = |(node, count): (&String, &Value)| {
            run.executions().filter(|execution| execution.node.as_str() == node).count() as u64
                >= count.as_u64().unwrap()
        };
        let task = |execution: &Execution| program.task(&execution.node).unwrap();
        let due = run.running.values().find_map(|execution| {
            let reply = &replies[&execution.number];
            let is_due = reply["hang"] != true && reply["after"].as_object().into_iter().flatten().all(has_started);
            is_due.then(|| match reply.get("response") {
                Some(answer) if task(execution).contract.response_type().check(answer).is_ok() => {
                    (execution.number, Outcome::Answer(answer.clone()))
                }
                _ if reply.get("exit").is_some() => (execution.number, Outcome::Error(NodeError::Crash)),
                _ => (execution.number, Outcome::Error(NodeError::Malformed)),
            })
        });
        let timeout = || {
            let execution = run.running.values().find(|execution| task(execution).timeout_ms.is_some())?;
            Some((execution.number, Outcome::Error(NodeError::Timeout)))
        };
        let (execution, outcome) = due.or_else(timeout).ok_or("every running execution waits for ever")?;
        run.settle(execution, outcome);
    }
    Ok(run)
}

fn next_reply(unused: &mut BTreeMap<String, Vec<Value>>, execution: &Execution) -> Result<Value, String> {
    let replies = unused.entry(execution.node.to_string()).or_default();
    let suits = |reply: &Value| reply.get("for").is_none_or(|input| *input == execution.input);
    match replies.iter().position(suits) {
        Some(position) => Ok(replies.remove(position)),
        None => Err(format!("{} has no reply left for the input {}", execution.node, execution.input)),
    }
}

fn check_inputs(case: &Case, run: &Run, node: &str, mapped: bool) -> Result<(), String> {
    let Some(mut expected) = case.inputs.get(node).cloned().unwrap_or(Some(Vec::new())) else {
        return Ok(());
    };
    let executions = run.executions().filter(|execution| execution.node.as_str() == node);
    let mut inputs: Vec<_> = executions.map(|execution| execution.input.clone()).collect();
    if mapped {
        expected.sort_by_key(Value::to_string);
        inputs.sort_by_key(Value::to_string);
    }
    if inputs == expected { Ok(()) } else { Err(format!("the inputs of {node} are {}", json!(inputs))) }
}
