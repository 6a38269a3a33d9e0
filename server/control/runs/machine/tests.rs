//! Tables of inputs, each with what the machine must make of it: the events, then `|` and the commands, then `->` and
//! what comes next. Log lines are left out.

mod checks;
mod holds;
mod model_waits;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use zeroshot_graph::{Edition, Outcome, Program};
use zeroshot_protocol::event::{Checkpoint, Completion, Event, PriorOutcome, Reason, RunResult, Stage};
use zeroshot_protocol::intervention::Intervention;
use zeroshot_protocol::link::{Command, Report, StepError};
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::submission::Submission;
use zeroshot_protocol::wait::Awaited;

use super::Input::{Continue, Interrupted, SuspendRequested, WorkerRejoined, WorkerReleased, WorkerStarted};
use super::{
    GraphProgress, Inheritance, Input, Interruption, Machine, Next, Output, PollResult, RunConfig, TimeLimits,
};
use crate::runs::tests::fixtures;

const MINUTE: u64 = 60;
/// The number of the delivery's execution in [`fixtures::shipping`].
const SHIP: u64 = 2;

/// A machine, with the ledger and the clock that a driver would bring.
struct Harness {
    submission: Arc<Submission>,
    machine: Machine,
    events: Vec<Event>,
    state: RunState,
    seconds: u64,
    /// For the next input.
    inbox: Vec<Intervention>,
}

impl Harness {
    fn new(submission: Value) -> Self {
        Self::inheriting(submission, Inheritance::default())
    }

    fn inheriting(submission: Value, inheritance: Inheritance) -> Self {
        let submission = Arc::new(Submission::parse(&submission.to_string(), Edition::default()).unwrap());
        let events = GraphProgress::first_events(program_of(&submission), inheritance).unwrap();
        let machine = machine_after(&submission, &events);
        let mut harness =
            Self { submission, machine, events: Vec::new(), state: RunState::default(), seconds: 0, inbox: Vec::new() };
        harness.record(events);
        harness
    }

    /// Its delivery has just begun to wait for `awaited`.
    fn waiting_for(awaited: Awaited) -> Self {
        let mut submission = fixtures::shipping("https://forge.invalid");
        submission["environment"] = json!({"startup": "true"});
        let mut harness = Self::new(submission);
        let inputs = [Continue, WorkerStarted, prepared(Stage::Checkout), Continue, prepared(Stage::Startup), Continue];
        for input in inputs.into_iter().chain([agents_found(), Continue, answered(1), Continue]) {
            harness.feed(input);
        }
        harness.check([(waits_for(awaited), "waiting -> listen idle until 0.5s")]);
        harness
    }

    fn suspended() -> Self {
        let mut harness = Self::waiting_for(approval());
        harness.check([(SuspendRequested, "-> ReleaseWorker"), (WorkerReleased, "-> sleep until 0.5s")]);
        harness
    }

    fn record(&mut self, events: Vec<Event>) {
        for event in events {
            self.state.apply(&event);
            self.events.push(event);
        }
    }

    /// Builds the machine again from the events alone, as a new driver does.
    fn reload(&mut self) -> &mut Self {
        self.machine = machine_after(&self.submission, &self.events);
        self
    }

    fn after(&mut self, seconds: u64) -> &mut Self {
        self.seconds += seconds;
        self
    }

    fn feed(&mut self, input: Input) -> String {
        let output =
            self.machine.handle(&self.state, std::mem::take(&mut self.inbox), input, self.seconds as i64 * 1000);
        let summary = summarize(&output);
        self.record(output.events);
        let is_suspension = output.next == Next::ReleaseWorker && self.state.has_unsaved_work();
        if output.next == Next::Checkpoint || is_suspension {
            let position = self.state.position.clone();
            let checkpoint = Checkpoint { id: "id".to_owned(), position, layer: "layer".to_owned(), is_final: false };
            self.record(vec![Event::CheckpointSaved(checkpoint)]);
        }
        if is_suspension {
            self.record(vec![Event::Suspended]);
        }
        summary
    }

    #[track_caller]
    fn check<const ROWS: usize>(&mut self, table: [(Input, &str); ROWS]) {
        for (input, expected) in table {
            let given = format!("{input:?}");
            assert_eq!(self.feed(input), expected, "after {given}");
        }
    }
}

fn program_of(submission: &Submission) -> Program {
    zeroshot_graph::admit(&submission.graph, &submission.initial_input, &submission.runtime).unwrap()
}

fn machine_after(submission: &Arc<Submission>, events: &[Event]) -> Machine {
    let mut progress = GraphProgress::new(program_of(submission));
    for event in events {
        progress.replay(event.clone()).unwrap();
    }
    progress.finish_replay();
    let id = uuid::Uuid::now_v7().to_string().parse().unwrap();
    let time_limits = TimeLimits { hook: Duration::from_secs(MINUTE), preparation: Duration::from_secs(2 * MINUTE) };
    let config = RunConfig {
        id,
        chain: id,
        page_url: String::new(),
        is_page_public: false,
        submission: submission.clone(),
        base_layer: None,
        time_limits,
        uses_mirror: false,
        uses_caches: false,
    };
    Machine::new(config, progress, 0)
}

fn summarize(output: &Output) -> String {
    let variant = |value: Value| match value {
        Value::Object(fields) => fields.keys().next().unwrap().clone(),
        name => name.as_str().unwrap().to_owned(),
    };
    let mut words =
        Vec::from_iter(output.events.iter().map(|event| variant(json!(event))).filter(|name| name != "log"));
    for command in &output.commands {
        words.push(match command {
            Command::Prepare { step, budget, .. } => format!("| {} within {budget:?}", variant(json!(step))),
            Command::Execute(job) => {
                let messages: String = job.steers.iter().map(|steer| format!(" '{}'", steer.message.text)).collect();
                let round = job.resumed.map(|it| format!(" after wait {}", it.round)).unwrap_or_default();
                format!("| run {}{round}{messages}", job.execution.node)
            }
            Command::Steer { execution, steer } => format!("| tell {execution} '{}'", steer.message.text),
            Command::Deliver(delivery) if delivery.round == 0 => "| deliver".to_owned(),
            Command::Deliver(delivery) => format!("| deliver round {}", delivery.round),
            Command::Assess { number, .. } => format!("| assess {number}"),
            other => format!("| {other:?}"),
        });
    }
    words.extend(output.poll.as_ref().map(|_| "| poll".to_owned()));
    let time = |millis: i64| format!(" until {}s", millis as f64 / 1000.0);
    words.push(match &output.next {
        Next::Listen { until, may_suspend } => {
            format!("-> listen{}{}", if *may_suspend { " idle" } else { "" }, until.map(time).unwrap_or_default())
        }
        Next::Sleep { until: i64::MAX } => "-> sleep".to_owned(),
        Next::Sleep { until } => format!("-> sleep{}", time(*until)),
        Next::StartWorker { runs_hooks } => format!("-> start worker{}", if *runs_hooks { " for hooks" } else { "" }),
        Next::Prepare(step) => format!("-> {step:?}"),
        Next::End(RunResult::Succeeded { .. }) => "-> succeed".to_owned(),
        Next::End(RunResult::Failed(failure)) => format!("-> fail {}", failure.reason),
        other => format!("-> {other:?}"),
    });
    words.join(" ")
}

fn prepared(stage: Stage) -> Input {
    Input::Report(Report::Prepared { stage: Some(stage), outcome: Ok(()) })
}

fn failed(stage: Stage) -> Input {
    Input::Report(Report::Prepared { stage: Some(stage), outcome: Err(StepError::Failed { cause: "no".to_owned() }) })
}

fn agents_found() -> Input {
    Input::Report(Report::Prepared { stage: None, outcome: Ok(()) })
}

fn answered(execution: u64) -> Input {
    Input::Report(Report::Ended { execution, completion: Completion::Answer(Value::Null) })
}

fn ci_failed() -> Input {
    let output = json!({
        "version": "v1", "mode": "merge", "outcome": "ci_failed",
        "repository": "", "targetBranch": "", "headRevision": "", "pullRequestId": "",
    });
    let answer = json!({"output": output, "signals": {"delivery": "ci_failed"}, "diagnostic": {"message": ""}});
    Input::Report(Report::Ended { execution: SHIP, completion: Completion::Answer(answer) })
}

fn waits_for(awaited: Awaited) -> Input {
    let time_left = Some(Duration::from_secs(600 * MINUTE));
    Input::Report(Report::Waiting { execution: SHIP, pull: Box::default(), awaited, time_left })
}

fn polled(result: PollResult) -> Input {
    Input::Polled { execution: SHIP, result }
}

fn approval() -> Awaited {
    Awaited::person("an approval")
}

fn rule() -> Awaited {
    Awaited::new("a rule", Some(Duration::from_secs(30 * MINUTE)))
}

fn worker_lost() -> Input {
    Interrupted(Interruption::WorkerLost("it was killed".to_owned()))
}

fn server_stopping() -> Input {
    Interrupted(Interruption::ServerStopping)
}

fn with_hooks() -> Harness {
    let mut submission = fixtures::steps(&["one"]);
    submission["environment"] = json!({"setup": "true", "startup": "true"});
    Harness::new(submission)
}

#[test]
fn a_run_is_prepared_and_then_takes_a_checkpoint_before_each_step() {
    Harness::new(fixtures::steps(&["one", "two"])).check([
        (Continue, "-> start worker for hooks"),
        (WorkerStarted, "stage_started | Checkout within 120s -> listen"),
        (prepared(Stage::Checkout), "| FindAgents within 120s -> listen"),
        (agents_found(), "graph_started -> Checkpoint"),
        (Continue, "execution_started | run one -> listen"),
        (answered(1), "execution_ended boundary_reached -> Checkpoint"),
        (Continue, "execution_started | run two -> listen"),
        (answered(1), "-> listen"),
        (answered(2), "execution_ended -> succeed"),
    ]);
}

#[test]
fn the_budget_counts_the_steps_but_not_the_waits_for_other_runs() {
    let mut run = with_hooks();
    run.check([(WorkerStarted, "-> LockSetup")]);
    run.after(10 * MINUTE).check([(Continue, "stage_started | Setup within 60s -> listen")]);
    run.after(50).check([
        (prepared(Stage::Setup), "-> UnlockSetup"),
        (Continue, "-> StoreSetupImage"),
        (Continue, "stage_started | Checkout within 70s -> listen"),
    ]);
    run.after(30).check([
        (prepared(Stage::Checkout), "-> ClaimPorts"),
        (Continue, "stage_started | Startup within 40s -> listen"),
    ]);
}

#[test]
fn a_failed_startup_fails_the_run_unless_a_neighbour_took_its_port() {
    let after_check = [
        (Continue, "-> fail environment_startup_failed"),
        (Input::PortTaken("A neighbour took it".to_owned()), "-> ReleaseWorker"),
    ];
    for row in after_check {
        let mut run = with_hooks();
        for input in
            [WorkerStarted, Continue, prepared(Stage::Setup), Continue, Continue, prepared(Stage::Checkout), Continue]
        {
            run.feed(input);
        }
        run.check([(failed(Stage::Startup), "-> CheckPorts"), row]);
    }
}

#[test]
fn a_takeover_sends_again_what_has_no_answer_and_records_nothing_twice() {
    let mut run = Harness::new(fixtures::steps(&["one"]));
    run.feed(WorkerStarted);
    run.reload().check([
        (WorkerRejoined, "| Checkout within 120s -> listen"),
        (prepared(Stage::Checkout), "| FindAgents within 120s -> listen"),
        (prepared(Stage::Checkout), "-> listen"),
        (agents_found(), "graph_started -> Checkpoint"),
        (Continue, "execution_started | run one -> listen"),
    ]);
    run.reload().check([(WorkerRejoined, "| run one -> listen"), (answered(1), "execution_ended -> succeed")]);
    run.record(vec![Event::Ending(RunResult::Succeeded { output: Value::Null })]);
    run.reload().check([(worker_lost(), "-> succeed")]);
}

#[test]
fn only_a_run_that_is_queued_or_waits_outlives_its_server_or_its_worker() {
    let queued = || Harness::new(fixtures::steps(&["one"]));
    let preparing = || {
        let mut run = queued();
        run.feed(WorkerStarted);
        run
    };
    let forced = || Interrupted(Reason::ForceStopped.because("stopped").into());
    for (mut run, input, expected) in [
        (queued(), server_stopping(), "-> sleep until 0s"),
        (queued(), forced(), "-> fail force_stopped"),
        (preparing(), server_stopping(), "-> fail runtime_lost"),
        (preparing(), worker_lost(), "-> fail runtime_lost"),
        (preparing(), SuspendRequested, "-> listen"),
        (Harness::waiting_for(approval()), server_stopping(), "-> ReleaseWorker"),
        (Harness::waiting_for(approval()), worker_lost(), "-> ReleaseWorker"),
        (Harness::waiting_for(approval()), forced(), "-> fail force_stopped"),
        (Harness::suspended(), server_stopping(), "-> sleep until 0.5s"),
    ] {
        run.check([(input, expected)]);
    }
}

#[test]
fn a_waiting_run_keeps_its_worker_for_two_minutes_and_polls_ever_less_often() {
    let mut run = Harness::waiting_for(approval());
    for (seconds, next) in [(10, "-> listen idle until 15s"), (70, "-> listen idle until 110s")] {
        run.after(seconds)
            .check([(Continue, "| poll -> listen idle until 120s"), (polled(PollResult::Waiting(approval())), next)]);
    }
    run.after(40).check([
        (Continue, "| poll -> ReleaseWorker"),
        (WorkerReleased, "-> listen"),
        (polled(PollResult::Postponed { until: 500_000 }), "-> sleep until 500s"),
    ]);
}

#[test]
fn a_worker_that_is_still_there_goes_on_with_the_delivery_once_for_each_round() {
    let mut run = Harness::waiting_for(approval());
    run.check([
        (polled(PollResult::Changed), "woken | deliver round 1 -> listen"),
        (Continue, "-> listen"),
        (waits_for(rule()), "waiting -> listen idle until 0.5s"),
    ]);
    run.check([(polled(PollResult::Changed), "woken | deliver round 2 -> listen")]);
    run.reload().check([(WorkerRejoined, "| deliver round 2 -> listen")]);
}

#[test]
fn a_suspended_run_restores_its_files_for_the_delivery_and_runs_its_hooks_only_before_an_agent() {
    let mut run = Harness::suspended();
    run.reload().check([(Continue, "| poll -> listen"), (polled(PollResult::Changed), "woken -> start worker")]);
    run.reload().check([
        (Continue, "-> start worker"),
        (WorkerStarted, "| Restore within 120s -> listen"),
        (prepared(Stage::Restore), "workspace_restored | deliver round 1 -> listen"),
        (ci_failed(), "execution_ended boundary_reached -> Checkpoint"),
        (Continue, "-> ClaimPorts"),
        (Continue, "| Startup within 60s -> listen"),
        (prepared(Stage::Startup), "-> CheckPorts"),
        (Continue, "| FindAgents within 120s -> listen"),
        (agents_found(), "environment_prepared execution_started | run repair -> listen"),
    ]);
}

#[test]
fn a_wait_reaches_its_limit_though_others_interrupt_it() {
    let mut run = Harness::waiting_for(rule());
    run.feed(SuspendRequested);
    run.feed(WorkerReleased);
    run.after(20 * MINUTE).check([(polled(PollResult::Waiting(approval())), "waiting -> sleep until 1200.5s")]);
    run.after(60 * MINUTE).reload().check([(polled(PollResult::Waiting(rule())), "waiting -> sleep until 4800.5s")]);
    run.after(9 * MINUTE).check([(polled(PollResult::Waiting(rule())), "-> sleep until 5370s")]);
    run.after(MINUTE).check([
        (polled(PollResult::Waiting(rule())), "execution_ended boundary_reached -> Checkpoint"),
        (Continue, "-> start worker for hooks"),
    ]);
    assert!(run.state.failures[0].cause.starts_with("after 30 minutes, it was still waiting for a rule"));
}

#[test]
fn the_nodes_own_timeout_ends_a_wait_that_has_no_limit() {
    let mut run = Harness::suspended();
    run.after(600 * MINUTE).reload().check([
        (Continue, "| poll -> listen"),
        (polled(PollResult::Waiting(approval())), "execution_ended boundary_reached -> Checkpoint"),
    ]);
    assert_eq!(
        run.state.failures[0].to_string(),
        "Node ship failed: timeout: after its 36000s, it was still waiting for an approval"
    );
}

#[test]
fn time_in_which_nobody_looked_does_not_count_toward_a_limit() {
    let mut run = Harness::waiting_for(rule());
    run.check([(SuspendRequested, "-> ReleaseWorker"), (WorkerReleased, "-> sleep until 0.5s")]);
    run.check([(polled(PollResult::Postponed { until: 3_600_000 }), "waiting -> sleep until 3600s")]);
    run.after(60 * MINUTE)
        .check([(Continue, "| poll -> listen"), (polled(PollResult::Waiting(rule())), "-> sleep until 3630s")]);
    run.after(60 * MINUTE)
        .check([(Continue, "waiting | poll -> listen"), (polled(PollResult::Waiting(rule())), "-> sleep until 7230s")]);
}

#[test]
fn a_waiting_run_that_is_taken_over_is_suspended_since_its_worker_may_have_been_stopped() {
    Harness::waiting_for(approval()).reload().check([(WorkerRejoined, "-> ReleaseWorker")]);
}

#[test]
fn a_run_that_cannot_be_saved_keeps_its_worker_and_tries_again_later() {
    let mut run = Harness::waiting_for(approval());
    run.after(10).check([(Input::SaveFailed, "| poll -> listen until 130s")]);
    run.after(120).check([(Continue, "-> ReleaseWorker")]);
}

#[test]
fn a_startup_that_fails_after_a_suspension_does_not_keep_the_agent_from_its_repair() {
    let mut run = Harness::suspended();
    for input in [polled(PollResult::Changed), WorkerStarted, prepared(Stage::Restore), ci_failed(), Continue, Continue]
    {
        run.feed(input);
    }
    run.check([
        (failed(Stage::Startup), "-> CheckPorts"),
        (Continue, "| FindAgents within 120s -> listen"),
        (agents_found(), "environment_prepared execution_started | run repair -> listen"),
    ]);
}

#[test]
fn a_forge_that_asks_for_a_pause_gets_it() {
    let unavailable = PollResult::Unavailable { cause: "429".to_owned(), retry_after: Some(Duration::from_secs(90)) };
    Harness::suspended().check([(polled(unavailable), "waiting -> sleep until 90s")]);
}

#[test]
fn a_resume_is_refused_if_its_outcomes_do_not_fit_the_graph() {
    let run = Harness::new(fixtures::steps(&["one", "two"]));
    for (execution, node, problem) in [
        (1, Some("one"), None),
        (1, None, None),
        (1, Some("two"), Some("execution 1 was two, and would be one")),
        (2, Some("two"), Some("it has no execution 2 at that point")),
    ] {
        let node = node.map(|node| serde_json::from_value(json!(node)).unwrap());
        let prior = vec![PriorOutcome { execution, node, outcome: Outcome::Answer(Value::Null) }];
        let events =
            GraphProgress::first_events(program_of(&run.submission), Inheritance { prior, ..Inheritance::default() });
        let expected = problem.map(|problem| format!("this release would have run the graph otherwise: {problem}"));
        assert_eq!(events.err().map(|error| error.to_string()), expected);
    }
}
