//! The commands `user` and `key`, passwords, and what is kept of them.

use std::process::Command;

use nix::sys::signal::Signal;

use testkit::api::Api;
use testkit::machine::{files_containing, public_folder, server_binary};
use testkit::process::stdout_of;
use testkit::server::{Launch, Server};
use testkit::team::ADMIN;
use testkit::{World, assert_contains, assert_lacks, json};

#[test]
fn accounts_are_made_before_the_first_start_and_none_is_there_by_default() {
    let folder = public_folder();
    let storage = folder.path().join("storage");
    let offline =
        |script: &str| stdout_of(Command::new("bash").args(["-ec", script]).arg(server_binary()).arg(&storage));

    let key = offline("$0 key create --storage $1 --user ' CI '");
    // As Notepad saves it.
    offline(r"printf '\xef\xbb\xbfa long pass phrase\r\n' | $0 user add --storage $1 grace --admin --password-stdin");

    assert!(key.starts_with("zk_") && !key.contains(char::is_whitespace), "{key}");
    let listed = offline("$0 user list --storage $1");
    assert_eq!(Vec::from_iter(listed.split_whitespace()), ["ci", "member", "keys", "only", "grace", "admin"]);
    let server = Server::start(Launch::default().hosted().flag("--storage", &storage));
    let api = Api(server.address);
    assert_eq!(api.get("/native-v2/hosted/identity").bearer(&key).send().body, json!({"owner": "user"}));
    let sign_in = |name, password| api.post("/ui/sign-in", json!({"name": name, "password": password})).send().status;
    assert_eq!(
        [sign_in(" Grace", "a long pass phrase"), sign_in("ci", ""), sign_in("admin", "admin")],
        [200, 403, 403]
    );
}

#[test]
fn a_change_of_an_account_takes_effect_while_the_server_runs() {
    let world = World::hosted();
    let (bob, user) = (world.keyed("bob"), |args: &[&str]| world.server.maintain(&[&["user"], args].concat()));
    let sets_for_all = || bob.try_to_store("org", "any", json!({"NAME": "a made-up value"})).status.success();

    assert!(!sets_for_all());
    user(&["role", "bob", "admin"]).succeeded();
    assert!(sets_for_all());
    user(&["disable", "bob"]).succeeded();
    assert_contains(&bob.refusal_of("list"), "unauthorized");
    assert_contains(&world.server.maintain(&["key", "create", "--user", "bob"]).error_output(), "bob is disabled");
    user(&["enable", "bob"]).succeeded();
    assert!(bob.list().is_empty());

    assert_contains(&user(&["add", "bob"]).error_output(), "already");
    assert_contains(&user(&["disable", "eve"]).error_output(), "no user named eve");
    assert_contains(&user(&["add", "a b"]).error_output(), "letters, digits");
    assert_contains(&user(&["add", "eve", "--password-stdin"]).error_output(), "12 to");
}

#[test]
fn wrong_passwords_are_limited_alike_for_users_and_strangers() {
    let world = World::hosted();
    let password = world.server.password_of(ADMIN);

    for name in [ADMIN, "nobody"] {
        let statuses = [(); 6].map(|()| world.sign_in(name, "not the password").send().status);
        assert_eq!(statuses, [403, 403, 403, 403, 403, 429]);
    }

    assert_contains(world.sign_in(ADMIN, &password).send().refused_with(429, "rate_limited"), "try again in");
    assert!(world.client.list().is_empty(), "keys work on");
    assert_eq!(world.sign_in(ADMIN, &world.server.password_of(ADMIN)).send().status, 200);
    assert_eq!(world.sign_in(ADMIN, &"long".repeat(5000)).send().status, 413);
}

#[test]
fn a_new_password_ends_logins_and_cookies_but_not_keys() {
    let world = World::hosted();
    let ada = world.person(ADMIN);
    assert!(ada.client.list().is_empty());

    world.server.password_of(ADMIN);

    assert_contains(&ada.client.refusal_of("list"), "zeroshot target login");
    assert_eq!(world.api().get("/ui/").header("Cookie", &ada.cookie).send().status, 401);
    assert!(world.client.list().is_empty());
}

#[test]
fn no_key_password_or_connection_value_is_kept_in_the_clear() {
    let mut world = World::for_trail().noting_keys().hosted().start();
    let (ada, value) = (world.person(ADMIN), "sk-made-up-and-stored-0123456789");
    let delegated = ada.client.ask("delegation create ci")["api_key"].as_str().unwrap().to_owned();
    ada.client.store("org", "openai", json!({"OPENAI_API_KEY": value}));
    // A password in the field for the name is a common slip.
    world.sign_in(&ada.password, "wrong").send();
    let run = world.trail().by(&world.with_key(&delegated)).without_secrets().run().succeeded();
    assert_eq!(world.last_key(), value);
    let backup = world.server.folder().join("backup");
    world.server.maintain(&["backup", backup.to_str().unwrap()]).succeeded();
    let run_log = run.log();
    // Killed, so that the write-ahead log is there to be searched too.
    world.server.stop(Signal::SIGKILL);

    let (cookie, login) = (ada.cookie.split_once('=').unwrap().1, ada.client.refresh_token());
    let lowered = ada.password.to_lowercase();
    for secret in [value, &delegated, world.client.key(), &ada.password, &lowered, cookie, &login] {
        assert_eq!(files_containing(world.server.folder(), secret), [""; 0]);
        assert_lacks(&(world.server.log() + &run_log), secret);
    }
    assert!(!files_containing(&backup, "$argon2id$").is_empty());
    let sealing_key = std::fs::read_to_string(world.server.storage().join("secret.key")).unwrap();
    assert_eq!(files_containing(&backup, sealing_key.trim()), [""; 0]);
}
