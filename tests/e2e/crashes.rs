//! SIGKILL at random moments loses nothing.
//!
//! A moment is a number of log lines and a delay after the last of them, or after the submission was sent.
//! The seed fixes those; what the server is doing just then still varies, which is the point.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};

use testkit::agent::Call;
use testkit::api::SUBMIT;
use testkit::job::Job;
use testkit::rpc::Rpc;
use testkit::run::{Checkpoint, Run, message_of};
use testkit::trail::{NODES, turn};
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{COMMIT, Value, World, assert_contains, json};

const SEED: u64 = 0x5eed;
const KILLS: usize = 100;
/// What a node prints once its edits are made and committed.
const DONE: &str = "work is done";

#[test]
fn a_hundred_kills_lose_no_submission_log_line_or_edit_and_leave_no_process() {
    let mut random = Random(SEED);
    let lines = lines_of_a_whole_run();
    let moments: Vec<_> = (0..KILLS).map(|_| Moment::random(&mut random, lines)).collect();

    let phases = thread::scope(|scope| {
        let lane = |world: Builder, moments: &[Moment]| {
            let mut world = world.start();
            Vec::from_iter(moments.iter().map(|moment| crash_and_recover(&mut world, moment)))
        };
        let worlds = [world(), world(), world(), world().by_ordinary_user()];
        let shares = moments.chunks(KILLS / worlds.len()).zip(worlds);
        let lanes: Vec<_> = shares.map(|(share, world)| scope.spawn(move || lane(world, share))).collect();
        Vec::from_iter(lanes.into_iter().flat_map(|lane| lane.join().unwrap()))
    });

    let mut hits = BTreeMap::new();
    for phase in phases {
        *hits.entry(phase).or_insert(0) += 1;
    }
    println!("kills by phase: {hits:?}");
    for phase in ["submission", "setup", "checkout", "startup", "one", "two", "three", "ending"] {
        assert!(hits.contains_key(phase), "no kill fell in {phase}: {hits:?}");
    }
}

#[test]
fn a_chain_whose_every_attempt_is_killed_only_ever_gains_work() {
    let (mut world, mut random) = (world().start(), Random(SEED));
    world.fail_next("one");
    let mut run = world.submit(&job(&world).request());
    let mut trail = run.wait().trail();

    for _ in 0..16 {
        run = world.resume_by_hand(&run, None);
        world.fail_next("two");
        // Up to the first node, and so through the restore.
        let moment = Moment::random(&mut random, 9);
        let delivered = kill_at(&mut world, &run, &moment);

        assert_log_begins_with(&world, &run, &delivered);
        let earlier = std::mem::replace(&mut trail, run.trail());
        assert!(trail.starts_with(&earlier), "{moment:?} turned {earlier:?} into {trail:?}");
    }

    world.agent.once("two", turn("two", "accepted", ""));
    assert_eq!(world.resume_by_hand(&run, None).wait().succeeded().trail(), trail + " one two three");
}

/// Returns the phase in which the kill fell.
fn crash_and_recover(world: &mut World, moment: &Moment) -> &'static str {
    println!("{moment:?}");
    let (request, earlier_calls) = (job(world).request(), world.agent.calls().len());
    let id = request["runId"].as_str().unwrap();
    let run = world.client.run_with_id(id);

    let (is_acknowledged, delivered) = if moment.lines == 0 {
        let connection = world.api().post(SUBMIT, &request).dispatch();
        kill_and_restart(world, moment.delay / 4);
        (connection.answer().is_some_and(|answer| answer.accepted() == id), vec![])
    } else {
        world.submit(&request);
        (true, kill_at(world, &run, moment))
    };

    if world.rpc().call("run/status", json!({"runId": id})).is_err() {
        assert!(!is_acknowledged, "an acknowledged submission is missing after {moment:?}");
        world.submit(&request);
    }
    let log = assert_log_begins_with(world, &run, &delivered);
    let calls = world.agent.calls().split_off(earlier_calls);
    let result = result_of(world, &run);
    if result["status"] == "succeeded" {
        assert_finished(&run, "one two three");
    } else {
        assert_eq!(result["reason"], "runtime_lost", "after {moment:?}");
        recover(world, &run, &calls, moment);
    }
    wait_until("every process of the dead server to be gone", || world.server.survivors().is_empty());
    if moment.lines == 0 { "submission" } else { phase_of(&log, &calls) }
}

/// Checks that the lost run kept what its agents did in `calls`, and has a successor finish the job.
fn recover(world: &World, lost: &Run, calls: &[Call], moment: &Moment) {
    let page = world.rpc().call("run/checkpoints", json!({"runId": lost.id})).unwrap();
    let last = Checkpoint::all_on(&page).pop();
    let trail = last.as_ref().map(|_| lost.trail()).unwrap_or_default();
    let done = calls.iter().filter(|call| call.output.contains(DONE)).count();
    let kept = (done..=NODES.len()).find(|count| NODES[..*count].join(" ") == trail);
    let Some(kept) = kept else { panic!("{done} nodes were done at {moment:?}, but the trail is {trail:?}") };

    let from = last.filter(|_| moment.resumes_from_checkpoint);
    let first = from.as_ref().map_or(0, |at| NODES.iter().position(|node| *node == at.node).unwrap());
    assert!(from.is_none() || first == kept || first + 1 == kept, "{from:?} does not fit {trail:?}");
    let successor = world.resume_by_hand(lost, from.as_ref().map(|at| at.id.as_str()));

    let result = result_of(world, &successor);
    assert_eq!(result["status"], "succeeded", "{result} after {moment:?}");
    assert_finished(&successor, &[&NODES[..kept], &NODES[first..]].concat().join(" "));
    assert_contains(&world.agent.calls().pop().unwrap().output, DONE);
}

#[track_caller]
fn assert_finished(run: &Run, trail: &str) {
    let files = run.files();
    assert_eq!([files.trail().as_str(), &files.read("README.md")], [trail, "The app.\n"]);
    for node in NODES {
        assert_eq!(files.read(&format!("{node}/20")), format!("{node}\n"));
    }
    assert_contains(&run.patch(), &trail.split(' ').map(|node| format!("+{node}\n")).collect::<String>());
}

/// Follows the log up to `moment`. Returns the lines that the server had delivered when it died.
fn kill_at(world: &mut World, run: &Run, moment: &Moment) -> Vec<Value> {
    let mut follower = follow(world, run);
    let mut delivered: Vec<_> = follower.events().take(moment.lines).collect();
    kill_and_restart(world, moment.delay);
    delivered.extend(follower.remaining_events());
    delivered
}

fn kill_and_restart(world: &mut World, delay: Duration) {
    thread::sleep(delay);
    // Frozen on the instant, because the fixture takes its time to note the server's descendants.
    kill(world.server.pid(), Signal::SIGSTOP).unwrap();
    world.restart(Signal::SIGKILL);
}

/// Returns the whole log, once the run has ended.
#[track_caller]
fn assert_log_begins_with(world: &World, run: &Run, delivered: &[Value]) -> String {
    let replayed: Vec<_> = follow(world, run).events().collect();
    let essence = |events: &[Value]| {
        Vec::from_iter(events.iter().map(|event| json!([event["cursor"], event["timestamp"], event["record"]])))
    };
    assert_eq!(essence(&replayed[..delivered.len().min(replayed.len())]), essence(delivered));
    world.assert_no_process_of(run);
    replayed.iter().map(|event| message_of(event).to_owned() + "\n").collect()
}

fn follow(world: &World, run: &Run) -> Rpc {
    world.subscribe("run/logs", json!({"runId": run.id}))
}

fn result_of(world: &World, run: &Run) -> Value {
    let last = world.subscribe("run/watch", json!({"runId": run.id})).events().last();
    last.expect("a status")["status"]["terminalResult"].take()
}

/// How far a run had come.
fn phase_of(log: &str, calls: &[Call]) -> &'static str {
    match calls.len() {
        _ if log.contains("from three") => "ending",
        started @ 1.. => NODES[started - 1],
        _ if log.contains("Environment startup started") => "startup",
        _ if log.contains("Environment setup completed") => "checkout",
        _ => "setup",
    }
}

fn world() -> Builder {
    World::with().agent(|call| {
        let node = call.model();
        let edits = format!("mkdir -p {node}; for n in {{1..20}}; do echo {node} >{node}/$n; done");
        turn(node, "accepted", &format!("setsid sleep 999 & {edits}; {COMMIT} && echo {DONE}"))
    })
}

fn job(world: &World) -> Job {
    world
        .trail()
        .setup("echo setting; sleep 0.03; echo up")
        .startup("setsid sleep 999 & echo starting; sleep 0.03; echo up")
}

fn lines_of_a_whole_run() -> usize {
    let world = world().start();
    job(&world).run().succeeded().log_events().len()
}

#[derive(Debug)]
struct Moment {
    lines: usize,
    delay: Duration,
    resumes_from_checkpoint: bool,
}

impl Moment {
    /// One in eight falls in the submission.
    fn random(random: &mut Random, most_lines: usize) -> Self {
        Self {
            lines: if random.below(8) == 0 { 0 } else { 1 + random.below(most_lines) },
            // Short delays are likelier, as the steps that follow a line are short too.
            delay: Duration::from_micros((random.below(250) * random.below(250)) as u64),
            resumes_from_checkpoint: random.below(2) == 0,
        }
    }
}

/// A linear congruential generator, with Knuth's constants.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }
}
