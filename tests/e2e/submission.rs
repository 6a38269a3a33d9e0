//! Discovery and the submission route.

use std::collections::HashSet;
use std::thread;

use nix::sys::signal::Signal;
use uuid::Uuid;

use testkit::api::{DISCOVERY, SUBMIT};
use testkit::graph::{patched, record, sequence, step};
use testkit::job::OPENAI_KEY;
use testkit::machine::project_file;
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json};

#[test]
fn discovery_advertises_only_the_extensions_that_work() {
    let world = World::start();

    let discovery = world.api().get(DISCOVERY).send().body;

    let extensions: Vec<_> = discovery["extensions"].as_object().unwrap().keys().collect();
    let working = [
        "comment_delivery",
        "git_transport",
        "node_runtime_lanes",
        "request_ask",
        "request_wait",
        "resume_runtime",
        "run_history",
        "run_size_catalog",
        "run_suspension",
        "run_vectors",
        "runtime_harnesses",
        "steering",
        "task_resolution",
        "workspace_checkpoint_opt_out",
        "workspace_checkpoints",
        "workspace_recovery",
    ];
    assert_eq!(extensions, working);
}

#[test]
fn one_key_gives_one_run_at_once_after_its_end_and_after_a_restart() {
    let (mut world, gate) = (World::start(), Gate::closed());
    gate.open();
    let request = world.job().setup(&gate).request();
    let repeat = || patched(request.clone(), &json!({"runId": Uuid::now_v7().to_string()}));

    let api = world.api();
    let ids: HashSet<String> = thread::scope(|scope| {
        let senders = [(); 20].map(|()| scope.spawn(|| api.submit(&repeat()).accepted()));
        senders.map(|sender| sender.join().unwrap()).into()
    });
    assert_eq!(ids.len(), 1);
    let run = world.client.run_with_id(ids.iter().next().unwrap()).wait().succeeded();

    assert_eq!(world.api().submit(&repeat()).accepted(), run.id);
    world.restart(Signal::SIGKILL);
    assert_eq!(world.api().submit(&repeat()).accepted(), run.id);
    assert_eq!(world.api().submit(&patched(repeat(), &json!({"runId": null}))).accepted(), run.id);
    let without_secrets = patched(repeat(), &json!({"connections": {"openai": null}}));
    assert_eq!(world.api().submit(&without_secrets).accepted(), run.id);
    assert_eq!((world.client.list().len(), gate.arrivals(), world.agent.calls().len()), (1, 1, 1));
}

#[test]
fn other_content_under_a_known_key_or_run_id_is_a_conflict() {
    let mut world = World::start();
    let request = world.job().request();
    world.api().submit(&request).accepted();
    let same_key = json!({"runId": Uuid::now_v7().to_string(), "submission": {"title": "Another"}});
    let same_id = json!({"submission": {"submissionKey": "another"}});

    for _before_and_after_a_restart in 0..2 {
        for change in [&same_key, &same_id] {
            world.api().submit(&patched(request.clone(), change)).refused_with(409, "request.conflict");
        }
        world.restart(Signal::SIGTERM);
    }
    assert_eq!(world.client.list().len(), 1);
}

#[test]
fn the_official_client_can_repeat_a_submission() {
    let world = World::start();
    let job = world.job().flag("--submission-key", "nightly-1");

    assert_eq!(job.run().succeeded().id, job.run().succeeded().id);
    assert_contains(&job.flag("--title", "Another").try_to_start().error_output(), "request.conflict");
}

#[test]
fn a_receipt_means_that_the_run_is_stored() {
    let (mut world, gate) = (World::start(), Gate::closed());

    let id = world.api().submit(&world.job().flag("--title", "Durable ✓").setup(&gate).request()).accepted();
    world.restart(Signal::SIGKILL);

    let runs = world.client.list();
    assert_eq!((runs.len(), &runs[0]["runId"], &runs[0]["title"]), (1, &json!(id), &json!("Durable ✓")));
}

#[test]
fn an_ill_formed_submission_is_refused_and_the_field_named() {
    let world = World::start();
    let request = world.job().graph(sequence(vec![step("worker")])).request();
    let in_submission = |change| json!({"submission": change});
    let in_step = |change| in_submission(json!({"graph": sequence(vec![patched(step("worker"), &change)])}));

    for (change, named) in [
        (json!({"runId": "7"}), "runId"),
        (json!({"runId": "9b2f0c1e-4a3d-4c5b-8e6f-0a1b2c3d4e5f"}), "runId"),
        (json!({"connections": null}), "connections"),
        (json!({"surprise": 1}), "surprise"),
        (in_submission(json!({"title": null})), "title"),
        (in_submission(json!({"title": 7})), "title"),
        (in_submission(json!({"title": "two\nlines"})), "title"),
        (in_submission(json!({"submissionKey": ""})), "submissionKey"),
        (in_submission(json!({"source": {"revision": "main"}})), "revision"),
        (in_submission(json!({"source": {"branch": "--help"}})), "branch"),
        (in_submission(json!({"runtime": {"size": ""}})), "size"),
        (in_submission(json!({"runtime": {"nodes": {"worker": {"effort": "heroic"}}}})), "effort"),
        (in_submission(json!({"environment": {"setup": ["make"]}})), "setup"),
        (in_step(json!({"attempts": "two"})), "attempts"),
        (in_step(json!({"retries": 2})), "retries"),
    ] {
        let answer = world.api().submit(&patched(request.clone(), &change));
        assert_contains(answer.refused_with(400, "request.invalid"), named);
    }
    for not_a_submission in ["", "{", "[]", "null"] {
        world.api().post(SUBMIT, not_a_submission).send().refused_with(400, "request.invalid");
    }
    assert_eq!(world.client.list().len(), 0);
}

#[test]
fn a_submission_that_cannot_run_is_refused_and_the_cause_named() {
    let world = World::start();
    let request = world.job().graph(sequence(vec![step("worker")])).request();
    let in_submission = |change| json!({"submission": change});
    let in_environment = |change| in_submission(json!({"environment": change}));
    let unbound = json!({
        "input": record(&[("task", json!({"kind": "string"}), true)]),
        "inputBindings": [{"target": ["task"], "value": {"source": "state", "path": ["nowhere"]}}],
    });

    for (change, named) in [
        (json!({"connections": {"openai": null}}), "openai"),
        (json!({"connections": {"openai": {"OPENAI_API_KEY": ""}}}), "OPENAI_API_KEY"),
        (json!({"connections": {"undeclared": {"TOKEN": "made-up"}}}), "undeclared"),
        (in_submission(json!({"initialInput": {"surplus": 1}})), "surplus"),
        (in_submission(json!({"graph": sequence(vec![patched(step("worker"), &unbound)])})), "nowhere"),
        (in_submission(json!({"runtime": {"nodes": {"worker": null}}})), "worker"),
        (in_submission(json!({"runtime": {"provider": "anthropic"}})), "anthropic"),
        (in_submission(json!({"runtime": {"activeMemory": {"budgetBytes": 0}}})), "budgetBytes"),
        (in_submission(json!({"source": {"remote": {"url": "http://git.test/acme/app.git"}}})), "url"),
        (in_submission(json!({"source": {"remote": {"url": "https://u:p@git.test/acme/app.git"}}})), "url"),
        (in_environment(json!({"variables": {"PATH": "/opt/bin"}})), "PATH"),
        (in_environment(json!({"variables": {"NOT-A-NAME": "x"}})), "NOT-A-NAME"),
        (in_environment(json!({"variables": {"TOO_LONG": "x".repeat(200_000)}})), "TOO_LONG"),
        (in_environment(json!({"startup": "#".repeat(65_537)})), "startup"),
        (in_environment(json!({"setup": "echo \0"})), "setup"),
    ] {
        let answer = world.api().submit(&patched(request.clone(), &change));
        // Some of these are as much ill formed as inadmissible.
        let code = if answer.body["code"] == "request.invalid" { "request.invalid" } else { "run.rejected" };
        assert_contains(answer.refused_with(400, code), named);
    }
    assert_eq!(world.client.list().len(), 0);
}

#[test]
fn the_official_client_shows_why_it_was_refused() {
    let world = World::start();

    let complaint = world.job().runtime(json!({"provider": "openrouter"})).try_to_start().error_output();

    assert_contains(&complaint, "run.rejected");
    assert_contains(&complaint, "openrouter");
}

#[test]
fn a_refusal_quotes_no_secret_and_stays_short_enough_to_be_shown() {
    let world = World::start();
    let request = world.job().request();

    for change in [
        json!({"connections": {"openai": OPENAI_KEY}}),
        json!({"connections": OPENAI_KEY}),
        json!({format!("\n{}", "é".repeat(5000)): 1}),
    ] {
        let answer = world.api().submit(&patched(request.clone(), &change));
        assert_lacks(answer.refused_with(400, "request.invalid"), OPENAI_KEY);
    }
    assert_lacks(&world.server.log(), OPENAI_KEY);
}

#[test]
fn a_body_that_is_too_large_is_refused_without_being_awaited() {
    let world = World::start();
    let request = world.job().input(json!({"task": "x".repeat(4 << 20)})).request();
    let only_announced = world.api().post(SUBMIT, "").header("Content-Length", "1000000000");

    assert_contains(world.api().submit(&request).refused_with(413, "request.too_large"), "4 MiB");
    only_announced.send().refused_with(413, "request.too_large");
}

#[test]
fn a_body_that_is_too_deep_is_refused() {
    let world = World::start();
    let request = world.job().request();
    let deep_input = "[".repeat(100_000) + &"]".repeat(100_000);
    let deep_graph = r#"{"kind":"seq","name":"n","children":["#.repeat(20_000) + &"]}".repeat(20_000);

    for (pointer, deep) in [("/submission/initialInput", deep_input), ("/submission/graph/root", deep_graph)] {
        let mut request = request.clone();
        *request.pointer_mut(pointer).unwrap() = Value::from("DEEP");
        let answer = world.api().post(SUBMIT, request.to_string().replace("\"DEEP\"", &deep)).send();
        let message = answer.refused_with(400, "request.invalid");
        assert!(["deep", "depth", "nest"].iter().any(|word| message.contains(word)), "{message}");
    }
    assert_eq!(world.client.list().len(), 0);
}

#[test]
fn another_route_is_not_found() {
    let world = World::start();
    world.api().get("/native-v2/nothing").send().refused_with(404, "request.not_found");
}

#[test]
fn the_manuals_example_works_without_the_client() {
    let world = World::with_agent(|_| Turn::agree().after_running("echo 1.0 >VERSION"));
    let page = std::fs::read_to_string(project_file("docs/api.md")).unwrap();
    let example = page.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let (server, url, commit) = (world.server.origin(), &world.repository.url, world.repository.head());

    let printed = world.client.shell(&format!("SERVER={server} URL={url} COMMIT={commit}{example}"), "/".as_ref());

    assert_contains(&printed.stdout, "'succeeded'");
    assert_contains(&printed.succeeded().stdout, "+1.0");
}
