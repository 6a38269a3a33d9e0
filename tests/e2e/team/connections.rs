//! `zeroshot connection`, and what runs get from it.

use std::fs;

use nix::sys::signal::Signal;

use testkit::job::Job;
use testkit::machine::skipped_without_root;
use testkit::push::{PASSWORD, Pushing, branch_of};
use testkit::wait::wait_until;
use testkit::{World, assert_contains, assert_lacks, json};

#[test]
fn connections_are_set_listed_and_deleted_and_never_returned() {
    let world = World::hosted();
    let (ada, bob) = (&world.client, world.keyed("bob"));

    ada.store("user", "mine", json!({"OLD": "a made-up value"}));
    ada.store("user", "mine", json!({"FIRST": "a made-up value", "SECOND": "two\nlines ✓"}));
    ada.store("org", "ours", json!({"THIRD": "a made-up value"}));

    assert_contains(&ada.try_to_store("user", "mine", json!({"BLANK": " \r\n"})).error_output(), "BLANK has no value");
    let mine = json!({"key": "mine", "scope": "user", "kind": "static", "fields": ["FIRST", "SECOND"]});
    assert_eq!(ada.ask("connection list"), json!({"connections": [mine]}));
    assert_eq!(bob.ask("connection list"), json!({"connections": []}));
    assert_eq!(bob.ask("connection list --scope org")["connections"][0]["fields"], json!(["THIRD"]));
    assert_eq!(bob.ask("connection delete mine")["deleted"], false);
    assert_eq!(world.api().post("/native-v2/hosted/connections/resolve", "{}").bearer(ada.key()).send().status, 404);
    assert_eq!([(); 2].map(|()| ada.ask("connection delete mine")["deleted"] == true), [true, false]);
}

#[test]
fn a_connection_comes_whole_from_the_request_or_the_user_or_the_organization() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let bob = world.keyed("bob");
    bob.store_openai_key("user");
    let job = world.trail().by(&bob).without_secrets().hook_connection("shop", &["SHOP_URL", "SHOP_KEY"]);
    let job = job.startup("echo ${SHOP_URL:0:3} ${SHOP_KEY:0:3} ${SHOP_MORE:-only}");
    let values = |from: &str| json!({"SHOP_URL": format!("{from}-url-made-up"), "SHOP_KEY": format!("{from}-key-made-up"), "SHOP_MORE": "undeclared"});
    let seen = |job: &Job| job.run().succeeded().output_of("startup").concat();

    let refusal = job.try_to_start().error_output();
    assert_contains(&refusal, "connection_unavailable");
    assert_contains(&refusal, "zeroshot connection set shop --field SHOP_KEY --field SHOP_URL");
    world.client.store("org", "shop", values("org"));
    assert_eq!(seen(&job), "org org only");
    bob.store("user", "shop", json!({"SHOP_URL": "bob-url-made-up"}));
    assert_eq!(seen(&job), "org org only");
    bob.store("user", "shop", values("bob"));
    let job = job.secret("SHOP_URL", "own-url-made-up");
    assert_eq!(seen(&job), "bob bob only");
    assert_eq!(seen(&job.secret("SHOP_KEY", "own-key-made-up")), "own own only");
}

#[test]
fn a_stored_github_connection_serves_checkout_and_delivery() {
    let pushing = Pushing::of(World::with().hosted().behind_proxy());
    let world = &pushing.world;
    world.git.require_login("x-access-token", "ghp_madeUp0123456789");
    world.client.store_openai_key("org");
    world.client.store("org", "github", json!({"GH_TOKEN": "ghp_madeUp0123456789"}));

    let job = pushing.job_without_login(&["echo hello >greeting"]).flag("--repository", "acme/app");
    let run = job.without_secrets().run().succeeded();

    assert_eq!(pushing.on_host(&["show", &format!("{}:greeting", branch_of(&run))]), "hello");
}

#[test]
fn a_stored_login_serves_another_git_host() {
    let pushing = Pushing::of(World::with().hosted());
    pushing.world.client.store_openai_key("user");
    pushing.world.client.store("user", "git", json!({"GIT_USERNAME": "user", "GIT_PASSWORD": PASSWORD}));

    let run = pushing.job(&["echo hello >greeting"]).without_secrets().run().succeeded();

    assert_eq!(pushing.commits(&run).len(), 1);
    assert_lacks(&run.log(), PASSWORD);
}

#[test]
fn queued_runs_with_stored_or_their_own_connections_survive_a_restart_in_their_order() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut world = World::for_trail().hosted().flag("--max-runs", "1").start();
        world.client.store_openai_key("org");
        let failed = world.failed_run();
        let (live, _gate) = world.held_run();
        let stored = world.trail().without_secrets();
        let (first, inline) = (stored.start(), world.trail().start());
        let successor = failed.resume_from(&failed.checkpoints()[1]);
        let mut follower = world.client.start(&["logs", &first.id]);
        wait_until("the follower", || follower.stdout().contains("Waiting for a free slot"));

        world.restart(signal);

        assert_eq!(successor.wait().succeeded().trail(), "one two three");
        assert_eq!(first.wait().succeeded().trail(), "one two three");
        assert_eq!(world.nodes_run(), "one two one two one two three one two three two three");
        assert_contains(&follower.finish().succeeded().stdout, "from three");
        live.wait().failed_with("runtime_lost");
        inline.wait().succeeded();
    }
}

#[test]
fn connections_open_only_under_the_key_that_sealed_them() {
    let mut world = World::hosted();
    let file = world.server.folder().join("key");
    let restart_with = |world: &mut World, text: &str| {
        world.server.stop(Signal::SIGTERM);
        fs::write(&file, text).unwrap();
        world.server.start_again_with("--secret-key-file", &file);
    };
    let job = world.trail().without_secrets();
    restart_with(&mut world, "a made-up key of more than 32 characters");
    world.client.store_openai_key("user");

    world.server.stop(Signal::SIGTERM);
    assert_contains(&world.server.refusal_of(|launch| launch.without_flag("--secret-key-file")), "another key");

    restart_with(&mut world, "\u{feff}a made-up key of more than 32 characters \r\n");
    job.run().succeeded();
    world.server.stop(Signal::SIGTERM);
    fs::write(&file, "short").unwrap();
    assert_contains(&world.server.refusal_of(|launch| launch), "32 random characters");

    world.server.start_again_as(|launch| {
        launch.without_flag("--secret-key-file").subcommand("serve --hosted --forget-unreadable-connections")
    });
    assert_contains(&job.try_to_start().error_output(), "zeroshot connection set openai");
}

#[test]
fn a_missing_key_is_called_missing_and_a_backup_opens_with_a_copy_of_it_or_without_connections() {
    let mut world = World::hosted();
    world.client.store_openai_key("org");
    let job = world.trail().without_secrets();
    let (key, backup) = (world.server.storage().join("secret.key"), world.server.folder().join("backup"));
    world.server.maintain(&["backup", backup.to_str().unwrap()]).succeeded();
    world.server.stop(Signal::SIGTERM);

    assert_contains(&world.server.refusal_of(|launch| launch.flag("--storage", &backup)), "secret.key is missing");
    assert_contains(&world.server.refusal_of(|launch| launch.flag("--secret-key-file", "none")), "none is missing");
    assert!(!backup.join("secret.key").exists());

    world.server.start_again_as(|launch| launch.flag("--storage", &backup).flag("--secret-key-file", key));
    job.run().succeeded();

    world.server.stop(Signal::SIGTERM);
    world.server.start_again_as(|launch| {
        launch.without_flag("--secret-key-file").subcommand("serve --hosted --forget-unreadable-connections")
    });
    assert_contains(&job.try_to_start().error_output(), "zeroshot connection set openai");
    assert!(backup.join("secret.key").exists());
}
