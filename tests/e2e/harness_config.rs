//! A binding's `harnessConfig`, `contextWindow` and `maxTokens`.

use testkit::agent::print;
use testkit::model::KEY;
use testkit::recordings::{self, agreeing};
use testkit::{Turn, Value, World, assert_contains, assert_lacks, json};

const GATEWAY: [(&str, &str); 3] =
    [("GATEWAY_BASE_URL", "https://gateway.test"), ("GATEWAY_API_KEY", KEY), ("GATEWAY_API", "anthropic-messages")];

fn request(world: &World, harness: &str, binding: Value) -> Value {
    world.job().plan(json!({"nodes": {"worker": binding}})).request_on(harness, "gateway", &GATEWAY)
}

#[test]
fn what_would_not_be_honoured_is_refused_by_name() {
    let world = World::start();
    let args = |args: &[&str]| json!({"harnessConfig": {"args": args}});
    let options = |options: Value| json!({"harnessConfig": {"options": options}});

    for (harness, binding, named) in [
        ("codex", args(&["--model=other"]), "--model"),
        ("codex", args(&["-mother"]), "-m"),
        ("codex", args(&["-c", "model_provider=other"]), "model_provider"),
        ("codex", args(&["--config=model_providers.gateway.env_key='X'"]), "model_providers"),
        ("codex", args(&["resume"]), "only flags"),
        ("codex", options(json!({"model_providers": {"gateway": {"base_url": "x"}}})), "model_providers"),
        ("codex", options(json!({"notify": [null]})), "notify"),
        ("codex", json!({"contextWindow": 1000}), "contextWindow"),
        ("claude", args(&["--bare", "--", "hello"]), "only flags"),
        ("claude", args(&["--output-format", "text"]), "--output-format"),
        ("claude", options(json!({"env": {"ANTHROPIC_API_KEY": "x"}})), "env"),
        ("claude", json!({"maxTokens": 1000}), "maxTokens"),
        ("copilot", args(&["--deny-tool=shell"]), "harnessConfig.args"),
        ("copilot", options(json!({"sessionId": "mine"})), "sessionId"),
        ("pi", args(&["--api-key", "x"]), "--api-key"),
        ("opencode", options(json!({"provider": {}})), "provider"),
        ("gemini", options(json!({"security": {"auth": {"selectedType": "x"}}})), "security.auth"),
        ("gemini", options(json!({"model": "other"})), "model.name"),
        ("gemini", json!({"effort": "max"}), "effort"),
    ] {
        let answer = world.api().submit(&request(&world, harness, binding));

        assert_contains(answer.refused_with(400, "run.rejected"), "node worker");
        assert_contains(answer.refused_with(400, "run.rejected"), named);
    }
}

/// Runs a node, and returns its arguments and the JSON that `show` prints in its place.
fn settings_of(harness: &str, binding: Value, show: &'static str) -> (String, Vec<Value>) {
    let world = recordings::world_with(move |call| {
        Turn::script(format!("({show}) >shown\n{}", print(&agreeing(call, "success"))))
    });
    let shown = world.submit(&request(&world, harness, binding)).wait().succeeded().files().read("shown");
    assert_lacks(&shown, KEY);
    let call = world.agent.only_call();
    let shown = shown.replace(&call.env["GATEWAY_BASE_URL"], "PROXY");
    let settings = serde_json::Deserializer::from_str(&shown).into_iter().map(Result::unwrap);
    (call.args.join(" "), settings.collect())
}

#[test]
fn pi_is_given_its_arguments_settings_and_limits() {
    let config = json!({"args": ["--tools", "read"], "options": {"retry": {"enabled": false}}});
    let binding = json!({"effort": "high", "contextWindow": 9000, "maxTokens": 500, "harnessConfig": config});

    let (arguments, files) = settings_of("pi", binding, "cd $PI_CODING_AGENT_DIR; cat settings.json models.json");

    assert_contains(&arguments, "--thinking high");
    assert!(arguments.ends_with("--tools read"), "{arguments}");
    assert_eq!(files[0], config["options"]);
    let api = "anthropic-messages";
    let model = json!({
        "id": "worker", "name": "worker", "api": api, "reasoning": true, "contextWindow": 9000, "maxTokens": 500,
    });
    let gateway = json!({"baseUrl": "PROXY", "api": api, "apiKey": "$GATEWAY_API_KEY", "models": [model]});
    assert_eq!(files[1], json!({"providers": {"gateway": gateway}}));
}

#[test]
fn opencode_is_given_its_arguments_settings_and_limits() {
    let config = json!({"args": ["--thinking"], "options": {"snapshot": true}});
    let binding = json!({"effort": "low", "contextWindow": 9000, "harnessConfig": config});

    let (arguments, settings) = settings_of("opencode", binding, "printenv OPENCODE_CONFIG_CONTENT");

    assert!(arguments.ends_with("--variant low --thinking"), "{arguments}");
    assert_eq!([&settings[0]["snapshot"], &settings[0]["autoupdate"]], [true, false]);
    let gateway = &settings[0]["provider"]["gateway"];
    assert_eq!([&gateway["npm"], &gateway["options"]["baseURL"]], ["@ai-sdk/anthropic", "PROXY/v1"]);
    assert_eq!(gateway["models"]["worker"]["limit"], json!({"context": 9000, "output": 0}));
    assert_eq!(gateway["models"]["worker"]["variants"], json!({"low": {"effort": "low"}}));
}

#[test]
fn geminis_settings_are_laid_over_the_servers() {
    let options = json!({"model": {"maxSessionTurns": 9}, "security": {"blockGitExtensions": true}});
    let binding = json!({"effort": "low", "harnessConfig": {"args": ["--debug"], "options": options}});

    let (arguments, files) = settings_of("gemini", binding, "cat ~/.gemini/settings.json");

    assert!(arguments.ends_with("--debug"), "{arguments}");
    assert_eq!(files[0]["model"], options["model"]);
    assert_eq!(files[0]["security"], json!({"auth": {"selectedType": "gemini-api-key"}, "blockGitExtensions": true}));
    assert_contains(&files[0]["modelConfigs"].to_string(), r#""thinkingLevel":"LOW""#);
}
