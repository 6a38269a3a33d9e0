//! What a run makes of requests that are repeated, late or at odds.

use serde_json::{Value, json};
use zeroshot_protocol::event::{Event, Reason, RunResult};
use zeroshot_protocol::hold::{Hold, HoldKind};
use zeroshot_protocol::intervention::{Intervention, MAX_TEXT_BYTES, Message, Occasion};
use zeroshot_protocol::state::RunState;

use super::rules::{Request, Situation};

const TAKEN: &str = "taken";
const REPEAT: &str = "repeat";

#[derive(Default)]
struct Run {
    state: RunState,
    events: Vec<(i64, Event)>,
    shown: u64,
    now: i64,
}

impl Run {
    fn record(&mut self, event: Event) {
        self.state.apply(&event);
        self.events.push((self.now, event));
    }

    fn hold(&mut self, execution: u64, kind: HoldKind) {
        let hold =
            Hold { node: "node".to_owned(), execution: Some(execution), since: self.now, until: Some(1000), kind };
        self.record(Event::Held(hold));
    }

    fn end(&mut self) {
        self.record(Event::Finished(RunResult::Failed(Reason::ForceStopped.because("Stopped"))));
    }

    /// Each row is a caller, a request, and [`TAKEN`], [`REPEAT`] or a part of the refusal.
    #[track_caller]
    fn check<const ROWS: usize>(&mut self, table: [(&str, Request, &str); ROWS]) {
        for (row, (name, request, expected)) in table.into_iter().enumerate() {
            let by = Some(name.to_owned());
            let Self { state, events, shown, now } = self;
            let situation = Situation { state, events, by: &by, hands_over: false, shown: *shown, now: *now };
            let outcome = match situation.action_for(&request) {
                Ok(None) => REPEAT.to_owned(),
                Ok(Some(action)) => {
                    let number = self.state.interventions + 1;
                    self.record(Event::Intervened(Intervention {
                        number,
                        at: self.now,
                        by,
                        action,
                        hands_over: false,
                    }));
                    TAKEN.to_owned()
                }
                Err(error) => error.to_string(),
            };
            assert!(outcome.contains(expected), "row {row}: {outcome}");
        }
    }
}

fn steer(text: &str) -> Request {
    Request::Steer(Message::standing(text.to_owned(), Occasion::Steering))
}

fn resume(note: Option<&str>) -> Request {
    Request::Resume { note: note.map(String::from), budget: None }
}

fn decide(is_approved: bool, text: &str, tree: Option<&str>) -> Request {
    Request::Decide { is_approved, text: text.to_owned(), execution: None, tree: tree.map(String::from) }
}

fn answer(label: &str, output: Value) -> Request {
    Request::Answer { signals: json!({"decision": label}), output, execution: None }
}

fn approval_of(tree: &str) -> HoldKind {
    HoldKind::Approval { tree: tree.to_owned() }
}

fn question() -> HoldKind {
    let output = json!({"kind": "record", "fields": {"count": {"type": {"kind": "integer"}, "required": false}}});
    let question = json!({"text": "Ship it?", "signals": {"decision": ["no", "yes"]}, "output": output});
    HoldKind::Question(serde_json::from_value(question).unwrap())
}

#[test]
fn a_message_is_checked_and_taken_once() {
    let mut run = Run::default();
    run.check([
        ("ada", steer(" \r\n"), "empty"),
        ("ada", steer("\u{1b}[31mred"), "U+001B"),
        ("ada", steer(&"a".repeat(MAX_TEXT_BYTES + 1)), "the limit is 262144"),
        ("ada", steer("One\r\n\tTwo"), TAKEN),
        ("ada", steer("One\r\n\tTwo"), REPEAT),
        ("bob", steer("One\r\n\tTwo"), TAKEN),
    ]);
    run.now += 60_000;
    run.check([("bob", steer("One\r\n\tTwo"), TAKEN)]);
    run.end();
    run.check([("bob", steer("One\r\n\tTwo"), REPEAT), ("bob", steer("More"), "Follow the run up")]);
}

#[test]
fn a_runs_messages_are_bounded() {
    let mut run = Run::default();
    for number in 0..100 {
        run.check([("ada", steer(&number.to_string()), TAKEN)]);
    }
    run.hold(1, approval_of("one"));
    run.check([("ada", steer("More"), "100 messages"), ("ada", decide(false, "No", None), "100 messages")]);
    for _ in 0..200 {
        run.check([("ada", Request::Pause, TAKEN), ("ada", resume(None), TAKEN)]);
    }
    run.check([("ada", Request::Pause, "200 times")]);

    let long = |letter: &str| steer(&letter.repeat(MAX_TEXT_BYTES));
    let mut run = Run::default();
    run.check(["a", "b", "c", "d"].map(|letter| ("ada", long(letter), TAKEN)));
    run.check([("ada", steer("More"), "1 MiB")]);
}

#[test]
fn a_resume_lifts_only_a_pause() {
    let mut run = Run::default();
    run.hold(1, approval_of("one"));
    run.check([
        ("ada", resume(None), "not paused: it is waiting for approval"),
        ("ada", Request::Pause, TAKEN),
        ("bob", Request::Pause, REPEAT),
        ("ada", resume(Some("Go")), TAKEN),
        ("ada", resume(Some("Go")), REPEAT),
        ("bob", resume(Some("Wait")), "ada has already resumed"),
    ]);
    assert!(run.state.hold.is_some());
    run.end();
    run.check([("ada", Request::Pause, "nothing to pause")]);
}

#[test]
fn one_decision_wins_and_is_only_for_its_tree() {
    let mut run = Run::default();
    run.check([("ada", decide(true, "", None), "awaits no approval")]);
    run.hold(1, approval_of("one"));
    run.check([
        ("ada", answer("yes", Value::Null), "no such question: it is waiting for approval"),
        ("ada", decide(false, " ", None), "needs a text"),
        ("ada", decide(true, "", Some("other")), "another change, the tree one"),
        ("ada", decide(false, "No", Some("one")), TAKEN),
        ("ada", decide(false, "No", None), REPEAT),
        ("ada", decide(true, "", None), "ada has already objected"),
        ("bob", decide(false, "No", None), "ada has already objected"),
    ]);
    run.hold(2, approval_of("two"));
    run.check([
        ("ada", decide(false, "No", Some("one")), REPEAT),
        ("bob", decide(true, "", Some("one")), "ada has already objected"),
        ("ada", decide(false, "No", None), REPEAT),
        ("bob", decide(true, "", None), "ada has already objected"),
    ]);
    run.shown = 2;
    run.check([("bob", decide(true, "", None), TAKEN)]);
    run.hold(3, approval_of("three"));
    run.check([("bob", decide(true, "", None), REPEAT), ("bob", decide(true, "", Some("three")), TAKEN)]);
    run.hold(4, approval_of("four"));
    run.now += 60_000;
    run.check([("bob", decide(true, "", None), TAKEN)]);
    run.end();
    run.check([("bob", decide(true, "", None), REPEAT)]);
}

#[test]
fn one_valid_answer_in_time_wins() {
    let mut run = Run::default();
    run.hold(1, question());
    run.check([
        ("ada", answer("maybe", Value::Null), "$.signals.decision must be one of"),
        ("ada", answer("yes", json!({"count": "1"})), "$.output.count must be an integer"),
        ("ada", answer("yes", json!({"other": 1})), "undeclared field other"),
        ("ada", answer("yes", Value::Null), TAKEN),
        ("ada", answer("yes", json!({})), REPEAT),
        ("bob", answer("yes", json!({})), "ada has already answered"),
        ("ada", answer("no", json!({})), "ada has already answered"),
    ]);
    run.hold(2, question());
    run.check([
        ("ada", answer("yes", Value::Null), REPEAT),
        ("bob", answer("no", json!({})), "ada has already answered"),
    ]);
    run.shown = 2;
    run.now = 1000;
    run.check([("ada", answer("yes", Value::Null), "has expired")]);
}
