//! Decides whether a graph may run with a given input and runtime plan.

mod limits;
mod rejection;

use serde_json::Value;

pub use self::rejection::Rejection;
use crate::outline::Outline;
use crate::plan::{Binding, RuntimePlan};
use crate::program::Program;
use crate::syntax::{Graph, Profile};

pub fn admit(graph: &Graph, input: &Value, plan: &RuntimePlan) -> Result<Program, Rejection> {
    let mut problems = Rejection::default();
    let outline = Outline::new(&graph.root);
    limits::check_size(&outline, &mut problems);
    if !problems.is_empty() {
        return Err(problems);
    }
    if graph.profile != Profile::Full {
        problems.add("the graph's profile must be openengine.graph.full/v1");
    }
    if let Err(mismatch) = graph.initial_input.check(input) {
        problems.add(format_args!("the input does not fit the graph's initialInput: {mismatch}"));
    }
    let iterations = limits::iterations(&outline, &graph.initial_input, input, &mut problems);
    limits::check_work(&outline, &iterations, &mut problems);
    for (id, executable) in outline.executables() {
        match plan.nodes.get(outline[id].name()) {
            None => problems.at(outline[id].name(), "the runtime plan has no binding for it"),
            Some(Binding::Agent(_)) if executable.task.instructions.is_none() => {
                problems.at(outline[id].name(), "an agent needs instructions");
            }
            Some(_) => {}
        }
    }
    if problems.is_empty() { Ok(Program::new(outline, input, iterations)) } else { Err(problems) }
}
