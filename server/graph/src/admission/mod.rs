//! Decides whether a graph may run with a given input and runtime plan.
//!
//! The official client makes the same checks before it submits, so refusing a graph that it admits would break
//! a user, while admitting too much does not. Where the work would exceed its [`Budget`], admission therefore
//! stops looking, and the interpreter ends the run cleanly if a value or a route turns out to be missing.

mod budget;
pub(crate) mod delivery;
mod errors;
mod flow;
mod limits;
mod logic;
mod references;
pub(crate) mod requests;
mod search;
mod typing;
mod workers;

use serde_json::Value;

use self::budget::{Bounded, Budget, Exhausted};
pub use self::errors::GraphErrors;
use self::typing::Types;
use crate::outline::{Outline, ROOT};
use crate::plan::RuntimePlan;
use crate::program::{Iterations, Program};
use crate::syntax::{Edition, Graph, Profile};

pub fn admit(graph: &Graph, input: &Value, plan: &RuntimePlan) -> Result<Program, GraphErrors> {
    let outline = Outline::new(graph);
    examine(graph, &outline, Some(input), Some(plan))
        .map(|iterations| Program::new(outline, graph.edition, plan, input, iterations))
}

/// Makes the checks of [`admit`] that need no input. If `plan` is `None`, the checks of the plan are left out too.
pub fn check(graph: &Graph, plan: Option<&RuntimePlan>) -> Result<(), GraphErrors> {
    check_served(graph)?;
    examine(graph, &Outline::new(graph), None, plan)?;
    Ok(())
}

/// Refuses a graph that misuses a `builtin.request.*` worker. It is no part of [`admit`], which also replays stored runs.
pub fn check_served(graph: &Graph) -> Result<(), GraphErrors> {
    let mut problems = GraphErrors::default();
    requests::check(&Outline::new(graph), &mut problems);
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

fn examine(
    graph: &Graph,
    outline: &Outline,
    input: Option<&Value>,
    plan: Option<&RuntimePlan>,
) -> Result<Iterations, GraphErrors> {
    let mut problems = GraphErrors::default();
    limits::check_size(outline, &mut problems);
    if !problems.is_empty() {
        return Err(problems);
    }
    let (Ok(()) | Err(Exhausted)) = analyse(graph, outline, &mut problems);
    if graph.profile != Profile::Full {
        problems.add("the graph's profile must be openengine.graph.full/v1");
    }
    if let Some(Err(mismatch)) = input.map(|input| graph.initial_input.check(input)) {
        problems.add(format_args!("the input does not fit the graph's initialInput: {mismatch}"));
    }
    let iterations = limits::iterations(outline, &graph.initial_input, input.unwrap_or(&Value::Null), &mut problems);
    // The second edition's work is counted as it is done.
    if graph.edition == Edition::First {
        limits::check_work(outline, &iterations, &mut problems);
    }
    if let Some(plan) = plan {
        workers::check(outline, plan, &mut problems);
        delivery::check(graph, outline, input, plan, &mut problems);
    }
    if problems.is_empty() { Ok(iterations) } else { Err(problems) }
}

fn analyse(graph: &Graph, outline: &Outline, problems: &mut GraphErrors) -> Bounded<()> {
    let budget = Budget::new();
    let input = match outline[ROOT].group() {
        Some(root) => typing::padded(&graph.initial_input, &root.state, &budget)?,
        None => graph.initial_input.clone(),
    };
    let types = Types::new(outline, input);
    references::check(outline, &types, &budget, problems)?;
    // An unresolved name would only cause more, and misleading, errors about the flow.
    if problems.is_empty() { flow::check(outline, &types, &budget, problems) } else { Ok(()) }
}
