//! Dialects C and D, in which a run keeps its ID through a resume.

use testkit::graph::patched;
use testkit::later_client::{DIALECT_B, DIALECT_D};
use testkit::rpc::refusal;
use testkit::run::Run;
use testkit::{Value, World, assert_contains, json};

/// The first part failed, and the second succeeded.
fn two_parts(world: &World) -> [Run; 2] {
    let first = Run::clone(&world.failed_run());
    let (resume, second) = world.later_client(DIALECT_D).resume_of(&first, &first);
    world.later_client(DIALECT_D).call("run/resume", resume).unwrap();
    second.wait().succeeded();
    [first, second]
}

fn parts_of(events: &[Value]) -> Vec<&str> {
    let mut parts = Vec::from_iter(events.iter().map(|event| event["partId"].as_str().unwrap()));
    parts.dedup();
    parts
}

#[test]
fn any_parts_id_names_the_run_and_old_clients_see_each_part_as_a_run() {
    let world = World::for_trail().start();
    let ([first, second], other) = (two_parts(&world), world.trail().run());
    let status = |params| world.later_client(DIALECT_D).call("run/status", params);
    let ids =
        |status: Value| ["runId", "partId", "currentPartId"].map(|field| status[field].as_str().unwrap().to_owned());

    for id in [&first.id, &second.id] {
        assert_eq!(ids(status(json!({"runId": id})).unwrap()), [&*first.id, &second.id, &second.id]);
        assert_eq!(ids(status(json!({"runId": id, "partId": first.id})).unwrap()), [&*first.id, &first.id, &second.id]);
    }

    assert_contains(&refusal(status(json!({"runId": first.id, "partId": other.id})), "NOT_FOUND"), "has no part");
    assert_eq!(world.later_client(DIALECT_D).call("run/list", json!({})).unwrap()["runs"].as_array().unwrap().len(), 2);
    assert_eq!(world.client.list().len(), 3);
    refusal(
        world.later_client(DIALECT_B).call("run/status", json!({"runId": first.id, "partId": first.id})),
        "SCHEMA_VIOLATION",
    );
}

#[test]
fn a_restart_begins_where_the_failed_part_did_on_its_last_files() {
    let world = World::for_trail().start();
    let first = world.failed_run();
    world.fail_next("three");
    let second = first.resume_from(&first.last_checkpoint()).wait().failed_with("three_failed");

    let (resume, third) = world.later_client(DIALECT_D).resume_of(&first, &second);
    world.later_client(DIALECT_D).call("run/resume", resume).unwrap();

    assert_eq!(third.wait().succeeded().trail(), "one two two three two three");
}

#[test]
fn streams_go_across_the_parts_and_resume_from_any_cursor() {
    let world = World::for_trail().start();
    let [first, second] = two_parts(&world);
    let events =
        |method, more: Value| world.later_client(DIALECT_D).events(method, patched(json!({"runId": first.id}), &more));

    for method in ["run/logs", "run/watch"] {
        let all = events(method, json!({}));
        assert_eq!(parts_of(&all), [&first.id, &second.id]);
        for index in [0, all.len() / 2, all.len() - 1] {
            assert_eq!(events(method, json!({"fromCursor": all[index]["cursor"]})), all[index + 1..]);
        }
        assert_eq!(parts_of(&events(method, json!({"partId": first.id}))), [&first.id]);
    }

    assert_eq!(events("run/logs", json!({})).len(), first.log_events().len() + second.log_events().len());
    assert_eq!(parts_of(&events("run/logs", json!({"execution": "one-1"}))), [&second.id]);
    let results = |more| {
        Vec::from_iter(
            events("run/watch", more).iter().filter_map(|it| it["status"]["terminalResult"].get("status").cloned()),
        )
    };
    assert_eq!([results(json!({})), results(json!({"partId": first.id}))], [["succeeded"], ["failed"]]);
    let tokens =
        |more| events("run/watch", more).pop().unwrap()["status"]["metadata"]["tokenUsage"]["inputTokens"].clone();
    assert_eq!([tokens(json!({})), tokens(json!({"partId": second.id}))], [50, 30]);
}

#[test]
fn a_command_for_a_part_that_is_no_longer_current_is_refused() {
    let world = World::for_trail().start();
    let (client, first, gate) = (world.later_client(DIALECT_D), world.failed_run(), world.hold_next("two"));
    let (resume, second) = client.resume_of(&first, &first);
    let receipt = client.call("run/resume", resume.clone()).unwrap();
    gate.wait_for_arrivals(1);

    let stale = json!({"runId": first.id, "partId": first.id});
    for (method, params) in
        [("force", stale.clone()), ("discard_workspace", stale), ("resume", client.resume_of(&first, &first).0)]
    {
        let refused = client.call(&format!("run/{method}"), params);
        assert_eq!(refused.as_ref().unwrap_err()["data"]["details"], json!({"currentPartId": second.id}));
        assert_contains(&refusal(refused, "RUN_CONFLICT"), &second.id);
    }

    assert_eq!(client.call("run/resume", resume).unwrap(), receipt);
    assert_eq!(second.phase(), "running");
    assert_eq!(client.call("run/force", json!({"runId": first.id})).unwrap()["partId"], second.id);
    second.wait().failed_with("force_stopped");
}

#[test]
fn a_run_that_was_stopped_in_the_queue_has_a_checkpoint_for_a_plain_resume() {
    let world = World::for_trail().flag("--max-runs", "1").start();
    let (live, _gate) = world.held_run();
    let queued = world.trail().start().force_stop();
    live.force_stop();
    let client = world.later_client(DIALECT_B);

    let listed = client.call("run/checkpoints", json!({"runId": queued.id})).unwrap();

    assert!(queued.checkpoints().is_empty());
    let (mut resume, successor) = client.resume_of(&queued, &queued);
    resume["from"] = json!({"kind": "checkpoint", "checkpointId": listed["checkpoints"][0]["checkpointId"]});
    client.call("run/resume", resume).unwrap();
    assert_eq!(successor.wait().succeeded().trail(), "one two three");
}

#[test]
fn a_status_without_a_part_counts_the_tokens_of_all_and_a_hosted_refusal_names_the_current_part() {
    let world = World::hosted();
    let ([first, second], client) = (two_parts(&world), world.later_client(DIALECT_D));
    let tokens = |status: &Value| status["status"]["metadata"]["tokenUsage"]["inputTokens"].clone();
    let status = |params| tokens(&client.call("run/status", params).unwrap());

    assert_eq!(status(json!({"runId": first.id})), 50);
    assert_eq!(status(json!({"runId": first.id, "partId": second.id})), 30);
    assert_eq!(tokens(&client.get("/native-v2/hosted/runs").body["runs"][0]), 50);
    assert_eq!(tokens(&client.call("run/list", json!({})).unwrap()["runs"][0]), 50);
    let refused = client.post(&format!("/native-v2/hosted/runs/{}/force", first.id), &json!({"partId": first.id}));
    assert_eq!((refused.status, &refused.body["details"]), (409, &json!({"currentPartId": second.id})));
}
