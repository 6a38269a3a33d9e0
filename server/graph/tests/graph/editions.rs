//! What the same graph means when a later client has sent it.

use serde_json::{Value, json};
use zeroshot_graph::{Edition, Ending, Graph, NodeError, Outcome};

use crate::build::*;
use crate::support::{Run, default_plan, read};

const DONE: Outcome = Outcome::Answer(Value::Null);
const CRASH: Outcome = Outcome::Error(NodeError::Crash);

fn start(edition: Edition, nodes: impl IntoIterator<Item = Value>, items: usize) -> Run {
    let written = graph(nodes);
    let mut graph: Graph = read(&written).unwrap();
    graph.edition = edition;
    Run::start(zeroshot_graph::admit(&graph, &input(items, ""), &read(&default_plan(&written)).unwrap()).unwrap())
}

fn items_at_work(run: &Run) -> Vec<u64> {
    run.running.values().map(|execution| execution.map_indices[0]).collect()
}

fn reason(run: &Run) -> &str {
    let Some(Ending::Failed { reason, .. }) = &run.ending else { panic!("{:?}", run.ending) };
    reason.as_str()
}

#[test]
fn max_items_is_how_many_items_are_in_progress() {
    assert_eq!(start(Edition::First, [map("each", 2, step("work"))], 4).executions().count(), 0);
    let mut run = start(Edition::Second, [map("each", 2, step("work"))], 4);

    for (ended, at_work) in [(2, &[0, 2][..]), (1, &[2, 3]), (4, &[2]), (3, &[])] {
        run.settle(ended, DONE);
        assert_eq!(items_at_work(&run), at_work);
    }

    assert!(matches!(run.ending, Some(Ending::Succeeded { .. })));
}

#[test]
fn a_map_whose_overflow_is_read_still_overflows() {
    let control = json!({"name": "each", "source": "group", "field": "overflow"});
    let overflows = json!({"kind": "in", "value": control, "labels": ["overflow"]});
    let nodes = [map("each", 2, step("work")), choice("check", [(overflows, fail("too_many"))], step("next"))];

    assert_eq!(reason(&start(Edition::Second, nodes, 3)), "too_many");
}

#[test]
fn an_error_that_no_guard_reads_ends_the_run_once_no_attempt_is_left() {
    let nodes = || [par("both", join("all"), [verifier("judge"), step("other")]), step("next")];
    let [first, second] = [Edition::First, Edition::Second].map(|edition| {
        let mut run = start(edition, nodes(), 0);
        run.settle(1, CRASH);
        assert_eq!(run.running.len(), 2, "the second attempt");
        run.settle(3, CRASH);
        run
    });

    assert_eq!((first.ending, first.running.len()), (None, 1));
    assert_eq!(reason(&second), "unhandled");
}

#[test]
fn an_error_that_a_guard_reads_does_not_end_the_run() {
    let mut run =
        start(Edition::Second, [step("work"), choice("check", [(errs("work"), step("mend"))], step("next"))], 0);

    run.settle(1, CRASH);

    assert_eq!(run.running[&2].node.as_str(), "mend");
}

#[test]
fn work_is_counted_as_it_is_done() {
    assert_eq!(
        start(Edition::Second, [repeat("rounds", 1 << 40, map("each", 65_536, step("work")))], 3).running.len(),
        3
    );
    let idle = start(Edition::Second, [repeat("rounds", 1 << 40, map("each", 1, step("work")))], 0);
    assert_eq!(idle.cause(), "the graph took more than 65536 loop iterations");
    let wide = start(Edition::Second, [map("each", 1 << 40, step("work"))], 65_537);
    assert_eq!(wide.cause(), "the graph took more than 65536 visits of nodes");
}

#[test]
fn guards_may_count_more_items_than_are_in_progress() {
    let at_least = |count| for_items(count, says("judge", "yes"));
    let routes = [(at_least(5), step("many")), (at_least(2), step("some"))];

    let run = start(Edition::Second, [map("each", 1, verifier("judge")), choice("check", routes, step("few"))], 9);

    assert_eq!(run.running.len(), 1);
}

#[test]
fn a_route_that_is_never_taken_is_found_however_long_a_list_may_be() {
    let at_least = |count| for_items(count, says("judge", "yes"));
    let routes = [(at_least(1), step("some")), (at_least(2), step("many"))];
    let nodes = [map("each", (1 << 53) - 1, verifier("judge")), choice("check", routes, step("none"))];

    let rejection = program(nodes, &input(1, "")).unwrap_err();
    assert!(rejection.contains("no outcome leads to many"), "{rejection}");
}
