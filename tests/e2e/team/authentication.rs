//! Which routes need which credential.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use nix::sys::signal::Signal;

use testkit::api::{DISCOVERY, SESSION, SOCKET};
use testkit::machine::project_file;
use testkit::process::stdout_of;
use testkit::rpc::{Rpc, refusal};
use testkit::team::ADMIN;
use testkit::{World, assert_contains, json};

const OPEN: [&str; 8] = [
    "GET /.well-known/oauth-authorization-server",
    "GET /.well-known/zeroshot-native-v2",
    "GET /healthz",
    "GET /ui/sign-in",
    "POST /oauth/device",
    "POST /oauth/revoke",
    "POST /oauth/token",
    "POST /ui/sign-in",
];

/// A router cannot list its routes, so this takes every text in the server's source that could be one.
fn possible_routes() -> BTreeSet<String> {
    let mut grep = Command::new("grep");
    let found = stdout_of(grep.args(["-rhoE", r#""/[-./_{}*a-z0-9]*""#]).arg(project_file("server/control")));
    found.lines().map(|quoted| quoted.trim_matches('"').to_owned()).collect()
}

#[test]
fn every_route_is_closed_but_those_for_getting_in() {
    let world = World::hosted();
    let run = world.trail().run().succeeded();
    let (routes, mut answers) = (possible_routes(), BTreeMap::new());
    assert!(routes.len() > 80 && routes.contains("/ui/runs/{run}/log/socket"));

    for route in routes.iter().map(String::as_str).chain(["/metrics"]) {
        let path = route.replace("{run}", &run.id).replace("{run_id}", &run.id).replace(['{', '}', '*'], "");
        for method in ["GET", "POST", "PUT", "DELETE"] {
            let mut request = world.api().post(&path, "{}");
            request.line = format!("{method} {path}");
            let status = request.send().status;
            assert_eq!(request.bearer("zk_made-up").send().status, status, "{method} {route}");
            answers.insert(format!("{method} {route}"), status);
        }
    }

    // An open path has no route for other methods.
    let is_beside_open = |request: &str| OPEN.iter().any(|open| open.split(' ').nth(1) == request.split(' ').nth(1));
    answers.retain(|request, status| *status != 401 && !(*status == 404 && is_beside_open(request)));
    answers.retain(|request, _| !request.contains(" /ui/static/"));
    assert_eq!(Vec::from_iter(answers.keys()), OPEN);
}

#[test]
fn a_sockets_token_is_good_for_one_run_and_nothing_else() {
    let world = World::hosted();
    let (key, [run, other]) = (world.client.key(), [(); 2].map(|()| world.trail().run()));
    let session = world.api().post(SESSION, json!({"runId": run.id})).bearer(key).send();
    let token = session.body["bearerToken"].as_str().unwrap();

    let mut rpc = Rpc::open_with(world.server.address, SOCKET, token);

    assert_eq!(rpc.call("run/status", json!({"runId": run.id})).unwrap()["runId"], run.id);
    refusal(rpc.call("run/status", json!({"runId": other.id})), "FORBIDDEN");
    refusal(rpc.call("run/list", json!({})), "FORBIDDEN");
    for forged in [token.replace(&run.id, &other.id), token.replace("zs_", "za_")] {
        assert_eq!(
            [world.api().upgrade(), world.api().get("/native-v2/hosted/runs")]
                .map(|it| it.bearer(&forged).send().status),
            [401; 2]
        );
    }
    assert_eq!(world.api().get("/native-v2/hosted/runs").bearer(token).send().status, 401);
    assert_eq!(world.api().upgrade().bearer(key).send().status, 401);
    assert_eq!(world.api().upgrade().header("Cookie", &world.person(ADMIN).cookie).send().status, 401);
}

#[test]
fn a_cookie_is_of_no_use_to_another_site_and_is_secure_behind_tls() {
    let world = World::for_trail().hosted().flag("--public-origin", "https://target.test").start();
    let password = world.server.password_of(ADMIN);

    let set = world.sign_in(ADMIN, &password).header("Host", "target.test").send().set_cookie;

    assert!(set.starts_with("__Host-") && set.ends_with("Path=/; HttpOnly; SameSite=Lax; Secure"), "{set}");
    let make_key = world.api().post("/ui/keys", json!({"name": "mine", "days": "1"}));
    let make_key = make_key.header("Host", "target.test").header("Cookie", set.split(';').next().unwrap());
    assert_eq!(make_key.clone().header("Origin", "https://other.target.test").send().status, 403);
    assert_eq!(make_key.clone().header("Content-Type", "text/plain").send().status, 415);
    assert_eq!(make_key.header("Origin", "https://target.test").send().status, 200);
}

#[test]
fn a_direct_targets_history_goes_to_the_team_and_is_never_served_open_again() {
    let mut world = World::for_trail().start();
    let run = world.failed_run();
    assert_eq!(world.api().get(DISCOVERY).send().body["authentication"], "none");
    assert_eq!(world.api().get("/ui/sign-in").send().status, 404);

    world.server.stop(Signal::SIGTERM);
    world.server.start_again_as(|launch| launch.hosted());

    assert!(!world.client.call(&["list"]).status.success());
    let member = world.keyed("bob");
    assert_contains(&member.run_with_id(&run.id).patch(), "+one\n+two\n");
    assert_contains(&member.refusal_of(&format!("discard-workspace {}", run.id)), "owner or an admin");
    let backup = world.server.folder().join("backup");
    world.server.maintain(&["backup", backup.to_str().unwrap()]).succeeded();
    world.server.stop(Signal::SIGTERM);
    for storage in [world.server.storage(), backup] {
        let refusal = world.server.refusal_of(|launch| launch.subcommand("serve").flag("--storage", storage));
        assert_contains(&refusal, "Give --hosted");
    }
}
