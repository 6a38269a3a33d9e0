//! `/api`: its document, its list, and who may act.

use testkit::machine::{project_file, skipped_without_root};
use testkit::rest::openai_connection;
use testkit::{Value, World, assert_contains, json};

const DOCUMENT: &str = "docs/openapi.json";

#[test]
fn the_openapi_document_is_the_one_in_the_manual() {
    let served = World::start().api().get("/api/openapi.json").send().body;

    if std::env::var_os("ZEROSHOT_TEST_RECORD").is_some() {
        std::fs::write(project_file(DOCUMENT), format!("{served:#}\n")).unwrap();
    }
    let recorded: Value = std::fs::read_to_string(project_file(DOCUMENT)).unwrap().parse().unwrap();
    assert!(served == recorded, "if the change is meant, record {DOCUMENT} again with ZEROSHOT_TEST_RECORD=1");
    let text = served.to_string();
    for reference in text.split("\"#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(served["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
}

#[test]
fn runs_are_listed_by_pages_and_filters() {
    let world = World::start();
    let done = ["Alpha & one", "Alpha & two"].map(|title| world.job().flag("--title", title).run().succeeded());
    let waiting = world.job().asking("Well?", json!({})).start();
    waiting.awaiting("question");
    let list = |path: &str| {
        let page = world.api().get(path).send().body;
        let ids = page["runs"].as_array().unwrap().iter().map(|run| run["id"].as_str().unwrap().to_owned());
        (Vec::from_iter(ids), page["next"].as_str().map(String::from))
    };

    assert_eq!(list("/api/runs?state=waiting"), (vec![waiting.id.clone()], None));
    let (first, next) = list("/api/runs?q=alpha+%26&limit=1");
    assert_eq!(first, [done[1].id.clone()]);
    assert_eq!(list(&next.unwrap()), (vec![done[0].id.clone()], None));

    let run = done[0].shown();
    let usage =
        json!({"inputTokens": 10, "cacheReadTokens": 0, "cacheWriteTokens": 0, "outputTokens": 2, "costUsd": null});
    assert_eq!(
        json!([run["state"], run["waitingFor"], run["failure"], run["usage"]]),
        json!(["succeeded", null, null, usage])
    );
    assert_eq!(run["url"], world.server.origin() + &done[0].page(""));
    for query in ["status=failed", "state=odd", "limit=0", "before=x"] {
        world.api().get(&format!("/api/runs?{query}")).send().refused_with(400, "request.invalid");
    }
    world.api().get("/api/runs/unknown").send().refused_with(404, "request.not_found");
    assert_contains(waiting.try_to("steer", json!({"txt": "x"})).refused_with(400, "request.invalid"), "txt");
    waiting
        .request_to("pause", json!({}))
        .header("Content-Type", "text/plain")
        .send()
        .refused_with(415, "json_required");
}

#[test]
fn in_a_team_the_owner_or_an_admin_acts_and_the_audit_trail_has_who_did() {
    if skipped_without_root() {
        return;
    }
    let world = World::with().hosted().start();
    let (bob, eve) = (world.keyed("bob"), world.keyed("eve"));
    let run = world.job().asking("Well?", json!({})).by(&bob).start();
    run.awaiting("question");
    let answer = json!({"signals": {"decision": "no"}, "output": {"count": 1}});
    let text = json!({"text": "Hello"});
    let as_eve = eve.run_with_id(&run.id);
    for (action, body) in [
        ("stop", &json!({})),
        ("pause", &json!({})),
        ("steer", &text),
        ("answer", &answer),
        ("resume", &text),
        ("follow-up", &text),
    ] {
        as_eve.try_to(action, body.clone()).refused_with(403, "forbidden");
        run.request_to(action, body.clone()).without_header("Authorization").send().refused_with(401, "unauthorized");
    }
    assert_eq!(as_eve.shown()["state"], "waiting");

    run.act("steer", text.clone());
    world.client.run_with_id(&run.id).act("answer", answer.clone());

    assert_contains(run.try_to("answer", answer).refused_with(409, "request.conflict"), "ada (key");
    run.wait().failed_with("declined");
    assert_eq!(
        world.api().put("/api/connections/openai", &openai_connection()["openai"]).bearer(bob.key()).send().status,
        204
    );
    world.api().delete("/api/connections/openai?scope=org").bearer(bob.key()).send().refused_with(403, "forbidden");
    world.client.run_with_id(&run.id).go_on("follow-up", text).awaiting("question");
    let log = world.server.log();
    let entries = Vec::from_iter(log.lines().filter(|line| line.contains("audit") && line.contains(&run.id)));
    for (actor, action) in
        [("bob", "steered the run"), ("ada", "answered the question"), ("ada", "followed up the run")]
    {
        assert!(entries.iter().any(|entry| entry.contains(actor) && entry.contains(action)), "{entries:#?}");
    }
}
