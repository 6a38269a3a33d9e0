//! Messages, pauses, approvals, questions and waits for a time.

use zeroshot_protocol::event::SteerReceipt;
use zeroshot_protocol::ids::ExecutionRef;
use zeroshot_protocol::intervention::{Action, Decision, Message, Mode, Occasion};

use super::*;

const RESUME: Action = Action::Resume { note: None, budget: None };
const WEEK: u64 = 7 * 24 * 60 * MINUTE;

impl Harness {
    /// Its worker is ready, and the first checkpoint is taken.
    pub(super) fn prepared(submission: Value) -> Self {
        let mut harness = Self::new(submission);
        for input in [Continue, WorkerStarted, prepared(Stage::Checkout), agents_found()] {
            harness.feed(input);
        }
        harness
    }

    /// Puts `action` in the inbox, for the next input.
    pub(super) fn told(&mut self, action: Action) -> &mut Self {
        let number = self.state.interventions + self.inbox.len() as u64 + 1;
        self.inbox.push(Intervention { number, at: 0, by: None, action, hands_over: false });
        self
    }

    fn awaiting_a_decision() -> Self {
        let mut run = Self::prepared(fixtures::shipping("https://forge.invalid"));
        for input in [Continue, answered(1), Continue] {
            run.feed(input);
        }
        let unapproved = Report::Unapproved { execution: SHIP, tree: "tree".to_owned() };
        run.check([(Input::Report(unapproved), "held -> listen idle until 120s")]);
        run
    }
}

fn message(text: &str) -> Message {
    Message::standing(text.to_owned(), Occasion::Steering)
}

fn decision(is_approved: bool) -> Action {
    Action::Decide {
        execution: SHIP,
        decision: Decision { tree: "tree".to_owned(), is_approved, text: "Why".to_owned() },
    }
}

#[test]
fn a_message_goes_to_the_agent_at_work_and_to_later_ones_also_after_a_reload() {
    let mut run = Harness::prepared(fixtures::steps(&["one", "two"]));
    run.check([(Continue, "execution_started | run one -> listen")]);
    let only_for_two = Message { node: Some("two".parse().unwrap()), ..message("b") };
    run.told(Action::Steer(message("a"))).told(Action::Steer(only_for_two));
    run.check([(Continue, "intervened intervened | tell 1 'a' -> listen")]);
    run.reload().check([
        (WorkerRejoined, "| run one 'a' -> listen"),
        (answered(1), "execution_ended boundary_reached -> Checkpoint"),
        (Continue, "execution_started | run two 'a' 'b' -> listen"),
    ]);
}

#[test]
fn a_message_for_once_is_sent_again_only_after_a_failure() {
    for (has_failed, expected) in [(false, 0), (true, 1)] {
        let mut run = Harness::prepared(fixtures::steps(&["one", "two"]));
        run.told(Action::Steer(Message { mode: Mode::Once, ..message("a") })).feed(Continue);
        let started =
            run.events.iter().find_map(|event| if let Event::ExecutionStarted(it) = event { Some(it) } else { None });
        let started = started.unwrap().clone();
        let steer = run.machine.progress.steers.all[0].steer.id.clone();
        let receipt = SteerReceipt { steer, execution: ExecutionRef::from(&started), instance: started.instance };
        run.feed(Input::Report(Report::SteerReceived(receipt)));
        let crash = Completion::Failure { error: zeroshot_graph::NodeError::Crash, cause: String::new() };
        run.feed(if has_failed {
            Input::Report(Report::Ended { execution: 1, completion: crash })
        } else {
            answered(1)
        });

        let mut later = started.clone();
        later.number = started.number + 8;
        assert_eq!(run.reload().machine.progress.steers.for_execution(&later).len(), expected);
    }
}

#[test]
fn a_pause_lets_the_running_node_end_and_holds_the_next_one_even_in_a_par() {
    let mut run = Harness::prepared(fixtures::taking_turns());
    run.check([(Continue, "execution_started | run one -> listen")]);
    run.told(Action::Pause)
        .check([(Continue, "intervened -> listen"), (answered(1), "execution_ended held -> listen idle until 120s")]);
    run.after(120).check([(Continue, "-> ReleaseWorker"), (WorkerReleased, "-> sleep")]);
    run.reload().check([(Continue, "-> sleep")]);
    run.told(RESUME).check([
        (Continue, "intervened -> start worker for hooks"),
        (WorkerStarted, "| Restore within 120s -> listen"),
        (prepared(Stage::Restore), "workspace_restored | FindAgents within 120s -> listen"),
        (agents_found(), "environment_prepared execution_started | run two -> listen"),
    ]);
}

#[test]
fn a_queued_run_is_paused_without_a_worker() {
    let mut run = Harness::new(fixtures::steps(&["one"]));
    run.told(Action::Pause).check([(Continue, "intervened held -> sleep"), (server_stopping(), "-> sleep until 0s")]);
    run.reload().told(RESUME).check([(Continue, "intervened -> start worker for hooks")]);
}

#[test]
fn a_pause_keeps_a_delivery_from_polling_and_merging() {
    let mut run = Harness::waiting_for(approval());
    run.after(1).check([(Continue, "| poll -> listen idle until 120s")]);
    run.told(Action::Pause).check([
        (Continue, "intervened held -> listen idle until 121s"),
        (polled(PollResult::Changed), "-> listen idle until 121s"),
    ]);
    run.told(RESUME).check([
        (Continue, "intervened | poll -> listen idle until 121s"),
        (polled(PollResult::Changed), "woken | deliver round 1 -> listen"),
    ]);
}

#[test]
fn a_pause_holds_a_delivery_that_has_been_approved_or_woken() {
    let mut run = Harness::awaiting_a_decision();
    run.told(Action::Pause).told(decision(true));
    run.check([(Continue, "intervened intervened remembered held -> listen idle until 120s")]);
    run.reload().check([(WorkerRejoined, "-> ReleaseWorker"), (WorkerReleased, "-> sleep")]);
    run.told(RESUME).check([(Continue, "intervened -> start worker")]);

    let mut run = Harness::waiting_for(approval());
    run.check([(SuspendRequested, "-> ReleaseWorker")]);
    run.feed(WorkerReleased);
    run.after(1).feed(Continue);
    run.check([(polled(PollResult::Changed), "woken -> start worker")]);
    run.reload().told(Action::Pause).check([(Continue, "intervened held -> sleep")]);
    run.reload().told(RESUME).check([(Continue, "intervened -> start worker")]);
}

#[test]
fn a_decision_sends_the_delivery_again_and_later_waits_have_later_rounds() {
    Harness::awaiting_a_decision().told(decision(true)).check([
        (Continue, "intervened remembered | deliver round 1 -> listen"),
        (waits_for(approval()), "waiting -> listen idle until 0.5s"),
        (polled(PollResult::Changed), "woken | deliver round 2 -> listen"),
    ]);
}

#[test]
fn a_decision_on_a_suspended_run_outlives_its_driver_and_needs_no_hooks() {
    let mut run = Harness::awaiting_a_decision();
    run.check([(server_stopping(), "-> ReleaseWorker"), (WorkerReleased, "-> sleep")]);
    run.reload().told(decision(false)).check([(Continue, "intervened remembered -> start worker")]);
    run.reload().check([
        (Continue, "-> start worker"),
        (WorkerStarted, "| Restore within 120s -> listen"),
        (prepared(Stage::Restore), "workspace_restored | deliver round 1 -> listen"),
    ]);
    assert_eq!(run.machine.progress.steers.all[0].steer.message.occasion, Occasion::Objection);
}

#[test]
fn a_question_ends_by_an_answer_or_by_an_expiry_from_the_inbox() {
    let asking = || {
        let mut run = Harness::prepared(fixtures::requesting("ask", json!({"text": "Ship it?"})));
        run.check([
            (Continue, "execution_started held -> listen idle until 120s"),
            (SuspendRequested, "-> ReleaseWorker"),
            (WorkerReleased, "-> sleep until 604800s"),
        ]);
        run.reload();
        run
    };
    let answer = Action::Answer { execution: 1, signals: json!({"decision": "yes"}), output: Value::Null };
    asking().told(answer).check([
        (Continue, "intervened execution_ended boundary_reached -> Checkpoint"),
        (Continue, "-> start worker for hooks"),
    ]);

    let mut run = asking();
    run.after(WEEK).check([(Continue, "-> Expire { execution: 1 }")]);
    run.told(Action::Expire { execution: 1 })
        .check([(Continue, "intervened execution_ended boundary_reached -> Checkpoint")]);
    assert_eq!(run.state.failures[0].error, zeroshot_graph::NodeError::Timeout);
}

#[test]
fn a_wait_is_for_one_time_within_thirty_days() {
    let ended = "execution_started execution_ended boundary_reached -> Checkpoint";
    for (input, expected, refusal) in [
        (json!({"durationMs": 5000}), "execution_started held -> listen idle until 5s", None),
        (json!({"dueAt": " 1970-01-01T01:00:07+01:00"}), "execution_started held -> listen idle until 7s", None),
        (json!({"dueAt": "", "durationMs": 9000}), "execution_started held -> listen idle until 9s", None),
        (json!({"durationMs": -1}), ended, None),
        (json!({"dueAt": "1969-01-01T00:00:00Z"}), ended, None),
        (json!({"dueAt": "1970-01-01T01:00:07"}), ended, Some("dueAt must be a time")),
        (json!({"dueAt": "1970-01-01T00:00:07Z", "durationMs": 1}), ended, Some("exactly one")),
        (json!({"durationMs": 31 * 24 * 3_600_000_u64}), ended, Some("at most 30 days")),
    ] {
        let mut run = Harness::prepared(fixtures::requesting("wait", input.clone()));
        run.check([(Continue, expected)]);
        let cause = run.state.failures.first().map(|failure| &failure.cause);
        assert_eq!(cause.is_some(), refusal.is_some(), "{input}: {cause:?}");
        assert!(cause.zip(refusal).is_none_or(|(cause, refusal)| cause.contains(refusal)), "{input}: {cause:?}");
    }

    let mut run = Harness::prepared(fixtures::requesting("wait", json!({"durationMs": 5000})));
    run.feed(Continue);
    run.after(5).check([(Continue, "execution_ended boundary_reached -> Checkpoint")]);
}

#[test]
fn a_run_that_is_handed_over_ends_and_its_successor_runs_only_what_is_left() {
    let mut run = Harness::prepared(fixtures::taking_turns());
    run.feed(Continue);
    run.told(Action::Pause).feed(answered(1));
    run.told(RESUME).inbox[0].hands_over = true;
    run.check([(Continue, "intervened -> fail continued")]);

    let prior = vec![PriorOutcome { execution: 1, node: None, outcome: Outcome::Answer(Value::Null) }];
    let mut successor = Harness::inheriting(fixtures::taking_turns(), Inheritance { prior, ..Inheritance::default() });
    for input in [Continue, WorkerStarted, prepared(Stage::Checkout)] {
        successor.feed(input);
    }
    successor.check([(agents_found(), "graph_started execution_started | run two -> listen")]);
    assert_eq!(successor.state.position.node, "both");
}

#[test]
fn a_bad_project_file_ends_the_run_before_any_agent() {
    let mut run = Harness::new(fixtures::steps(&["one"]));
    run.feed(Continue);
    run.feed(WorkerStarted);
    run.check([(Input::Report(Report::ProjectFile(Ok("what = 1".to_owned()))), "-> fail project_file_invalid")]);
}
