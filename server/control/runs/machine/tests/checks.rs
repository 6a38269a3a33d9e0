//! The gate before a delivery, also across restarts and suspensions.

use zeroshot_protocol::checks::Assessment;
use zeroshot_protocol::wait::PullWatch;

use super::*;

fn assessed(number: usize) -> Input {
    let assessment = Assessment { tree: "tree".to_owned(), results: Vec::new(), findings: Vec::new() };
    Input::Report(Report::Assessed { number, outcome: Ok(assessment) })
}

/// Its step has ended, and its worker has been asked for an assessment.
fn at_the_gate() -> Harness {
    let mut submission = fixtures::shipping("https://forge.invalid");
    submission["environment"] = json!({"startup": "true"});
    let mut harness = Harness::new(submission);
    let file = Input::Report(Report::ProjectFile(Ok("[[checks]]\nname = 'tests'\nrun = 'true'".to_owned())));
    let checkout = [Continue, WorkerStarted, file, prepared(Stage::Checkout)];
    let startup = [Continue, prepared(Stage::Startup), Continue, agents_found()];
    for input in checkout.into_iter().chain(startup).chain([Continue, answered(1)]) {
        harness.feed(input);
    }
    harness.check([(Continue, "| assess 1 -> listen"), (Continue, "-> listen")]);
    harness
}

#[test]
fn a_delivery_starts_only_after_its_assessment() {
    at_the_gate().check([(assessed(0), "-> listen"), (assessed(1), "assessed execution_started | deliver -> listen")]);

    let failed = Input::Report(Report::Assessed { number: 1, outcome: Err("red".to_owned()) });
    at_the_gate().check([(failed, "-> fail checks_failed")]);
}

#[test]
fn a_server_that_takes_over_asks_for_the_same_assessment_and_takes_one_answer() {
    let mut harness = at_the_gate();
    harness.reload().check([
        (WorkerRejoined, "| assess 1 -> listen"),
        (assessed(1), "assessed execution_started | deliver -> listen"),
        (assessed(1), "-> listen"),
    ]);
    harness.reload().check([(WorkerRejoined, "| deliver -> listen")]);
}

#[test]
fn a_delivery_that_has_a_check_to_run_gets_the_hooks_first() {
    let mut harness = at_the_gate();
    for input in [assessed(1), waits_for(approval()), SuspendRequested, WorkerReleased] {
        harness.feed(input);
    }
    harness.record(vec![Event::Woken]);
    for input in [Continue, WorkerStarted] {
        harness.feed(input);
    }
    let pull = Box::new(PullWatch { needs_hooks: true, ..PullWatch::default() });
    let needs_hooks = Input::Report(Report::Waiting { execution: SHIP, pull, awaited: approval(), time_left: None });
    harness.check([
        (prepared(Stage::Restore), "workspace_restored | deliver round 1 -> listen"),
        (needs_hooks, "waiting woken -> ClaimPorts"),
        (Continue, "| Startup within 60s -> listen"),
        (prepared(Stage::Startup), "-> CheckPorts"),
        (Continue, "| FindAgents within 120s -> listen"),
        (agents_found(), "environment_prepared | deliver round 2 -> listen"),
    ]);
}
