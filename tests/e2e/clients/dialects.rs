//! Which dialect a client gets, and every reply in each.

use std::{env, fs};

use serde_json::Map;

use testkit::api::{DISCOVERY, SESSION, SUBMIT};
use testkit::graph::patched;
use testkit::later_client::{DIALECT_A, DIALECT_B, DIALECT_D};
use testkit::machine::project_file;
use testkit::rpc::refusal;
use testkit::server::Launch;
use testkit::{Value, World, assert_contains, json};

#[test]
fn the_kind_follows_the_clients_version_and_the_operators_rules() {
    let world = World::with().flag("--dialects", "17.2=c, 19=d:zeroshot.native-v2-target/v6").start();
    let kind = |version| {
        world.later_client(version).get(DISCOVERY).body["kind"].as_str().unwrap().rsplit('/').next().unwrap().to_owned()
    };

    assert_eq!(
        ["15.0.0", "17.1.1", "17.1.1", "17.8.0", "18.3.3", "19.0.0"].map(kind),
        ["v2", "v3", "v3", "v4", "v5", "v6"]
    );

    assert_eq!(world.server.log().matches("version=17.1.1").count(), 1);
    assert_contains(&world.server.log(), r#"version=10.19.1 dialect="a10""#);
    assert_contains(&Launch::default().flag("--dialects", "19=e").refusal(), "a10, a, b, c and d");
}

#[test]
fn a_library_chooses_its_dialect_and_a_client_of_17_is_kept_to_its_own() {
    let world = World::start();
    let (run, parts) = (world.job().run(), json!({"protocolVersion": "openengine.cluster/v3"}));
    let status = patched(json!({"runId": run.id}), &parts);

    let mut library = world.rpc();
    assert_eq!(library.call("initialize", parts.clone()).unwrap()["protocolVersion"], parts["protocolVersion"]);
    assert_eq!(library.call("run/status", status.clone()).unwrap()["partId"], run.id);

    let refused = world.later_client(DIALECT_B).call("run/status", status).unwrap_err();
    assert_eq!((&refused["code"], refused.get("data")), (&json!(-32602), None));
    let probe = world.later_client(DIALECT_B).call("initialize", parts);
    assert_eq!(probe.as_ref().unwrap_err()["data"]["details"]["supportedProtocolVersion"], "openengine.cluster/v2");
    refusal(probe, "UNSUPPORTED_PROTOCOL_VERSION");
}

/// `ZEROSHOT_TEST_RECORD=1` writes the files anew.
#[test]
fn every_reply_of_each_dialect_is_as_it_was_recorded() {
    for (name, version) in [("a10", "10.19.1"), ("a", DIALECT_A), ("b", DIALECT_B), ("d", DIALECT_D)] {
        let replies = json!({"direct": direct_replies(version), "hosted": hosted_replies(version)});
        let (file, text) = (project_file(&format!("tests/fixtures/dialects/{name}.json")), format!("{replies:#}\n"));
        if env::var_os("ZEROSHOT_TEST_RECORD").is_some() {
            fs::write(&file, &text).unwrap();
        }
        assert_eq!(text, fs::read_to_string(file).unwrap(), "{name}");
    }
}

fn request_without_size(world: &World) -> Value {
    patched(world.trail().request(), &json!({"submission": {"runtime": {"size": null}}}))
}

fn direct_replies(version: &str) -> Value {
    let (world, mut replies) = (World::for_trail().start(), Map::new());
    let (client, request, gate) = (world.later_client(version), request_without_size(&world), world.hold_next("two"));
    let mut note = |name: &str, reply: Value| replies.insert(name.to_owned(), reply);
    note("kind", client.get(DISCOVERY).body["kind"].take());
    note("session", client.post(SESSION, &json!({})).body);
    note("receipt", client.post(SUBMIT, &request).body);
    let first = client.submit(&request);
    let of_first = json!({"runId": first.id});
    gate.wait_for_arrivals(1);

    let mut attached = client.socket(None);
    note("attach", attached.call("run/attach", json!({"runId": first.id, "execution": "two-2"})).unwrap());
    note("attach event", attached.next_event().unwrap());
    note("status", client.call("run/status", of_first.clone()).unwrap());
    note("force", client.call("run/force", of_first.clone()).unwrap());
    note("checkpoints", client.call("run/checkpoints", json!({"runId": first.id, "limit": 1})).unwrap());
    note("requirements", client.call("run/resume_requirements", of_first.clone()).unwrap());
    for stream in ["watch", "logs"] {
        note(stream, client.call(&format!("run/{stream}"), of_first.clone()).unwrap());
        note(&format!("{stream} event"), client.events(&format!("run/{stream}"), of_first.clone()).remove(0));
    }
    let (resume, second) = client.resume_of(&first, &first);
    note("resume", client.call("run/resume", resume).unwrap());
    second.wait().succeeded();
    note("receipt again", client.post(SUBMIT, &request).body);
    note("list", client.call("run/list", json!({})).unwrap());
    note("discard", client.call("run/discard_workspace", json!({"runId": second.id})).unwrap());
    masked(replies.into(), &world, [&first.id, &second.id])
}

fn hosted_replies(version: &str) -> Value {
    let (world, mut replies) = (World::hosted(), Map::new());
    world.fail_next("one");
    let client = world.later_client(version);
    let first = client.submit(&request_without_size(&world)).wait();
    let (resume, second) = client.resume_of(&first, &first);
    let mut note = |name: &str, reply: Value| replies.insert(name.to_owned(), reply);
    note("resume", client.post(&format!("/native-v2/hosted/runs/{}/resume", first.id), &resume).body);
    second.wait().succeeded();
    note("kind", client.get(DISCOVERY).body["extensions"]["hosted_runs"]["kind"].take());
    note("status", client.get(&format!("/native-v2/hosted/runs/{}", first.id)).body);
    note("status of a part", client.get(&format!("/native-v2/hosted/runs/{0}?partId={0}", first.id)).body);
    note(
        "list",
        client.get("/native-v2/hosted/runs").body["runs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|run| run["runId"].clone())
            .collect(),
    );
    note("socket", client.call("run/checkpoints", json!({"runId": first.id, "limit": 1})).unwrap());
    masked(replies.into(), &world, [&first.id, &second.id])
}

/// Without what differs from one test to the next, or with the server's own log lines.
fn masked(value: Value, world: &World, [first, second]: [&str; 2]) -> Value {
    let again = |value| masked(value, world, [first, second]);
    match value {
        Value::Array(items) => items.into_iter().map(again).collect(),
        Value::Object(fields) => Value::from_iter(fields.into_iter().map(|(name, value)| match name.as_str() {
            "createdAt" | "timestamp" if value.is_u64() => (name, json!("TIME")),
            "checkpointId" | "nextAfter" => (name, json!("CHECKPOINT")),
            _ => (name, again(value)),
        })),
        Value::String(text) => {
            let text = match text.strip_prefix("v2:") {
                Some(rest) => format!("v2:N{}", rest.trim_start_matches(char::is_numeric)),
                None => text,
            };
            let (server, revision) = (world.server.address.to_string(), world.repository.head());
            let names = [
                (first, "FIRST"),
                (second, "SECOND"),
                (&world.repository.url, "URL"),
                (&server, "HOST"),
                (&revision, "SHA"),
            ];
            names.iter().fold(text, |text, (value, name)| text.replace(value, name)).into()
        }
        other => other,
    }
}
