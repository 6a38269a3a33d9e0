//! The official client has the real Codex and Claude Code make a reviewed change.

use std::sync::atomic::{AtomicUsize, Ordering};

use nix::unistd::Uid;

use testkit::client::template;
use testkit::graph::executables;
use testkit::machine::{NOBODY, files_containing, is_root, skipped_without_root};
use testkit::model::{KEY, Model, Prompt, Reply, WRONG_KEY_MESSAGE};
use testkit::model_streams::{CACHE_READ, CACHE_WRITE, FRESH_INPUT, OUTPUT};
use testkit::prompt::review;
use testkit::run::Ended;
use testkit::service::LOOPBACK;
use testkit::{World, assert_contains, assert_lacks, json};

const TEMPLATE: &str = "software-change --delivery none";
const COMPLAINT: &str = "greeting.txt misspells hello";

#[test]
fn codex_makes_a_change_that_is_rejected_repaired_and_accepted() {
    reviewed_change(&World::with().real_agents().start(), "codex");
}

#[test]
fn claude_makes_a_change_that_is_rejected_repaired_and_accepted() {
    reviewed_change(&World::with().real_agents().start(), "claude");
}

#[test]
fn under_an_ordinary_user_everything_runs_as_that_user() {
    let world = World::with().real_agents().launch(|launch| launch.by_ordinary_user()).start();
    let user = if is_root() { NOBODY } else { Uid::current().as_raw() };

    assert_eq!(users_of_setup_startup_and_agents(&world), [user; 4]);
}

#[test]
fn under_root_only_setup_runs_as_root() {
    if skipped_without_root() {
        return;
    }
    let [setup, startup, codex, claude] = users_of_setup_startup_and_agents(&World::with().real_agents().start());

    assert_eq!(setup, 0);
    assert!((50000..60000).contains(&startup), "startup ran as {startup}");
    assert_eq!([codex, claude], [startup; 2]);
}

#[test]
fn a_wrong_key_soon_fails_codex_in_the_providers_words() {
    wrong_key("codex");
}

#[test]
fn a_wrong_key_soon_fails_claude_in_the_providers_words() {
    wrong_key("claude");
}

#[test]
fn an_answer_in_prose_is_corrected_in_the_same_session() {
    let world = World::with().real_agents().start();
    for harness in ["codex", "claude"] {
        // Twice, because Claude Code itself asks again once.
        let asked = AtomicUsize::new(0);
        let model = Model::start(LOOPBACK, move |prompt| match asked.fetch_add(1, Ordering::SeqCst) {
            0 | 1 => Reply::prose("I would rather chat."),
            _ => Reply::agree(prompt),
        });

        let run = world.job().through_gateway(harness, &model).run().succeeded();

        let prompts = model.prompts();
        assert_eq!(prompts.len(), 3);
        assert_eq!(prompts[2].history[0], prompts[0].history[0]);
        assert_contains(&run.log(), "I would rather chat.");
        assert_exact_token_usage(&run, harness, &prompts);
    }
}

#[test]
fn both_reach_foundry_and_take_the_plans_settings() {
    let world = World::with().real_agents().start();
    let codex = json!({
        "args": ["-c", "shell_environment_policy.set.FIRST='one'"],
        "options": {"shell_environment_policy": {"set": {"SECOND": "two \"too\""}}, "project_root_markers": [".git"]},
    });
    let claude = json!({"args": ["--append-system-prompt", "Mind the gap."], "options": {"language": "Frisian"}});
    for (harness, config) in [("codex", codex), ("claude", claude)] {
        // The last turn is a resumed one.
        let asked = AtomicUsize::new(0);
        let model = Model::start(LOOPBACK, move |prompt| match asked.fetch_add(1, Ordering::SeqCst) {
            0 | 1 => Reply::prose("Not yet."),
            _ => Reply::agree(prompt).after_running("echo $FIRST $SECOND"),
        });
        let job = world.job().plan(json!({"nodes": {"worker": {"harnessConfig": config}}}));
        let fields = [("AZURE_FOUNDRY_API_KEY", KEY), ("AZURE_FOUNDRY_BASE_URL", &model.url())];

        world.submit(&job.request_on(harness, "foundry", &fields)).wait().succeeded();

        let prompt = model.prompts().pop().unwrap();
        if harness == "codex" {
            assert_contains(&prompt.output, "one two \"too\"");
        } else {
            assert_contains(&prompt.body.to_string(), "Mind the gap.");
            assert_contains(&prompt.body.to_string(), "Frisian");
        }
    }
}

fn reviewed_change(world: &World, harness: &str) {
    let (worker, code) = (instructions_of("worker"), instructions_of("code"));
    let code_reviews = AtomicUsize::new(0);
    let model = Model::start(LOOPBACK, move |prompt| {
        if prompt.text().contains(&worker) {
            let command = match prompt.input()["codeFeedback"].as_str() {
                Some(COMPLAINT) => "sed -i s/helo/hello/ greeting.txt",
                _ => "cat README.md; greet >greeting.txt; echo key=$GATEWAY_API_KEY",
            };
            Reply::agree(prompt).after_running(command)
        } else if prompt.text().contains(&code) && code_reviews.fetch_add(1, Ordering::SeqCst) == 0 {
            Reply::answer(review("rejected", COMPLAINT)).after_running("cat greeting.txt")
        } else {
            Reply::agree(prompt).after_running("cat greeting.txt")
        }
    });

    let run = world
        .job()
        .source_from_checkout()
        .template(TEMPLATE)
        .through_gateway(harness, &model)
        .runtime(json!({"effort": "high"}))
        .setup(r#"cd "$ZEROSHOT_TOOLS/bin"; printf '#!/bin/sh\necho helo world\n' >greet; chmod +x greet"#)
        .run()
        .succeeded();
    assert!(run.output.status.success());

    let prompts = model.prompts();
    let [work, acceptance, code] = ["worker", "acceptance", "code"].map(|node| {
        let instructions = instructions_of(node);
        let of_node: Vec<_> = prompts.iter().filter(|prompt| prompt.text().contains(&instructions)).collect();
        assert_eq!(of_node.len(), 2, "the executions of {node}");
        of_node
    });
    assert_eq!(prompts.len(), 6, "no other agent runs");
    assert_contains(&work[0].output, "The app.");
    assert!(work[1].history.starts_with(&work[0].history), "the repair continues the worker's session");
    for reviews in [acceptance, code] {
        assert_contains(&reviews[0].output, "helo world");
        assert_contains(&reviews[1].output, "hello world");
        assert_eq!(reviews[1].history.len(), reviews[0].history.len(), "a reviewer starts afresh");
    }
    for Prompt { body, .. } in &prompts {
        let settings = if harness == "codex" { &body["reasoning"] } else { &body["output_config"] };
        assert_eq!((&body["model"], &settings["effort"]), (&json!("scripted"), &json!("high")));
    }
    let files = run.files();
    assert_eq!(files.read("greeting.txt"), "hello world\n");
    assert_contains(&run.patch(), "\n+hello world\n");
    assert_exact_token_usage(&run, harness, &prompts);

    let log = run.log();
    for tool_use in ["sed -i s/helo/hello/", "The app.", "hello world"] {
        assert_contains(&log, tool_use);
    }
    assert_lacks(&(log + &run.output.stdout + &world.server.log()), KEY);
    for folder in [&world.server.storage(), files.root()] {
        assert_eq!(files_containing(folder, KEY), [""; 0]);
    }
    assert_eq!(world.proxy.asked(), [""; 0], "with telemetry off, the CLI talks to the model alone");
    world.assert_no_process_of(&run);
}

/// Runs a reviewed change that Codex makes and Claude accepts.
fn users_of_setup_startup_and_agents(world: &World) -> [u32; 4] {
    let model = Model::start(LOOPBACK, |prompt| {
        Reply::agree(prompt).after_running("touch ~/mine README.md && git status -s && echo user=$(id -u)")
    });
    let claude = json!({"lane": {"harness": "claude", "provider": "gateway"}});
    let job = world.job().template(TEMPLATE).through_gateway("codex", &model);

    let run = job.plan(json!({"nodes": {"code": claude}})).setup("id -u").startup("id -u").run().succeeded();

    let of_hook = |hook| run.output_of(hook)[0].parse().unwrap();
    let of_node = |node: &str, conversation: &str| {
        let prompt = model.prompts().into_iter().find(|prompt| prompt.body["model"] == node).unwrap();
        assert!(prompt.body[conversation].is_array(), "{node} ran on the wrong CLI");
        prompt.output.split_once("user=").expect(&prompt.output).1.trim().parse().unwrap()
    };
    [of_hook("setup"), of_hook("startup"), of_node("worker", "input"), of_node("code", "messages")]
}

fn wrong_key(harness: &str) {
    let world = World::with().real_agents().start();
    let model = Model::start(LOOPBACK, Reply::agree);

    let job = world.job().through_gateway(harness, &model).secret("GATEWAY_API_KEY", "sk-made-up-and-wrong");
    let run = job.run().failed_with("worker_failed");

    assert_contains(run.cause(), WRONG_KEY_MESSAGE);
    assert_contains(&run.output.stderr, WRONG_KEY_MESSAGE);
    // Left to themselves, Codex asks 6 times and Claude Code 11 times in three minutes, in each turn.
    assert!((1..=6).contains(&model.refusals()), "the provider was asked {} times", model.refusals());
}

fn assert_exact_token_usage(run: &Ended, harness: &str, prompts: &[Prompt]) {
    let requests: usize = prompts.iter().map(|prompt| prompt.requests).sum();
    // OpenAI counts cached tokens as input; Anthropic does not.
    let input = if harness == "codex" { FRESH_INPUT + CACHE_READ + CACHE_WRITE } else { FRESH_INPUT };
    let expected = json!({
        "inputTokens": requests * input, "outputTokens": requests * OUTPUT, "complete": true,
        "cacheReadInputTokens": requests * CACHE_READ, "cacheCreationInputTokens": requests * CACHE_WRITE,
    });
    assert_eq!(run.token_usage(), &expected);
}

fn instructions_of(node: &str) -> String {
    let graph = template(TEMPLATE);
    let node = executables(&graph).into_iter().find(|found| found["name"] == node).unwrap();
    node["instructions"].as_str().unwrap().to_owned()
}

#[test]
fn a_provider_that_codex_cannot_reach_fails_the_run() {
    let world = World::with().real_agents().start();
    // Bound, so that no other test gets the port, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = socket.local_addr().unwrap();
    let job = world.job().runtime(json!({"provider": "gateway"})).secret("GATEWAY_API_KEY", "sk-made-up-key");

    let run = job.secret("GATEWAY_BASE_URL", &format!("http://{closed}")).run().failed_with("worker_failed");

    assert_contains(run.cause(), "cannot reach the provider");
}
