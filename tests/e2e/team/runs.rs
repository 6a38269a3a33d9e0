//! The client's commands on runs, over a hosted target's two transports.

use std::process::Command;

use nix::sys::signal::Signal;

use testkit::api::SUBMIT;
use testkit::disk::SmallDisk;
use testkit::graph::{record, rooted_at};
use testkit::machine::skipped_without_root;
use testkit::process::stdout_of;
use testkit::run::message_of;
use testkit::team::ADMIN;
use testkit::wait::wait_until;
use testkit::{Turn, World, assert_contains, json};

#[test]
fn a_run_is_followed_from_the_queue_to_its_end() {
    let world = World::for_trail().hosted().flag("--max-runs", "1").flag("--ping-interval", "100ms").start();
    let (live, gate) = world.held_run();
    let (queued, stopped) = (world.trail().startup("echo hello").start(), world.trail().start());
    let mut followers = ["watch", "logs"].map(|command| world.client.start(&[command, &queued.id]));
    let execution = live.status()["activeExecutions"][0]["execution"].as_str().unwrap().to_owned();
    let mut attached = world.client.start(&["attach", &live.id, &execution]);
    wait_until("the followers", || !followers[1].stdout().is_empty() && !attached.stdout().is_empty());

    let phases = Vec::from_iter(world.client.list().iter().map(|run| run["status"]["phase"].clone()));
    assert_eq!(phases, ["running", "admitted", "admitted"]);
    assert_eq!(queued.status(), json!({"phase": "admitted"}));
    stopped.force_stop().failed_with("force_stopped");
    gate.open();

    attached.finish().succeeded();
    let [watched, logged] = followers.each_mut().map(|follower| follower.finish().succeeded().lines());
    let mut phases = Vec::from_iter(watched.iter().map(|event| event["status"]["phase"].as_str().unwrap()));
    phases.dedup();
    assert_eq!(phases, ["running", "finished"]);
    assert_eq!(logged, queued.log_events());
    let hello = logged.iter().position(|event| message_of(event) == "[startup] hello").unwrap();
    let rest = world.client.lines(&["logs", &queued.id, "--after", logged[hello]["cursor"].as_str().unwrap()]);
    assert_eq!(rest, logged[hello + 1..]);
    let of_one = world.client.lines(&["logs", &live.id, "--execution", &execution]);
    assert!(!of_one.is_empty() && of_one.iter().all(|event| event["execution"] == execution));
}

#[test]
fn a_run_is_resumed_once_its_secrets_are_stored_and_is_exported_and_discarded() {
    let world = World::hosted();
    let run = world.failed_run();
    let export = |request| {
        let (url, key) = (
            format!("{}/native-v2/hosted/runs/{}/export-workspace", world.server.origin(), run.id),
            world.client.key(),
        );
        let script =
            "curl -fsS $0 -H \"Authorization: Bearer $1\" --json \"$2\" | tar -xO --wildcards '*trail' | xargs";
        stdout_of(Command::new("bash").args(["-o", "pipefail", "-c", script, &url, key, request]))
    };

    assert_contains(&world.client.refusal_of(&format!("resume {}", run.id)), "zeroshot connection set openai");
    world.client.store_openai_key("user");
    let checkpoint = &run.checkpoints()[1];
    let requests =
        [json!({"runId": run.id}), json!({"runId": run.id, "fromCheckpoint": checkpoint.id})].map(|it| it.to_string());
    assert_eq!([export(&requests[0]), export(&requests[1])], ["one two", "one"]);
    let successor = run.resume_from(checkpoint).wait().succeeded();

    assert_eq!([successor.trail(), world.nodes_run()], ["one two three", "one two two three"]);
    assert_eq!(run.recovery()["successorRunId"], successor.id);
    let other = world.failed_run();
    assert!(other.discard() && !other.is_recoverable());
}

#[test]
fn a_submission_key_belongs_to_its_user() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let job = world.trail().flag("--submission-key", "nightly");

    let [first, again, other] = ["bob", "bob", "eve"].map(|user| job.clone().by(&world.keyed(user)).run().id.clone());

    assert!(first == again && first != other);
}

#[test]
fn no_answer_is_longer_than_the_client_takes() {
    let world = World::with()
        .hosted()
        .agent(|_| Turn::script("yes $'\\001\"é' | head -c 300000 | tr -d '\\n' >&2; exit 1"))
        .start();
    let noisy = world.job().startup(r#"head -c 200000 /dev/zero | tr '\0' '"'"#).run().failed_with("worker_failed");
    assert!(noisy.output_of("startup").concat().len() > 10_000);

    let text = record(&[("text", json!({"kind": "string"}), true)]);
    let echo = json!({"kind": "succeed", "name": "done", "output": text, "bindings": [
        {"target": ["text"], "value": {"source": "state", "path": ["text"]}},
    ]});
    let mut graph = rooted_at(echo);
    graph["initialInput"] = text;
    let job = world.job().graph(graph).plan(json!({})).input(json!({"text": "\"".repeat(200_000)}));
    let wordy = job.run().succeeded();
    assert_eq!(wordy.phase(), "finished");
    assert!(!wordy.log_events().is_empty());
    let fitting = json!({"text": "a".repeat(45_000)});
    assert_eq!(job.clone().input(fitting.clone()).run().status()["terminalResult"]["output"], fitting);

    let mut request = job.input(json!({"text": ""})).flag("--title", &"é".repeat(120)).request();
    request["connections"] = json!({});
    let ids = Vec::from_iter((0..150).map(|_| uuid::Uuid::now_v7().to_string()));
    for id in &ids {
        (request["runId"], request["submission"]["submissionKey"]) = (json!(id), json!(id));
        world.api().post(SUBMIT, &request).bearer(world.client.key()).send().accepted();
    }
    let listed = world.client.list();
    assert!((50..150).contains(&listed.len()), "{}", listed.len());
    assert_eq!(listed.last().unwrap()["runId"], ids[149]);
}

#[test]
fn on_a_full_disk_people_still_get_in_and_stop_a_run() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::for_trail().hosted().flag("--storage", disk.storage()).start();
    let (ada, (run, _gate)) = (world.person(ADMIN), world.held_run());

    disk.fill();

    assert_eq!(ada.client.run_with_id(&run.id).phase(), "running");
    ada.client.run_with_id(&run.id).force_stop().failed_with("force_stopped");
    assert_eq!(world.sign_in(ADMIN, &ada.password).send().status, 200);
}

#[test]
fn a_client_that_has_logged_in_follows_a_run_through_a_restart() {
    let mut world = World::hosted();
    let (ada, (run, _gate)) = (world.person(ADMIN), world.held_run());
    let mut follower = ada.client.start(&["watch", &run.id]);
    wait_until("the follower", || follower.stdout().contains("running"));

    world.restart(Signal::SIGKILL);

    assert_contains(&follower.finish().succeeded().stdout, "runtime_lost");
}
