//! What control itself asks of a run that delivers.

use serde_json::Value;
use zeroshot_graph::{GitWorker, Name, Outcome, Program};
use zeroshot_protocol::event::{Failure, Reason};
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::link::RunSpec;
use zeroshot_protocol::secrets::FORWARDING;

use super::failure_summary::diagnostic_message;

/// A missing token is better found before the agents have been paid than after.
pub fn check_token(program: &Program, spec: &RunSpec) -> Result<(), Failure> {
    let makes_pull = git_worker(program).is_some_and(|(_, worker)| worker.mode != "push");
    let of_comment = spec.comment_destination.as_ref().map(|comment| comment.project.clone());
    match of_comment.or(spec.source.project().filter(|_| makes_pull)) {
        Some(project) if spec.token_for(&project).is_none() => {
            let field = project.kind.token_field();
            let base = &project.base;
            let how = if project.kind == ForgeKind::GitHub { FORWARDING } else { "" };
            Err(Reason::RuntimeUnavailable
                .because(format!("Delivery to {base} needs {field} in its node's connections{how}")))
        }
        _ => Ok(()),
    }
}

/// A graph with a Git delivery succeeds only on that node's success: the last outcome of the run, and part of its output.
pub fn check_delivered(program: &Program, last: Option<&(Name, Outcome)>, output: &Value) -> Result<(), Failure> {
    let Some((node, worker)) = git_worker(program) else { return Ok(()) };
    let problem = match last {
        Some((last, Outcome::Answer(answer))) if last == node => match &answer["signals"]["delivery"] {
            outcome if outcome != worker.success() => {
                format!("{node} answered {outcome}: {}", diagnostic_message(&answer["diagnostic"]))
            }
            _ if !contains(output, &answer["output"]) => {
                format!("its output does not hold the receipt of {node}")
            }
            _ => return Ok(()),
        },
        _ => format!("the last thing that it did was not a successful {node}"),
    };
    Err(Reason::DeliveryUnconfirmed.because(format!("The graph claims success, but {problem}")))
}

/// Whether `outcome`, of the graph's Git delivery, is its success.
pub fn has_delivered(program: &Program, outcome: &Outcome) -> bool {
    match (git_worker(program), outcome) {
        (Some((_, worker)), Outcome::Answer(answer)) => answer["signals"]["delivery"] == worker.success(),
        _ => false,
    }
}

/// Whether the run's latest outcome is a merge.
pub fn has_merged(program: &Program, last: Option<&(Name, Outcome)>) -> bool {
    let (Some((delivery, worker)), Some((node, outcome))) = (git_worker(program), last) else { return false };
    worker.mode == "merge" && node == delivery && has_delivered(program, outcome)
}

fn git_worker(program: &Program) -> Option<(&Name, GitWorker)> {
    program.git_delivery().and_then(|(node, worker)| Some((node, GitWorker::named(worker)?)))
}

fn contains(value: &Value, wanted: &Value) -> bool {
    match value {
        _ if value == wanted => true,
        Value::Object(fields) => fields.values().any(|field| contains(field, wanted)),
        Value::Array(items) => items.iter().any(|item| contains(item, wanted)),
        _ => false,
    }
}
