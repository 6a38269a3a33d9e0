//! What later clients can ask of a run, and what is refused by name.

use testkit::api::SUBMIT;
use testkit::graph::{group, patched, record, rooted_at, sequence, step};
use testkit::later_client::{DIALECT_A, DIALECT_D};
use testkit::push::{PASSWORD, Pushing, branch_of};
use testkit::repository::Repository;
use testkit::{Turn, Value, World, assert_contains, json};

fn with_login(request: Value) -> Value {
    let login = json!({"git": {"GIT_USERNAME": "user", "GIT_PASSWORD": PASSWORD}});
    patched(request, &json!({"connections": login, "submission": {"source": {"remote": {"connection": "git"}}}}))
}

fn with_context(request: Value, name: &str, repository: &Repository) -> Value {
    let url = &repository.url;
    let source = json!({"repository": url, "remote": {"url": url}, "branch": "main", "revision": repository.head()});
    let environment = json!({"contextRepositories": [{"repository": name}]});
    patched(request, &json!({"submission": {"environment": environment, "contextSources": [source]}}))
}

#[test]
fn context_repositories_are_there_before_startup_pinned_and_read_only_in_every_attempt() {
    let world = World::for_trail().start();
    world.git.require_login("user", PASSWORD);
    let library = world.git.publish("acme/library", &[("NOTES", "pinned\n")]);
    let job =
        world.trail().startup("cd $ZEROSHOT_CONTEXT/acme/library; cat NOTES; touch NOTES new 2>&- || echo read-only");
    let request = with_login(with_context(job.request(), "acme/library", &library));
    library.commit(&[("NOTES", "later\n")]);
    world.fail_next("two");
    let client = world.later_client(DIALECT_A);

    let first = client.submit(&request).wait().failed_with("two_failed");
    let (resume, second) = client.resume_of(&first, &first);
    client.call("run/resume", patched(resume, &json!({"connections": request["connections"]}))).unwrap();

    for run in [first, second.wait().succeeded()] {
        assert_eq!(run.output_of("startup"), ["pinned", "read-only"]);
        assert!(!run.patch().contains("NOTES"));
    }
    let call = &world.agent.calls()[0];
    assert_contains(&call.prompt, "$ZEROSHOT_CONTEXT/acme/library");
    assert!(call.env["ZEROSHOT_CONTEXT"].ends_with("/context"));
}

#[test]
fn commits_bear_the_identity_and_the_co_author_that_were_asked_for() {
    let pushing = Pushing::start();
    let mut request = with_login(pushing.job_without_login(&["echo hello >greeting"]).request());
    request["submission"]["runtime"]["nodes"]["deliver"] = json!({"kind": "git_delivery"});
    request["commitIdentity"] = json!({"name": "Release Bot", "email": "bot@example.test"});
    request["commitCoAuthor"] = json!({"name": " Zoë ", "email": "zoe@example.test"});

    let run = pushing.world.later_client(DIALECT_D).submit(&request).wait().succeeded();

    let format = "--format=%an <%ae>|%cn|%(trailers:key=Co-authored-by,valueonly)";
    let credits = pushing.on_host(&["log", "-1", format, &branch_of(&run)]);
    assert_eq!(credits, "Release Bot <bot@example.test>|Release Bot|Zoë <zoe@example.test>");
}

#[test]
fn an_agent_is_told_where_in_the_run_it_is() {
    let world = World::start();
    let graph = sequence(vec![group("loop", "twice", json!({"maxIterations": 2, "body": step("work")})), step("last")]);

    let run = world.job().graph(graph).plan(json!({})).run().succeeded();

    let names =
        ["RUN_ID", "NODE_NAME", "NODE_KIND", "NODE_INSTANCE_ID", "EXECUTION_REF", "NODE_ATTEMPT", "NODE_ITERATION"];
    let told = names.map(|name| world.agent.calls()[1].env[&format!("ZEROSHOT_{name}")].clone());
    assert_eq!(told, [&run.id, "work", "step", "1", "work-2", "1", "2"]);
}

#[test]
fn a_graph_means_what_its_client_meant_also_when_another_resumes_it() {
    let world = World::start();
    let state = record(&[("items", json!({"kind": "array", "items": {"kind": "null"}}), true)]);
    let each =
        json!({"state": state, "over": {"source": "state", "path": ["items"]}, "maxItems": 1, "body": step("work")});
    let done = json!({"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []});
    let mut graph =
        rooted_at(group("seq", "run", json!({"state": state, "children": [group("map", "each", each), done]})));
    graph["initialInput"] = state;
    let job = world.job().graph(graph).plan(json!({})).input(json!({"items": [null, null, null]}));

    job.run().succeeded();
    assert_eq!(world.nodes_run(), "");
    let gate = world.gate();
    world.agent.once("work", Turn::agree().after_running(&gate));
    let stopped = world.later_client(DIALECT_A).submit(&job.request());
    gate.wait_for_arrivals(1);
    world.resume_by_hand(&stopped.force_stop(), None).wait().succeeded();

    assert_eq!(world.nodes_run(), "work work work work");
}

#[test]
fn an_error_that_no_guard_reads_fails_a_later_clients_run_with_its_cause() {
    let world = World::with_agent(|call| {
        if call.model() == "work" { Turn::script("echo no luck >&2; exit 1") } else { Turn::agree() }
    });
    let job = world.job().graph(sequence(vec![step("work"), step("last")])).plan(json!({}));

    job.run().succeeded();

    assert_contains(
        world.later_client(DIALECT_A).submit(&job.request()).wait().failed_with("unhandled").cause(),
        "no luck",
    );
}

#[test]
fn what_is_not_honoured_is_refused_by_name() {
    let world = World::for_trail().start();
    let library = world.git.publish("acme/library", &[("NOTES", "")]);
    let (plain, of_submission) = (world.trail().request(), |patch: Value| json!({"submission": patch}));
    let of_node = |binding: Value| of_submission(json!({"runtime": {"nodes": {"one": binding}}}));
    let elsewhere = of_submission(json!({"source": {"repository": "acme/app", "remote": null}}));
    let changes = [
        ("connectionResolver", json!({"connectionResolver": {}})),
        ("gitCredentials", json!({"gitCredentials": {"kind": "https", "username": "a", "password": "b"}})),
        ("commitCoAuthor.name", json!({"commitCoAuthor": {"name": "A\nSigned-off-by: B", "email": "a@example.test"}})),
        ("workspace", of_submission(json!({"workspace": {"placement": "managed"}}))),
        ("networks", of_submission(json!({"graph": {"networks": {"all": {"members": ["one"]}}}}))),
        ("artifacts", of_submission(json!({"graph": {"root": {"artifacts": {}}}}))),
        ("filepath", of_submission(json!({"graph": {"initialInput": {"kind": "filepath"}}}))),
        ("maxConcurrency", of_submission(json!({"runtime": {"maxConcurrency": 0}}))),
        ("decision", of_node(json!({"kind": "decision"}))),
        ("request", of_node(json!({"kind": "request", "model": null}))),
        ("--forward-gh-token", of_node(json!({"connections": {"github": ["GH_TOKEN"]}}))),
        (
            "contextSources",
            of_submission(json!({"environment": {"contextRepositories": [{"repository": "acme/library"}]}})),
        ),
    ];
    let contexts = [
        ("not a repository's path", with_context(plain.clone(), "../library", &library)),
        ("not what contextSources pins", with_context(plain.clone(), "acme/other", &library)),
        ("the source itself", with_context(plain.clone(), "acme/app", &world.repository)),
        ("not on the source's host", with_context(patched(plain.clone(), &elsewhere), "acme/library", &library)),
    ];

    for (name, request) in
        changes.map(|(name, patch)| (name, patched(plain.clone(), &patch))).into_iter().chain(contexts)
    {
        let answer = world.later_client(DIALECT_D).post(SUBMIT, &request);
        assert_eq!(answer.status, 400, "{name}");
        assert_contains(answer.body["message"].as_str().unwrap(), name);
    }

    world
        .later_client(DIALECT_D)
        .submit(&patched(plain, &of_submission(json!({"graph": {"networks": {}}}))))
        .wait()
        .succeeded();
    let classic = world.trail().plan(json!({"activeMemory": {"repository": false}})).run().succeeded();
    assert_contains(&classic.log(), "activeMemory does nothing");
}
