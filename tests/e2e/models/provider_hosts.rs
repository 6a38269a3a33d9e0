//! The providers' own lanes, with the real CLIs, in a network where the providers' names lead to the scripted model.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, io, thread};

use axum::response::IntoResponse;
use nix::sys::signal::Signal;
use testkit::machine::{public_folder, skipped_without_root};
use testkit::model::{KEY, Model, Reply};
use testkit::model_streams::{FRESH_INPUT, Message, responses_stream};
use testkit::process::stdout_of;
use testkit::proxy::Tunnel;
use testkit::service::LOOPBACK;
use testkit::tls::PROVIDER_HOSTS;
use testkit::{Value, World, assert_contains, json};

const IS_INSIDE: &str = "ZEROSHOT_TEST_HAS_OWN_NETWORK";

/// Runs the calling test again, with nothing but loopback and with its own `/etc/hosts`.
fn run_again_in_own_network() {
    let folder = public_folder();
    let hosts = folder.path().join("hosts");
    fs::write(&hosts, format!("127.0.0.1 localhost {}\n", PROVIDER_HOSTS.join(" "))).unwrap();
    let script = r#"ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@""#;
    let mut again = Command::new("unshare");
    again.args(["--net", "--mount", "sh", "-c", script]).arg(hosts).arg(env::current_exe().unwrap());
    again.args(["--exact", thread::current().name().unwrap()]).arg("--nocapture").env(IS_INSIDE, "1");
    assert_contains(&stdout_of(&mut again), "1 passed");
}

fn forward_https_port_to(destination: SocketAddr) {
    let listener = TcpListener::bind((LOOPBACK, 443)).unwrap();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(destination).unwrap();
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
            }
        }
    });
}

/// A world, and what answers at the providers' hosts. `None` if the test is skipped, or has passed in its own network.
fn world_with_provider_hosts() -> Option<(World, Tunnel)> {
    if skipped_without_root() {
        return None;
    }
    if env::var_os(IS_INSIDE).is_none() {
        run_again_in_own_network();
        return None;
    }
    let mut world = World::with().real_agents().start();
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_as(|launch| launch.variable("HTTPS_PROXY", "").variable("http_proxy", ""));
    let front = Tunnel::with_tls(&world.authority, LOOPBACK);
    forward_https_port_to(front.address());
    Some((world, front))
}

#[test]
fn each_lanes_key_reaches_its_providers_own_host_and_is_counted() {
    let Some((world, front)) = world_with_provider_hosts() else { return };
    let bedrock = [("AWS_BEARER_TOKEN_BEDROCK", KEY), ("AWS_REGION", "eu-west-1")];
    let foundry = [("AZURE_FOUNDRY_API_KEY", KEY), ("AZURE_FOUNDRY_RESOURCE", "acme")];

    for (harness, provider, fields, address) in [
        ("codex", "openai", &[("OPENAI_API_KEY", KEY)][..], "api.openai.com/v1/responses"),
        ("codex", "openrouter", &[("OPENROUTER_API_KEY", KEY)], "openrouter.ai/api/v1/responses"),
        ("codex", "foundry", &foundry, "acme.openai.azure.com/openai/v1/responses"),
        ("codex", "bedrock", &bedrock, "bedrock-mantle.eu-west-1.api.aws/openai/v1/responses"),
        ("claude", "anthropic", &[("ANTHROPIC_API_KEY", KEY)], "api.anthropic.com/v1/messages"),
        ("claude", "anthropic", &[("ANTHROPIC_AUTH_TOKEN", KEY)], "api.anthropic.com/v1/messages"),
        ("claude", "openrouter", &[("OPENROUTER_API_KEY", KEY)], "openrouter.ai/api/v1/messages"),
        ("claude", "foundry", &foundry, "acme.services.ai.azure.com/anthropic/v1/messages"),
        (
            "claude",
            "bedrock",
            &bedrock,
            "bedrock-runtime.eu-west-1.amazonaws.com/model/worker/invoke-with-response-stream",
        ),
        ("copilot", "openai", &[("OPENAI_API_KEY", KEY)], "api.openai.com/v1/responses"),
        ("copilot", "anthropic", &[("ANTHROPIC_API_KEY", KEY)], "api.anthropic.com/v1/messages"),
    ] {
        let model = Model::scripted_by_message(LOOPBACK, |_| Message::Text(r#"{"response":null}"#.to_owned()));
        front.forward_to(model.address());

        let run = world.submit(&world.job().request_on(harness, provider, fields)).wait().succeeded();

        let answered = Vec::from_iter(model.requests().into_iter().filter(|asked| asked.status == 200));
        assert_eq!(answered[0].address, address, "{harness} on {provider}");
        assert_eq!(run.shown()["usage"]["inputTokens"], json!(answered.len() * FRESH_INPUT), "{harness} on {provider}");
    }
}

#[test]
fn claude_searches_for_tools_as_it_does_without_the_proxy() {
    let Some((world, front)) = world_with_provider_hosts() else { return };
    let model = Model::start(LOOPBACK, Reply::agree);
    front.forward_to(model.address());

    world.submit(&world.job().request_on("claude", "anthropic", &[("ANTHROPIC_API_KEY", KEY)])).wait().succeeded();

    let tools = model.prompts().remove(0).body["tools"].take();
    assert!(tools.as_array().unwrap().iter().any(|tool| tool["name"] == "ToolSearch"), "{tools}");
}

#[test]
fn codex_has_its_provider_compact_a_long_conversation_and_that_is_counted() {
    const LONG_INPUT: usize = 900_000;
    let Some((world, front)) = world_with_provider_hosts() else { return };
    let model = Model::start(LOOPBACK, Reply::agree);
    front.forward_to(model.address());
    let has_begun = AtomicBool::new(false);
    model.intercept(move |request| {
        let body: Value = serde_json::from_slice(request.body()).ok()?;
        let command = Message::ToolCall { name: "exec_command", arguments: json!({"cmd": "true"}) };
        let mut events = responses_stream("long", &command, &body["model"]);
        if body["input"].as_array()?.iter().any(|item| item["type"] == "compaction_trigger") {
            events[2]["item"] = json!({"type": "compaction", "encrypted_content": "all that came before"});
            events.remove(1);
        } else if has_begun.swap(true, Ordering::SeqCst) {
            return None;
        } else {
            events[3]["response"]["usage"] =
                json!({"input_tokens": LONG_INPUT, "output_tokens": 1, "total_tokens": LONG_INPUT + 1});
        }
        let stream = String::from_iter(events.iter().map(|event| format!("data: {event}\n\n")));
        Some(([("content-type", "text/event-stream")], stream).into_response())
    });

    let run = world.submit(&world.job().request_on("codex", "openai", &[("OPENAI_API_KEY", KEY)])).wait().succeeded();

    assert_contains(&model.prompts().remove(0).body["input"].to_string(), "all that came before");
    assert_eq!(run.shown()["usage"]["inputTokens"], json!(LONG_INPUT + 2 * FRESH_INPUT));
}
