//! Wrong passwords from elsewhere do not lock a user out.

use std::process::Command;

use nix::sys::signal::Signal;

use testkit::process::stdout_of;
use testkit::team::ADMIN;
use testkit::{World, json};

/// Signs in as the admin with `curl`, and returns the status.
fn sign_in(world: &World, password: &str, options: &[&str]) -> String {
    let mut curl = Command::new("curl");
    curl.current_dir(world.server.folder()).args([
        "-q",
        "-sS",
        "--noproxy",
        "*",
        "-o",
        "/dev/null",
        "-w",
        "%{http_code}",
    ]);
    curl.args([
        "-H",
        "Content-Type: application/json",
        "-d",
        &json!({"name": ADMIN, "password": password}).to_string(),
    ]);
    stdout_of(curl.args(options).arg(world.server.origin() + "/ui/sign-in"))
}

#[track_caller]
fn guess_until_limited(world: &World, options: &[&str]) {
    let statuses = [(); 6].map(|()| sign_in(world, "not the password", options));
    assert_eq!(statuses, ["403", "403", "403", "403", "403", "429"]);
}

#[test]
fn wrong_passwords_count_against_their_own_address() {
    let world = World::hosted();
    let password = world.server.password_of(ADMIN);

    guess_until_limited(&world, &["--interface", "127.0.0.2"]);
    guess_until_limited(&world, &["-H", "X-Forwarded-For: 192.0.2.1"]);

    assert_eq!(sign_in(&world, &password, &[]), "200");
    assert_eq!(sign_in(&world, &password, &["-H", "X-Forwarded-For: 192.0.2.2"]), "200");
    assert_eq!(sign_in(&world, &password, &["--interface", "127.0.0.2"]), "429");
}

#[test]
fn where_all_have_one_address_a_browser_that_has_signed_in_before_has_its_own_count() {
    let mut world = World::hosted();
    let password = world.server.password_of(ADMIN);
    assert_eq!(sign_in(&world, &password, &["--cookie-jar", "jar"]), "200");
    world.restart(Signal::SIGTERM);
    let browser = ["--cookie", "jar"];

    guess_until_limited(&world, &[]);

    assert_eq!(sign_in(&world, &password, &browser), "200");
    let forged = format!("zeroshot-device-{}=made.dXA", world.server.address.port());
    assert_eq!(sign_in(&world, &password, &["--cookie", &forged]), "429");
    guess_until_limited(&world, &browser);

    // Whoever knew the old password keeps no count of their own.
    let password = world.server.password_of(ADMIN);
    guess_until_limited(&world, &[]);
    assert_eq!(sign_in(&world, &password, &browser), "429");
}

#[test]
fn wrong_passwords_do_not_keep_a_user_from_changing_theirs() {
    let world = World::hosted();
    let ada = world.person(ADMIN);
    guess_until_limited(&world, &[]);

    let new = "a made-up pass phrase";
    let change = world.api().post("/ui/account/password", json!({"old": ada.password, "new": new}));
    let device_cookie = change.header("Cookie", &ada.cookie).send().set_cookie;

    guess_until_limited(&world, &[]);
    assert_eq!(sign_in(&world, new, &["--cookie", device_cookie.split(';').next().unwrap()]), "200");
}
