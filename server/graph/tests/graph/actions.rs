//! What the cases cannot see: numbering, cancellations and checkpoints.

use serde_json::{Value, json};
use zeroshot_graph::{Action, Boundary, Execution, NodeError, Outcome};

use crate::build::*;
use crate::support::Run;

const DONE: Outcome = Outcome::Answer(Value::Null);

fn start(nodes: impl IntoIterator<Item = Value>, items: usize) -> Run {
    Run::start(program(nodes, &input(items, "")).unwrap())
}

/// The actions since the last call, one line each.
fn new_actions(run: &mut Run) -> Vec<String> {
    let line = |action| match action {
        Action::Cancel { execution, reason } => format!("cancel {execution}: {reason}"),
        Action::Checkpoint(Boundary { node, loop_iterations }) => {
            format!("checkpoint {node} {loop_iterations:?}")
        }
        Action::Start(Execution { number, node, instance, map_indices, attempt, .. }) => {
            format!("start {number}: {node}{map_indices:?}, instance {instance}, attempt {attempt}")
        }
        Action::Finish(_) => "finish".to_owned(),
    };
    run.actions.drain(..).map(line).collect()
}

#[test]
fn attempts_and_iterations_share_an_instance_and_each_has_a_checkpoint() {
    let mut run = start([repeat("rounds", 2, verifier("v"))], 0);
    assert_eq!(new_actions(&mut run), ["checkpoint v [1]", "start 1: v[], instance 1, attempt 1"]);

    run.settle(1, Outcome::Error(NodeError::Crash));
    assert_eq!(new_actions(&mut run), ["checkpoint v [1]", "start 2: v[], instance 1, attempt 2"]);

    run.settle(2, Outcome::Error(NodeError::Crash));
    assert_eq!(new_actions(&mut run), ["checkpoint v [2]", "start 3: v[], instance 1, attempt 1"]);
}

#[test]
fn nodes_that_start_together_are_numbered_by_item_and_then_by_text() {
    let mut run = start([map("each", 2, par("both", join("all"), [step("b"), step("a")]))], 2);

    assert_eq!(
        new_actions(&mut run),
        [
            "checkpoint each []",
            "start 1: b[0], instance 1, attempt 1",
            "start 2: a[0], instance 2, attempt 1",
            "start 3: b[1], instance 3, attempt 1",
            "start 4: a[1], instance 4, attempt 1",
        ]
    );
}

#[test]
fn a_loser_is_cancelled_before_the_next_checkpoint_and_its_outcome_is_ignored() {
    let mut run = start([par("race", join("any"), [step("a"), step("b")]), step("next")], 0);
    new_actions(&mut run);

    run.settle(2, DONE);
    run.settle(1, DONE);

    assert_eq!(
        new_actions(&mut run),
        ["cancel 1: parallel_join", "checkpoint next []", "start 3: next[], instance 3, attempt 1"]
    );
}

#[test]
fn a_branch_that_needs_no_execution_wins_before_any_starts() {
    let mut run = start([par("race", join("any"), [step("a"), map("nothing", 1, step("b"))]), step("next")], 0);

    assert_eq!(new_actions(&mut run), ["checkpoint next []", "start 1: next[], instance 1, attempt 1"]);
}

#[test]
fn an_item_that_ends_the_run_cancels_the_others() {
    let mut run = start([map("each", 3, seq("item", [step("a"), fail("enough")]))], 3);
    new_actions(&mut run);

    run.settle(2, DONE);

    assert_eq!(new_actions(&mut run), ["cancel 1: map_terminal", "cancel 3: map_terminal", "finish"]);
}

#[test]
fn a_graph_that_breaks_leaves_nothing_running() {
    let huge = Outcome::Answer(json!({"text": "x".repeat(zeroshot_graph::MAX_VALUE_BYTES)}));
    let branch = seq("branch", [writer("w", "text"), reader("r")]);
    let mut run = start([par("both", join("all"), [branch, step("other")])], 0);
    new_actions(&mut run);

    run.settle(1, huge);

    assert_eq!(new_actions(&mut run), ["cancel 2: parallel_join", "finish"]);
    assert_eq!(run.cause(), "the input of node r exceeds 4 MiB as JSON");
}

#[test]
fn outcomes_are_stored_in_snake_case() {
    let outcomes = [Outcome::Answer(Value::Null), Outcome::Error(NodeError::Timeout)];
    let stored = json!([{"answer": null}, {"error": "timeout"}]);

    assert_eq!(json!(outcomes), stored);
    assert_eq!(serde_json::from_value::<Vec<Outcome>>(stored).unwrap(), outcomes);
}
