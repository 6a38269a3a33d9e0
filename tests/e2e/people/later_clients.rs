//! Suspension, questions, steering and vectors, by the later clients' own methods. No real one is run.

use testkit::api::DISCOVERY;
use testkit::graph::{asking, question, sequence, step};
use testkit::later_client::{DIALECT_B, DIALECT_D, LaterClient};
use testkit::rpc::refusal;
use testkit::run::Run;
use testkit::{Turn, Value, World, assert_contains, json};

fn submit_question(world: &World, client: LaterClient) -> Run {
    let mut request = world.job().graph(asking(question())).input(json!({"text": "Ship it?"})).request();
    request["submission"]["runtime"]["nodes"]["question"] = json!({"kind": "request"});
    let run = client.submit(&request);
    run.awaiting("question");
    run
}

fn kinds(vectors: &Value) -> Vec<&str> {
    vectors["vectors"].as_array().unwrap().iter().map(|vector| vector["kind"].as_str().unwrap()).collect()
}

#[test]
fn a_question_suspends_the_run_and_an_answer_starts_its_successor() {
    let world = World::start();
    let client = world.later_client(DIALECT_B);
    let run = submit_question(&world, client);
    let about = json!({"runId": run.id});

    let status = client.call("run/status", about.clone()).unwrap();
    let suspended = &status["status"];
    assert_eq!(
        json!([suspended["phase"], suspended["reason"], suspended["request"]["text"]]),
        json!(["suspended", "request", "Ship it?"])
    );
    assert_eq!(status["workspaceRecovery"]["recoverable"], true);
    assert_eq!(run.phase(), "running");
    let inbox = client.call("inbox/list", json!({})).unwrap();
    assert_eq!(json!([inbox["requests"][0]["runId"], inbox["requests"][0]["state"]]), json!([run.id, "pending"]));

    let (mut resume, successor) = client.resume_of(&run, &run);
    refusal(client.call("run/resume", resume.clone()), "invalid_request");
    resume["from"] = json!({"kind": "answer", "signals": {"decision": "yes"}, "output": {}});
    assert_contains(&refusal(client.call("run/resume", resume.clone()), "invalid_request"), "count");
    resume["from"]["output"]["count"] = 1.into();
    let mut keyless = resume.clone();
    keyless["connections"] = json!({});
    refusal(client.call("run/resume", keyless), "CONNECTION_UNAVAILABLE");
    for _ in 0..2 {
        assert_eq!(
            client.call("run/resume", resume.clone()).unwrap(),
            json!({"runId": successor.id, "resumedFrom": run.id})
        );
    }

    successor.wait().succeeded();
    assert_eq!(Vec::from_iter(world.agent.calls().iter().map(|call| call.model())), ["before", "after"]);
    assert_eq!(client.call("run/status", about.clone()).unwrap()["status"]["phase"], "suspended");
    assert_eq!(client.events("run/watch", about.clone()).pop().unwrap()["status"]["phase"], "suspended");
    run.wait().failed_with("continued");
    let shown = client.call("inbox/show", about).unwrap();
    assert_eq!(json!([shown["state"], shown["successorRunId"]]), json!(["answered", successor.id]));
    assert_eq!(client.call("inbox/list", json!({})).unwrap(), json!({"requests": []}));
    let vectors = client.call("run/vectors", json!({"runId": successor.id})).unwrap();
    assert_eq!(kinds(&vectors), ["request", "answer", "continuation"]);
    let answer = client.call("run/vector", json!({"runId": successor.id, "id": vectors["vectors"][1]["id"]})).unwrap();
    assert_eq!(
        [&answer["requestId"], &answer["answer"]["output"]],
        [&suspended["request"]["id"], &json!({"count": 1})]
    );
}

#[test]
fn a_question_that_was_answered_on_a_page_does_not_end_a_later_watch() {
    let world = World::start();
    let client = world.later_client(DIALECT_B);
    let run = submit_question(&world, client);

    run.act("answer", json!({"signals": {"decision": "yes"}, "output": {"count": 1}}));

    run.wait().succeeded();
    let events = client.events("run/watch", json!({"runId": run.id}));
    assert!(events.iter().all(|event| event["status"]["phase"] != "suspended"));
    assert_eq!(events.last().unwrap()["status"]["phase"], "finished");
}

#[test]
fn a_team_suspends_steers_and_resumes_over_http_and_the_socket() {
    let world = World::with().hosted().start();
    let client = world.later_client(DIALECT_D);
    let gate = world.gate();
    world.agent.once("one", Turn::agree().after_running(&gate));
    let run = client.submit(&world.job().graph(sequence(vec![step("one"), step("two")])).request());
    gate.wait_for_arrivals(1);
    let extensions = client.get(DISCOVERY).body["extensions"].take();
    let post = |key: &str, route: &str, body: Value| {
        client.post(&extensions[key]["route_templates"][route].as_str().unwrap().replace("{run_id}", &run.id), &body)
    };
    let about = json!({"runId": run.id});

    assert_eq!(post("hosted_run_controls", "suspend", about.clone()).body["status"]["suspendRequested"], true);
    gate.open();
    run.awaiting("paused");
    let steered = client
        .call(
            "run/steer",
            json!({"runId": run.id, "partId": run.id, "text": "Be brief", "mode": "once", "node": "two"}),
        )
        .unwrap();
    assert_eq!(
        json!([steered["partId"], steered["steer"]["textBytes"], steered["steer"]["executions"]]),
        json!([run.id, 8, []])
    );
    let status = client.call("run/status", about.clone()).unwrap();
    assert_eq!(json!([status["status"]["reason"], status["status"]["node"]]), json!(["command", "two"]));
    assert_eq!(status["steers"], json!([steered["steer"]]));

    let (resume, successor) = client.resume_of(&run, &run);
    assert_eq!(post("hosted_workspace_recovery", "resume", resume).body["currentPartId"], successor.id);

    successor.wait().succeeded();
    let calls = world.agent.calls();
    assert_eq!(calls.len(), 2);
    assert_contains(&calls[1].prompt, "Be brief");
    let events = client.events("run/watch", about.clone());
    assert!(events.iter().all(|event| event["status"]["phase"] != "suspended"));
    let vectors = post("hosted_run_controls", "vectors", about.clone()).body;
    assert_eq!(kinds(&vectors), ["suspend_request", "suspension", "steer", "continuation", "steer_receipt"]);
    let page = post(
        "hosted_run_controls",
        "vectors",
        json!({"runId": run.id, "after": vectors["vectors"][1]["id"], "limit": 1}),
    )
    .body;
    assert_eq!(page["nextAfter"], steered["steer"]["id"]);
    assert_eq!(
        post("hosted_run_controls", "vector", json!({"runId": run.id, "id": page["nextAfter"]})).body["text"],
        "Be brief"
    );
    assert_eq!(post("hosted_inbox", "list", json!({})).body, json!({"requests": []}));
    assert_eq!(post("hosted_inbox", "show", about.clone()).status, 404);
    refusal(client.call("run/suspend", about), "invalid_request");
}
