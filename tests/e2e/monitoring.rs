//! `/metrics`, and the webhook.

use std::process::Command;

use nix::sys::signal::Signal;

use testkit::api::Api;
use testkit::download::Download;
use testkit::process::stdout_of;
use testkit::server::{Launch, reserve_port};
use testkit::service::LOOPBACK;
use testkit::wait::{wait_for, wait_until};
use testkit::webhook::{KEY, Receiver};
use testkit::{World, assert_contains, assert_lacks, json};

#[test]
fn metrics_tell_of_the_queue_outcomes_phases_tokens_and_disk() {
    let world = World::for_trail().flag("--max-runs", "1").start();
    world.trail().setup("true").run().succeeded();
    world.failed_run();
    world.trail().startup("false").run();
    let (_live, _queued) = (world.held_run(), world.trail().start());

    let text = wait_for("all three to be counted", || {
        let text = Download::of(&format!("{}/metrics", world.server.origin())).succeeded().text();
        let counted = text.lines().filter(|line| line.starts_with("zeroshot_runs_finished") && line.ends_with(" 1"));
        (counted.count() == 3).then_some(text)
    });

    for line in [
        r#"runs{state="queued"} 1"#,
        r#"runs{state="working"} 1"#,
        "run_slots 1",
        r#"runs_finished_total{outcome="succeeded",reason=""} 1"#,
        r#"runs_finished_total{outcome="failed",reason="graph"} 1"#,
        r#"runs_finished_total{outcome="failed",reason="environment_startup_failed"} 1"#,
        r#"runs_finished_total{outcome="failed",reason="runtime_lost"} 0"#,
        r#"phase_duration_seconds_count{phase="restore"} 0"#,
        r#"phase_duration_seconds_count{phase="queue"} 3"#,
        r#"phase_duration_seconds_count{phase="setup"} 1"#,
        r#"phase_duration_seconds_count{phase="graph"} 2"#,
        r#"tokens_total{kind="input"} 50"#,
    ] {
        assert_contains(&text, &format!("\nzeroshot_{line}\n"));
    }
    for gauge in ["storage_free_bytes", "ledger_bytes"] {
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("zeroshot_{gauge} ")));
        assert!(value.unwrap().parse::<u64>().unwrap() > 0);
    }
}

#[test]
fn a_scrapers_port_needs_no_key_and_serves_nothing_else() {
    let port = reserve_port(LOOPBACK);
    let address = port.local_addr().unwrap();
    let _world = World::with().hosted().flag("--metrics-listen", address.to_string()).start();

    assert_contains(&Download::of(&format!("http://{address}/metrics")).succeeded().text(), "zeroshot_run_slots 8");
    assert_eq!(Api(address).get("/ui/").send().status, 404);
}

#[test]
fn the_end_of_a_run_is_posted_and_signed() {
    let receiver = Receiver::answering(204);
    let world = receiver.of(World::for_trail()).start();

    let run = world.failed_run();

    let post = receiver.wait_for(1).remove(0);
    let sign = r#"printf %s "$1" | openssl dgst -sha256 -hmac "$0" -binary | base64"#;
    let signed = format!("{}.{}.{}", post.id, post.timestamp, post.body);
    assert_eq!(post.signature, format!("v1,{}", stdout_of(Command::new("bash").args(["-c", sign, KEY, &signed]))));
    let data = post.json()["data"].take();
    let facts = json!([data["runId"], data["status"], data["reason"], data["cause"], data["inputTokens"]]);
    assert_eq!(facts, json!([run.id, "failed", "two_failed", run.cause(), 20]));
    assert_eq!(Download::of(data["page"].as_str().unwrap()).status, 200);
}

#[test]
fn a_post_is_owed_through_refusals_and_crashes_and_once_taken_no_more() {
    let receiver = Receiver::answering(503);
    let mut world = receiver.of(World::for_trail()).start();
    let (refused, (lost, _gate)) = (world.trail().run(), world.held_run());
    assert!(receiver.wait_for(2).iter().all(|post| post.id == refused.id));

    world.server.stop(Signal::SIGKILL);
    let earlier = receiver.posts().len();
    receiver.answer_with(200);
    world.server.start_again();

    let ids = || Vec::from_iter(receiver.posts().into_iter().skip(earlier).map(|post| post.id));
    wait_until("both", || ids().contains(&refused.id) && ids().contains(&lost.id));
    let last = world.trail().run();
    wait_until("the last", || ids().contains(&last.id));
    assert_eq!(ids().len(), 3);
    assert_contains(&world.server.log(), "it answered 503");
    assert_lacks(&world.server.log(), "made-up-token");
}

#[test]
fn a_webhook_with_a_bad_key_or_a_key_without_a_webhook_is_refused() {
    let key = Launch::default().flag("--webhook-secret-file", "/dev/null");

    assert_contains(&key.clone().refusal(), "need --webhook-url");
    assert_contains(&key.clone().flag("--webhook-url", "http://127.0.0.1:1/").refusal(), "openssl rand");
    assert_contains(&key.variable("ZEROSHOT_TARGET_WEBHOOK_URL", "http://127.0.0.1:1/\n").refusal(), "openssl rand");
}
