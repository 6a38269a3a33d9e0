//! Agents that wait for a provider or a budget.

use zeroshot_protocol::intervention::Action;
use zeroshot_protocol::model_wait::{AgentProgress, Blocked};
use zeroshot_protocol::spending::{Budget, Charge, Cost, Tokens};

use super::*;
use crate::runs::machine::{UserLimit, events_after_stop};

const HOUR: u64 = 60 * MINUTE;

fn blocked(execution: u64, blocked: Blocked) -> Input {
    Input::Report(Report::Blocked { execution, blocked, progress: AgentProgress { round: 1, ..Default::default() } })
}

fn limited(execution: u64, seconds: u64) -> Input {
    let retry_in = Duration::from_secs(seconds);
    blocked(execution, Blocked::Provider { cause: "429".to_owned(), retry_in, key: String::new(), backoff: None })
}

fn charge(cost: u64) -> Event {
    let model = "m".to_owned();
    Event::Charged(Charge {
        execution: 1,
        model,
        tokens: Tokens::default(),
        cost: Some(Cost(cost)),
        is_estimate: false,
    })
}

fn at_work() -> Harness {
    let mut run = Harness::prepared(fixtures::steps(&["one"]));
    run.feed(Continue);
    run
}

/// The steps `one` and `two`, both at work in a par with this join.
fn side_by_side(join: &str) -> Harness {
    let mut submission = fixtures::taking_turns();
    submission["runtime"]["maxConcurrency"] = 2.into();
    submission["graph"]["root"]["children"][0]["join"] = json!({"kind": join});
    let mut run = Harness::prepared(submission);
    run.feed(Continue);
    run
}

#[test]
fn a_short_outage_keeps_the_worker_and_its_slot() {
    let mut run = at_work();
    run.check([(limited(1, 5), "model_waiting -> listen until 5s")]);
    run.after(5).check([
        (Continue, "model_retrying | run one after wait 1 -> listen"),
        (Continue, "-> listen"),
        (Input::Report(Report::Unblocked { execution: 1 }), "model_answered -> listen"),
        (Interrupted(Interruption::ServerStopping), "-> fail runtime_lost"),
    ]);
}

#[test]
fn a_long_one_gives_them_up_and_the_agent_goes_on_with_the_next_worker() {
    at_work().check([(limited(1, MINUTE), "model_waiting -> listen idle until 60s")]);

    let mut run = at_work();
    run.check([(limited(1, HOUR), "model_waiting -> ReleaseWorker"), (WorkerReleased, "-> sleep until 3600s")]);
    run.reload().check([(Continue, "-> sleep until 3600s")]);
    run.after(HOUR).reload().check([(Continue, "model_retrying -> start worker for hooks")]);
    run.reload().check([(Continue, "-> start worker for hooks")]);
    run.feed(WorkerStarted);
    run.feed(prepared(Stage::Restore));
    run.check([(agents_found(), "environment_prepared | run one after wait 1 -> listen")]);
}

#[test]
fn a_try_that_has_had_no_answer_yet_outlives_the_server_but_not_its_own_worker() {
    let retrying = || {
        let mut run = at_work();
        run.feed(limited(1, 1));
        run.after(1).feed(Continue);
        run
    };
    let lost = || Interrupted(Interruption::WorkerLost("gone".to_owned()));
    retrying().check([(Interrupted(Interruption::ServerStopping), "-> ReleaseWorker")]);
    retrying().reload().check([(lost(), "-> ReleaseWorker"), (WorkerReleased, "-> start worker for hooks")]);
    retrying().reload().check([(WorkerRejoined, "| run one after wait 1 -> listen")]);
    retrying().check([(lost(), "-> fail runtime_lost")]);
    assert_eq!(events_after_stop(&retrying().state, Report::Cancelled { execution: 1 }, 0), []);
}

#[test]
fn a_run_waits_only_when_all_its_agents_do() {
    side_by_side("all").check([
        (limited(1, HOUR), "model_waiting -> listen until 3600s"),
        (SuspendRequested, "-> listen until 3600s"),
        (answered(2), "execution_ended -> ReleaseWorker"),
    ]);
}

#[test]
fn a_waiting_agent_that_is_no_longer_needed_is_voided_also_after_a_crash() {
    let mut run = side_by_side("any");
    run.feed(limited(1, HOUR));
    assert!(run.feed(answered(2)).ends_with("| Cancel { execution: 1 } -> listen until 3600s"));

    run.reload().check([(Interrupted(Interruption::WorkerLost("gone".to_owned())), "-> ReleaseWorker")]);

    assert!(run.feed(WorkerReleased).starts_with("execution_voided"));
    assert_eq!(run.state.active, []);
}

#[test]
fn a_budget_holds_the_run_until_both_budgets_have_room() {
    let mut run = at_work();
    run.record(vec![Event::Budgeted(Budget { limit: Some(Cost(10)), ..Budget::default() }), charge(10)]);
    run.check([(blocked(1, Blocked::Budget), "model_waiting -> listen idle until 120s")]);
    assert_eq!(run.state.needs_person_since(), Some(0));

    run.machine.set_user_limit(Some(UserLimit { budget: Cost(30), ceiling: Cost(15), resets_at: 100_000 }));
    run.told(Action::Resume { note: None, budget: Some(Cost(20)) });
    run.check([(Continue, "intervened | run one after wait 1 -> listen")]);

    run.record(vec![charge(5)]);
    run.check([(blocked(1, Blocked::Budget), "model_waiting -> listen idle until 100s")]);
    run.machine.set_user_limit(None);
    assert!(run.feed(Continue).starts_with("model_retrying"));
}
