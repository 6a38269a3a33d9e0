//! The project file that an admin stores for a repository.

use testkit::checks::{GREETS, check};
use testkit::machine::skipped_without_root;
use testkit::rest::openai_connection;
use testkit::{World, assert_contains, json};

use super::{alone, working};

fn route_of(world: &World) -> String {
    format!("/api/projects/{}", world.repository.url.replace(':', "%3A").replace('/', "%2F"))
}

#[test]
fn an_admins_check_adds_to_the_repositorys_and_a_resume_takes_the_latest() {
    let world = working(&["echo hello >greeting.txt"]);
    let runs = world.commit_counted_check(GREETS, "");
    let store = |text: &str| world.api().put(&route_of(&world), json!({"text": text})).send();
    assert_contains(
        store("\n[[checks]]\nnmae = 'x'").refused_with(400, "request.invalid"),
        "line 3: unknown field `nmae`",
    );
    assert_eq!(store(&check("echo 'FAIL: forbidden'; false")).status, 204);

    let run = alone(&world).run().failed_with("checks_failed");

    assert_contains(run.cause(), "FAIL: forbidden");
    let checks = run.shown()["checks"].take();
    assert_eq!([&checks[0]["name"], &checks[0]["passed"]], [&json!("tests"), &json!(false)]);
    assert_eq!([&checks[1]["name"], &checks[1]["passed"]], [&json!("tests.repository"), &json!(true)]);

    store(&check("true"));
    run.go_on("resume", json!({"connections": openai_connection()})).wait().succeeded();
    assert_eq!(runs.arrivals(), 1);
    assert_eq!(world.api().get("/api/projects").send().body["projects"][0]["text"], check("true"));
    for _ in 0..2 {
        assert_eq!(world.api().delete(&route_of(&world)).send().status, 204);
    }
    assert_eq!(world.api().get("/api/projects").send().body, json!({"projects": []}));
}

#[test]
fn a_member_may_read_it_and_not_change_it() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let member = world.keyed("bob");
    let storing = || world.api().put(&route_of(&world), json!({"text": check("true")}));

    assert_eq!(storing().bearer(world.client.key()).send().status, 204);

    storing().bearer(member.key()).send().refused_with(403, "forbidden");
    world.api().delete(&route_of(&world)).bearer(member.key()).send().refused_with(403, "forbidden");
    assert_eq!(world.api().get("/api/projects").bearer(member.key()).send().body["projects"][0]["text"], check("true"));
}
