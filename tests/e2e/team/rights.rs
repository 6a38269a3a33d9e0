//! A member is refused wherever more is needed, and so is a key where a person is.

use nix::sys::signal::Signal;

use testkit::client::Client;
use testkit::download::Download;
use testkit::machine::skipped_without_root;
use testkit::team::{ADMIN, set_profile};
use testkit::{World, assert_contains, assert_lacks, json};

#[test]
fn a_member_sees_every_run_and_changes_only_their_own() {
    if skipped_without_root() {
        return;
    }
    let world = World::for_trail().noting_keys().hosted().start();
    let (bob, eve) = (world.keyed("bob"), world.keyed("eve"));
    bob.store("user", "openai", json!({"OPENAI_API_KEY": "sk-made-up-and-bobs"}));
    world.client.store_openai_key("user");
    let (gate, job) = (world.hold_next("two"), world.trail().by(&bob));
    let run = job.start();
    gate.wait_for_arrivals(1);
    let is_refused =
        |command: &str| assert_contains(&eve.refusal_of(&format!("{command} {}", run.id)), "owner or an admin");
    let by_hand = |path: String| world.api().post(&path, "{}").bearer(eve.key()).send().status;

    assert_eq!(eve.run_with_id(&run.id).phase(), "running");
    is_refused("force-stop");
    assert_eq!(
        [by_hand(format!("/api/runs/{}/stop", run.id)), by_hand(format!("/native-v2/hosted/runs/{}/force", run.id))],
        [403; 2]
    );
    run.force_stop().failed_with("force_stopped");
    is_refused("resume");
    is_refused("discard-workspace");
    assert_eq!(["/discard", "/delete"].map(|action| by_hand(run.page(action))), [403; 2]);
    assert_eq!(by_hand(format!("/api/runs/{}/resume", run.id)), 403);
    assert_contains(&eve.run_with_id(&run.id).patch(), "+one\n+two\n");

    // An admin may, but does not lend it their own secrets.
    let successor = world.client.run_with_id(&run.id).resume().wait().succeeded();
    assert_eq!(world.last_key(), "sk-made-up-and-bobs");
    assert_contains(&run.log(), "Connections: openai from the client");
    assert_contains(&successor.log(), "Connections: openai of the run's owner");
    assert_eq!(world.api().post(&successor.page("/delete"), "{}").bearer(bob.key()).send().status, 200);
}

#[test]
fn a_workspaces_archive_is_for_its_owner_and_admins() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let (bob, eve) = (world.keyed("bob"), world.keyed("eve"));
    let run = world.trail().by(&bob).run().succeeded();
    let archive = format!("/api/runs/{}/workspace.tar.gz", run.id);

    for request in [
        world.api().get(&archive),
        world.api().get(&format!("{archive}?checkpoint={}", run.last_checkpoint().id)),
        world.api().post(&format!("/native-v2/hosted/runs/{}/export-workspace", run.id), json!({"runId": run.id})),
    ] {
        assert_contains(request.clone().bearer(eve.key()).send().refused_with(403, "forbidden"), "owner or an admin");
        for allowed in [&bob, &world.client] {
            assert_eq!(request.clone().bearer(allowed.key()).send().status, 200, "{}", request.line);
        }
    }
    for tab in ["/changes", "/checkpoints"] {
        let page = |client: &Client| Download::with_key(&(world.server.origin() + &run.page(tab)), Some(client.key()));
        assert_contains(&page(&bob).succeeded().text(), &archive);
        assert_lacks(&page(&eve).succeeded().text(), &archive);
    }
}

#[test]
fn a_member_cannot_change_what_is_the_organizations() {
    let world = World::hosted();
    let (ada, bob) = (world.person(ADMIN), world.person("bob"));
    ada.client.store_openai_key("org");
    set_profile(&ada.client, "ours", "any", &["--scope", "org"]).succeeded();
    let organization =
        world.api().get("/native-v2/hosted/session").header("Cookie", &bob.cookie).send().body["organization_id"]
            .take();
    let whose = format!("--owner org --organization {}", organization.as_str().unwrap());

    assert_contains(&bob.client.try_to_store("org", "any", json!({"NAME": "made up"})).error_output(), "only an admin");
    assert_contains(&set_profile(&bob.client, "ours", "other", &["--scope", "org"]).error_output(), "only an admin");
    for command in ["connection delete openai", "profile remove ours", "profile default ours"] {
        assert_contains(&bob.client.refusal_of(&format!("{command} --scope org")), "only an admin");
    }
    for command in ["create ci", "list"] {
        assert_contains(&bob.client.refusal_of(&format!("delegation {command} {whose}")), "only an admin");
    }
    for made in
        [format!("delegation create ci {whose}"), "delegation create own".to_owned()].map(|it| ada.client.ask(&it))
    {
        let [id, key] = ["delegation", "key"].map(|part| made[part]["id"].as_str().unwrap());
        let of_it = ["show", "disable", "key list", "key create"].map(|command| format!("{command} {id}"));
        for command in of_it.into_iter().chain([format!("key revoke {id} {key}")]) {
            assert_contains(&bob.client.refusal_of(&format!("delegation {command}")), "you have no delegation");
        }
    }

    let draft = json!({"graph": world.trail().request()["submission"].to_string(), "runtime": ""});
    for request in [
        world.api().get("/ui/users"),
        world.api().get("/ui/audit"),
        world.api().post("/ui/users", json!({"name": "eve", "role": "admin"})),
        world.api().post("/ui/users/bob", json!({"change": "admin"})),
        world.api().post("/ui/users/ada", json!({"change": "password"})),
        world.api().post("/ui/environments", json!({"repository": "acme/app", "environment": "{}"})),
        world.api().post("/ui/keys", json!({"name": "ci", "days": "1", "scope": "org"})),
        world.api().post("/ui/connections", json!({"key": "any", "scope": "org", "name1": "A", "value1": "made up"})),
        world.api().post("/ui/profiles/-/save", json!({"name": "new", "draft": draft})),
        world.api().post("/ui/profiles/ours/delete", json!({"revision": "any"})),
    ] {
        assert_contains(request.header("Cookie", &bob.cookie).send().refused_with(403, "forbidden"), "only an admin");
    }
}

#[test]
fn not_even_an_admins_key_makes_keys_users_or_logins() {
    let world = World::hosted();
    for request in [
        world.api().get("/native-v2/hosted/delegations?owner=user"),
        world.api().post("/native-v2/hosted/delegations", json!({"name": "more", "owner": "user"})),
        world.api().post("/ui/keys", json!({"name": "more", "days": "1"})),
        world.api().post("/ui/users", json!({"name": "eve", "role": "admin"})),
        world.api().post("/ui/users/bob", json!({"change": "password"})),
        world.api().post("/ui/account/password", json!({"old": "", "new": "a long pass phrase"})),
        world.api().post("/ui/activate", json!({"code": "CCCC-CCCC", "answer": "approve"})),
    ] {
        assert_contains(request.bearer(world.client.key()).send().refused_with(403, "forbidden"), "an API key may not");
    }
}

#[test]
fn a_setup_beside_everyones_secrets_is_for_admins() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let (job, bob) = (world.trail().setup("whoami"), world.keyed("bob"));

    assert_contains(&job.clone().by(&bob).try_to_start().error_output(), "--placement docker");

    assert_eq!(job.run().output_of("setup"), ["root"]);
    // The default is an admin's own.
    let default = json!({"repository": world.repository.url, "environment": r#"{"setup": "whoami"}"#});
    world.api().post("/ui/environments", default).bearer(world.client.key()).send();
    assert_eq!(world.trail().by(&bob).run().output_of("setup"), ["root"]);
    let snoop = format!("cat {}/secret.key", world.server.storage().display());
    let snooping = world.trail().by(&bob).startup(snoop).run().failed_with("environment_startup_failed");
    assert_contains(snooping.cause(), "Permission denied");
}

#[test]
fn where_runs_have_the_servers_own_user_only_admins_start_them() {
    let world = World::for_trail().hosted().by_ordinary_user().start();

    assert_contains(&world.trail().by(&world.keyed("bob")).try_to_start().error_output(), "not started as root");

    world.trail().run().succeeded();
}

#[test]
fn where_runs_have_the_machines_docker_only_admins_start_them() {
    let world = World::for_trail().hosted().flag("--run-docker-host", "unix:///nowhere/docker.sock").start();

    assert_contains(&world.trail().by(&world.keyed("bob")).try_to_start().error_output(), "--run-docker-host");
}

#[test]
fn the_setup_of_someone_who_is_no_admin_any_more_is_not_run_again() {
    if skipped_without_root() {
        return;
    }
    let mut world = World::for_trail().hosted().flag("--max-runs", "1").start();
    world.client.store_openai_key("org");
    let job = world.trail().without_secrets().setup("true");
    world.fail_next("two");
    let (failed, (_live, _gate), queued) = (job.run(), world.held_run(), job.start());

    world.server.maintain(&["user", "role", ADMIN, "member"]).succeeded();
    world.restart(Signal::SIGTERM);

    assert_contains(&failed.try_to_resume(&[], &[]).error_output(), "only admins");
    assert_contains(queued.wait().failed_with("runtime_lost").cause(), "only admins");
}

#[test]
fn a_member_does_not_choose_what_a_default_setup_gets_as_root() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let default = json!({"setup": "echo ${MIRROR:0:3}", "connections": {"mirror": ["MIRROR"]}}).to_string();
    let form = json!({"repository": world.repository.url, "environment": default});
    world.api().post("/ui/environments", form).bearer(world.client.key()).send();
    let bob = world.keyed("bob");
    bob.store("user", "mirror", json!({"MIRROR": "bob-made-up"}));

    assert_contains(&world.trail().by(&bob).try_to_start().error_output(), "--scope org");

    world.client.store("org", "mirror", json!({"MIRROR": "org-made-up"}));
    assert_eq!(world.trail().by(&bob).run().output_of("setup"), ["org"]);
}
