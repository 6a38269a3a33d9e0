//! A team's storage that an earlier version wrote still opens whole.

use std::fs;

use testkit::job::OPENAI_KEY;
use testkit::machine::public_folder;
use testkit::stored::Stored;
use testkit::team::ADMIN;
use testkit::world::Builder;
use testkit::{World, assert_contains, json, trail};

const PASSWORD: &str = "a made-up pass phrase";
const REPOSITORY: &str = "https://git.test/acme/app.git";

fn with_known_key(world: Builder) -> World {
    let folder = public_folder();
    fs::write(folder.path().join("key"), "a made-up key of more than 32 characters").unwrap();
    world.hosted().behind_proxy().flag("--secret-key-file", folder.path().join("key")).start()
}

#[test]
fn the_teams_storage_of_every_version_opens_whole() {
    for stored in Stored::all("team") {
        let world = with_known_key(stored.served_by(World::for_trail().noting_keys()));
        let browser = world.browser();
        browser.open("/ui/audit").sign_in(ADMIN, PASSWORD);

        browser.wait_for("#audit", "set the connection org:openai");
        browser.open("/ui/keys").wait_for("#delegations h2", "bob's");
        browser.open("/ui/").wait_for(".runs", "by ada");
        assert_eq!(world.client.ask("profile list")["profiles"][0]["isDefault"], true);
        assert_contains(&world.server.maintain(&["user", "list"]).stdout, "disabled");
        let failed = world.client.run_with_id(world.client.list()[0]["runId"].as_str().unwrap());
        let successor = failed.resume().wait().succeeded();
        assert_eq!([successor.trail(), successor.output_of("startup").concat()], ["one two one two three", "default"]);
        assert_eq!(world.last_key(), OPENAI_KEY);
    }
}

#[test]
#[ignore = "writes this version's fixture: run it once, when a release changes the format"]
fn write_fixture() {
    let world = with_known_key(World::for_trail());
    let ada = world.person(ADMIN);
    let post = |path, body| assert_eq!(world.api().post(path, body).header("Cookie", &ada.cookie).send().status, 200);
    post(
        "/ui/environments",
        json!({"repository": REPOSITORY, "environment": r#"{"startup": "echo default; rm -rf .git/hooks"}"#}),
    );
    post("/ui/account/password", json!({"old": ada.password, "new": PASSWORD}));
    world.client.store_openai_key("org");
    // Not one of the client's templates, whose text must not get into the fixture.
    let graph = world.client.file(&trail::graph());
    let runtime = world.client.file(&json!({"harness": "codex", "provider": "openai", "model": "any"}));
    let files = ["--graph", graph.to_str().unwrap(), "--uniform-runtime-config", runtime.to_str().unwrap()];
    world.client.call(&[&["profile", "set", "usual", "--default"], &files[..]].concat()).succeeded();
    world.server.key_of("bob");
    world.server.maintain(&["user", "disable", "bob"]).succeeded();
    world.fail_next("two");
    world.trail().flag("--repository", REPOSITORY).without_secrets().run().failed_with("two_failed");

    Stored::write("team", &world.server);
}
