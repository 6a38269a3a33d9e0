//! `zeroshot delegation`.

use std::process::Command;

use testkit::machine::SYSTEM_PATH;
use testkit::process::Running;
use testkit::team::ADMIN;
use testkit::wait::wait_until;
use testkit::{Value, World, assert_contains, assert_lacks, json};

fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_else(|| panic!("{value} has no {pointer}"))
}

fn days_of(key: &Value) -> u64 {
    let [made, expires] = ["/created_at", "/expires_at"].map(|at| humantime::parse_rfc3339(text(key, at)).unwrap());
    (expires.duration_since(made).unwrap().as_secs() + 60) / (24 * 60 * 60)
}

#[test]
fn a_key_is_made_rotated_revoked_and_disabled() {
    let world = World::hosted();
    let bob = world.person("bob").client;

    let made = bob.ask("delegation create ci");
    let (id, first) = (text(&made, "/delegation/id"), world.with_key(text(&made, "/api_key")));
    let rotated = bob.ask(&format!("delegation key create {id} --name spring --expires-in-days 365"));
    let second = world.with_key(text(&rotated, "/api_key"));

    assert_eq!([days_of(&made["key"]), days_of(&rotated["key"])], [90, 365]);
    assert!(first.list().is_empty() && second.list().is_empty());
    let shown = bob.ask(&format!("delegation show {id}"));
    assert!(shown["keys"].as_array().unwrap().iter().all(|key| key["last_used_at"].is_string()), "{shown}");
    for command in ["list".to_owned(), format!("show {id}"), format!("key list {id}")] {
        let listed = bob.ask(&format!("delegation {command}")).to_string();
        assert_contains(&listed, text(&made, "/key/prefix"));
        assert_lacks(&listed, first.key());
    }

    bob.call(&["delegation", "key", "revoke", id, text(&made, "/key/id")]).succeeded();
    assert_contains(&first.refusal_of("list"), "revoked");
    assert!(second.list().is_empty());
    bob.call(&["delegation", "disable", id]).succeeded();
    assert_contains(&second.refusal_of("list"), "revoked");
    assert_contains(&bob.refusal_of(&format!("delegation key create {id}")), "disabled");
}

#[test]
fn a_key_lasts_1_to_365_days_and_then_opens_nothing() {
    let world = World::hosted();
    let cookie = world.person(ADMIN).cookie;
    for days in [0, 366] {
        let request = json!({"name": "ci", "owner": "user", "expires_in_days": days});
        let answer = world.api().post("/native-v2/hosted/delegations", request).header("Cookie", &cookie).send();
        assert_contains(answer.refused_with(400, "request.invalid"), "1 to 365");
    }

    world.server.execute("UPDATE credentials SET expires_at = expires_at - 7776000000 /* 90 days */");

    assert_contains(&world.client.refusal_of("list"), "expired");
}

#[test]
fn an_organizations_key_has_its_stores_and_no_users() {
    let world = World::hosted();
    let ada = world.person(ADMIN);
    let session = world.api().get("/native-v2/hosted/session").header("Cookie", &ada.cookie).send().body;
    let whose = format!("--owner org --organization {}", text(&session, "/organization_id"));

    let ci = world.with_key(text(&ada.client.ask(&format!("delegation create ci {whose}")), "/api_key"));

    assert_eq!(ada.client.ask(&format!("delegation list {whose}"))["delegations"][0]["owner"], "org");
    ada.client.store_openai_key("user");
    assert_contains(&world.trail().by(&ci).without_secrets().try_to_start().error_output(), "connection_unavailable");
    assert_contains(&ci.try_to_store("user", "any", json!({"NAME": "a made-up value"})).error_output(), "only a user");
    ada.client.store_openai_key("org");
    assert_eq!(ci.ask("connection list")["connections"][0]["scope"], "org");
    world.trail().by(&ci).without_secrets().run().succeeded();
}

#[test]
fn revoking_a_key_ends_its_streams_and_leaves_its_runs_going() {
    let world = World::for_trail().hosted().flag("--max-runs", "1").start();
    let ada = world.person(ADMIN).client;
    let made = ada.ask("delegation create ci");
    let (ci, gate) = (world.with_key(text(&made, "/api_key")), world.hold_next("two"));
    let [live, queued] = [(); 2].map(|()| world.trail().by(&ci).start());
    gate.wait_for_arrivals(1);
    let mut on_socket = ci.start(&["watch", &live.id]);
    let mut curl = Command::new("curl");
    let logs = format!("{}/native-v2/hosted/runs/{}/logs", world.server.origin(), queued.id);
    curl.env_clear().env("PATH", SYSTEM_PATH).args(["-q", "-sN", "--oauth2-bearer", ci.key(), &logs]);
    let mut on_http = Running::start(&mut curl);
    wait_until("both to follow", || !on_socket.stdout().is_empty() && on_http.stdout().contains("a free slot"));

    ada.call(&["delegation", "key", "revoke", text(&made, "/delegation/id"), text(&made, "/key/id")]).succeeded();

    assert_contains(&on_socket.finish().error_output(), "revoked");
    assert_lacks(&on_http.finish().stdout, r#""type":"closed""#);
    gate.open();
    for run in [live, queued] {
        ada.run_with_id(&run.id).wait().succeeded();
    }
}

#[test]
fn anyones_key_is_revoked_by_an_admin_or_from_the_command_line() {
    let world = World::hosted();
    let (ada, bob) = (world.person(ADMIN).client, world.person("bob").client);
    let (made, ci) = (bob.ask("delegation create nightly"), world.keyed("ci"));
    let (id, key) = (text(&made, "/delegation/id"), |args: &[&str]| world.server.maintain(&[&["key"], args].concat()));

    assert_contains(&ada.refusal_of(&format!("delegation key create {id}")), "only its owner");
    ada.call(&["delegation", "disable", id]).succeeded();
    key(&["revoke", &format!("{}\r\n", ci.key())]).succeeded();

    for client in [&world.with_key(text(&made, "/api_key")), &ci] {
        assert_contains(&client.refusal_of("list"), "revoked");
    }
    let listed = key(&["list"]).succeeded().stdout;
    assert_contains(&listed, &format!("{}  revoked", &ci.key()[..9]));
    assert_contains(&listed, &format!("{}  until 20", &world.client.key()[..9]));
    assert_contains(&key(&["revoke", "zk_"]).error_output(), "no such key");
}
