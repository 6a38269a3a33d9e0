//! How large a graph may be, and how much work it may ask for.

use serde_json::Value;

use super::GraphErrors;
use crate::name::{MAX_COUNT, Path};
use crate::outline::Outline;
use crate::program::Iterations;
use crate::syntax::{Flow, Guard, Kind};
use crate::types::Type;
use crate::{MAX_CONCURRENCY, MAX_VISITS};

const MAX_NODES: usize = 4096;
const MAX_GUARDS: usize = 4096;
const MAX_DEPTH: usize = 64;
const MAX_ITEMS: u64 = 1024;

/// Checks what the other passes rely on: unique names, and a size that they can handle.
pub(super) fn check_size(outline: &Outline, problems: &mut GraphErrors) {
    let nodes = outline.iter().len();
    if nodes > MAX_NODES {
        problems.add(format_args!("the graph has {nodes} nodes, and the limit is {MAX_NODES}"));
    }
    let flows = outline.iter().filter_map(|(_, entry)| entry.flow());
    let guards = flows.flat_map(Flow::guards).flat_map(Guard::parts).count();
    if guards > MAX_GUARDS {
        problems.add(format_args!("the graph has {guards} guards, and the limit is {MAX_GUARDS}"));
    }
    for (id, entry) in outline.iter() {
        if outline.ancestors(id).count() == MAX_DEPTH {
            problems.at(entry.name(), format_args!("it is nested more than {MAX_DEPTH} nodes deep"));
        }
        if outline.find(entry.name()) != Some(id) {
            problems.at(entry.name(), "another node has the same name");
        }
    }
}

/// Finds each loop's limit: the input's value at `maxIterationsInput` if it has one, or else `maxIterations`.
pub(super) fn iterations(outline: &Outline, ty: &Type, input: &Value, problems: &mut GraphErrors) -> Iterations {
    let mut iterations = Iterations::new();
    for (id, entry) in outline.iter() {
        let Some(Flow::Loop { max_iterations, max_iterations_input, .. }) = entry.flow() else { continue };
        let given = max_iterations_input.as_ref().and_then(|path| {
            given_count(ty, input, path).unwrap_or_else(|problem| {
                problems.at(entry.name(), problem);
                None
            })
        });
        iterations.insert(id, given.unwrap_or(*max_iterations));
    }
    iterations
}

fn given_count(ty: &Type, input: &Value, path: &Path) -> Result<Option<u64>, String> {
    if ty.find(path).is_none_or(|found| *found.ty != Type::Integer) {
        return Err(format!("maxIterationsInput names {path}, which is not an integer in initialInput"));
    }
    let Some(value) = path.value_in(input) else { return Ok(None) };
    match value.as_u64().filter(|count| (1..=MAX_COUNT).contains(count)) {
        Some(count) => Ok(Some(count)),
        None => Err(format!("the input's {path} sets its iterations, and must be written as a whole number from 1")),
    }
}

/// The most that a node can ask for.
#[derive(Clone, Copy, Default)]
struct Work {
    executions: u64,
    concurrency: u64,
    loop_entries: u64,
}

pub(super) fn check_work(outline: &Outline, iterations: &Iterations, problems: &mut GraphErrors) {
    let mut work = vec![Work::default(); outline.iter().len()];
    for (id, entry) in outline.iter().rev() {
        let children = || entry.children.iter().map(|&child| work[child]);
        let sum = |part: fn(Work) -> u64| children().map(part).fold(0, u64::saturating_add);
        let max = |part: fn(Work) -> u64| children().map(part).max().unwrap_or_default();
        let total = Work {
            executions: sum(|work| work.executions),
            concurrency: sum(|work| work.concurrency),
            loop_entries: sum(|work| work.loop_entries),
        };
        work[id] = match entry.kind() {
            Kind::Executable(_) => Work { executions: 1, concurrency: 1, loop_entries: 0 },
            Kind::Succeed { .. } | Kind::Fail { .. } => Work::default(),
            Kind::Group(group) => match group.flow {
                Flow::Par { .. } => total,
                Flow::Seq => Work { concurrency: max(|work| work.concurrency), ..total },
                Flow::Choice { .. } => Work {
                    executions: max(|work| work.executions),
                    concurrency: max(|work| work.concurrency),
                    loop_entries: max(|work| work.loop_entries),
                },
                Flow::Loop { .. } => Work {
                    executions: total.executions.saturating_mul(iterations[&id]),
                    loop_entries: total.loop_entries.saturating_add(1).saturating_mul(iterations[&id]),
                    ..total
                },
                Flow::Map { max_items, .. } => {
                    if max_items > MAX_ITEMS {
                        problems.at(entry.name(), format_args!("maxItems may be at most {MAX_ITEMS}"));
                    }
                    Work {
                        executions: total.executions.saturating_mul(max_items),
                        concurrency: total.concurrency.saturating_mul(max_items),
                        loop_entries: total.loop_entries.saturating_mul(max_items),
                    }
                }
            },
        };
    }
    let mut check = |part: fn(Work) -> u64, limit: u64, what: &str| {
        // The last node in the text that is over the limit has no child that is.
        if let Some(id) = work.iter().rposition(|&work| part(work) > limit) {
            let most = part(work[id]);
            problems.at(outline[id].name(), format_args!("it can take {most} {what}, and the limit is {limit}"));
        }
    };
    check(|work| work.executions, MAX_VISITS, "executions");
    check(|work| work.concurrency, MAX_CONCURRENCY, "executions at once");
    check(|work| work.loop_entries, MAX_VISITS, "loop iterations");
}
