//! Which work may be judged next, and so must leave the checks passing.

use serde_json::Value;
use zeroshot_graph::Outcome;

use crate::build::*;
use crate::support::Run;

/// Each execution in a run without errors, with a `!` if it may be judged next.
fn executions(nodes: impl IntoIterator<Item = Value>) -> String {
    let program = program(nodes, &input(2, "")).unwrap();
    let mut run = Run::start(program.clone());
    let mut names = Vec::new();
    loop {
        let Some(execution) = run.executions().nth(names.len()).cloned() else { return names.join(" ") };
        names.push(format!("{}{}", execution.node, if program.may_be_judged_next(&execution) { "!" } else { "" }));
        let outcome = if program.is_work(&execution.node) { Outcome::Answer(Value::Null) } else { verdict("accepted") };
        run.settle(execution.number, outcome);
    }
}

#[test]
fn only_work_that_no_other_work_must_follow_may_be_judged() {
    assert_eq!(executions([step("a"), step("b")]), "a b!");
    assert_eq!(executions([step("a"), verifier("v"), step("b"), step("c")]), "a! v b c!");
    assert_eq!(executions([repeat("thrice", 3, step("a"))]), "a a a!");
    assert_eq!(executions([repeat("rounds", 2, seq("round", [verifier("v"), step("a")])), step("b")]), "v a! v a b!");
    assert_eq!(executions([step("a"), choice("route", [(errs("a"), fail("broken"))], step("b"))]), "a b!");
    assert_eq!(executions([step("a"), map("each", 2, step("b")), verifier("v")]), "a b! b! v");
    assert_eq!(executions([par("both", join("all"), [step("a"), step("b")]), step("c")]), "a b c!");
}
