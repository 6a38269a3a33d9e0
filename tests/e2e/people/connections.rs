//! Stored connections on a direct target.

use nix::sys::signal::Signal;
use testkit::machine::files_containing;
use testkit::server::Launch;
use testkit::{World, assert_contains, assert_lacks, json};

const STORED_KEY: &str = "sk-made-up-and-stored-0123456789";

fn store(world: &World) {
    assert_eq!(world.api().put("/api/connections/openai", json!({"OPENAI_API_KEY": STORED_KEY})).send().status, 204);
}

#[test]
fn a_stored_connection_serves_runs_that_bring_none_until_it_is_deleted() {
    let mut world = World::with().noting_keys().start();
    store(&world);
    world.restart(Signal::SIGKILL);

    let own = world.job().run().succeeded();
    assert_ne!(world.last_key(), STORED_KEY);
    assert_lacks(&own.log(), "Connections:");
    let next = own.go_on("follow-up", json!({"text": "More"})).wait().succeeded();
    assert_eq!(world.last_key(), STORED_KEY);
    assert_contains(&next.log(), "Connections: openai of the server");
    world.job().without_secrets().run().succeeded();

    let listed = world.api().get("/api/connections").send().body;
    assert_eq!(listed, json!({"connections": [{"key": "openai", "scope": "org", "fields": ["OPENAI_API_KEY"]}]}));
    assert_eq!(files_containing(&world.server.storage(), STORED_KEY), [""; 0]);
    for _ in 0..2 {
        assert_eq!(world.api().delete("/api/connections/openai").send().status, 204);
    }
    assert_contains(&world.job().without_secrets().try_to_run().error_output(), "/ui/connections");
}

#[test]
fn a_bad_connection_is_refused_without_its_value() {
    let world = World::start();
    for body in [
        json!({}),
        json!({"NO SPACES": STORED_KEY}),
        json!({"KEY": " "}),
        json!({"KEY": [STORED_KEY]}),
        json!(STORED_KEY),
    ] {
        let answer = world.api().put("/api/connections/openai", body).send();
        assert_lacks(answer.refused_with(400, "request.invalid"), STORED_KEY);
    }
    let from_a_page =
        world.api().put("/api/connections/openai", json!({"KEY": "x"})).header("Origin", "https://other.test");
    from_a_page.send().refused_with(403, "origin_rejected");
}

#[test]
fn they_become_the_organizations_when_the_server_becomes_a_teams() {
    let mut world = World::with().noting_keys().start();
    store(&world);

    world.server.stop(Signal::SIGTERM);
    world.server.start_again_as(Launch::hosted);
    world.server.maintain(&["user", "add", "ada", "--admin"]).succeeded();

    world.job().by(&world.keyed("ada")).without_secrets().run().succeeded();
    assert_eq!(world.last_key(), STORED_KEY);
}
