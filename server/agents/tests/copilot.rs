//! What the end-to-end tests cannot show of Copilot: a newer version's messages, and the settings for hosted providers.

use std::path::Path;

use serde_json::{Value, json};
use zeroshot_agents::{Ending, Launch, Transcript, Turn, Variables};
use zeroshot_protocol::checks::CheckPlan;
use zeroshot_protocol::event::Usage;
use zeroshot_protocol::link::Job;

fn launch(provider: &str, variables: &mut Variables) -> Launch {
    let job: Job = serde_json::from_value(json!({
        "execution": {"number": 1, "node": "work"}, "instructions": "", "is_review": false, "input": null, "model": "m",
        "contract": {"kind": "worker", "output": {"kind": "null"}}, "lane": {"harness": "copilot", "provider": provider},
        "tuning": {"config": {}}, "connections": {}, "variables": {}, "instance": 1, "shares_session": false, "steers": [],
        "check_plan": CheckPlan::default(), "must_pass_checks": false,
    }))
    .unwrap();
    let path = Path::new("/nowhere");
    let turn = Turn {
        job: &job,
        prompt: "Work.",
        proxy_url: Some("http://127.0.0.1:1/v1"),
        workspace: path,
        home: path,
        cache: path,
        session: None,
        unused_id: "new",
        schema: "{}",
        schema_file: path,
        fail_fast_on_bad_key: false,
    };
    zeroshot_agents::named("copilot").unwrap().launch(&turn, variables).unwrap()
}

fn only(name: &str) -> Variables {
    Variables::from([(name.to_owned(), "made-up-key".to_owned())])
}

fn play_back(case: &str) -> Transcript {
    let file = format!("{}/../../tests/fixtures/agents/copilot-{case}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let mut transcript = Transcript::opening_with(launch("github", &mut only("COPILOT_GITHUB_TOKEN")).calls);
    for line in std::fs::read_to_string(file).unwrap().lines() {
        zeroshot_agents::named("copilot").unwrap().read(&serde_json::from_str(line).unwrap(), &mut transcript);
    }
    transcript
}

#[test]
fn a_recorded_turn_is_approved_counted_and_answered() {
    let transcript = play_back("success");

    let methods = Vec::from_iter(transcript.unsent.iter().map(|call| &call["method"]));
    let approval = "session.permissions.handlePendingPermissionRequest";
    assert_eq!(methods, ["connect", "session.create", "session.send", approval, "session.detach"]);
    assert!(matches!(transcript.provisional, Some(Ending::Answered(answer)) if answer.contains("rejected")));
    let tokens = Usage { input: 246, output: 14, cache_read: Some(40), cache_creation: Some(6), complete: true };
    assert_eq!(transcript.turn_tokens, tokens);
}

#[test]
fn a_recorded_error_fails_the_turn_though_the_request_succeeds() {
    let transcript = play_back("auth-failure");

    assert!(!zeroshot_agents::named("copilot").unwrap().may_retry(&transcript));
    assert!(matches!(transcript.provisional, Some(Ending::Failed(cause)) if cause.contains("HTTP 401")));
}

#[test]
fn the_github_token_goes_in_a_request_and_nowhere_else() {
    let mut variables = only("COPILOT_GITHUB_TOKEN");

    let Launch { arguments, calls, .. } = launch("github", &mut variables);

    assert_eq!(
        [&calls[1]["params"]["gitHubToken"], &calls[1]["params"]["provider"]],
        [&json!("made-up-key"), &Value::Null]
    );
    assert!(!format!("{arguments:?} {variables:?}").contains("made-up-key"));
    assert!(!variables.contains_key("COPILOT_OFFLINE"));
}

#[test]
fn openrouter_is_asked_for_completions() {
    let calls = launch("openrouter", &mut only("OPENROUTER_API_KEY")).calls;

    let url = "http://127.0.0.1:1/v1";
    let provider = json!({"type": "openai", "wireApi": "completions", "baseUrl": url, "apiKey": "made-up-key"});
    assert_eq!(calls[1]["params"]["provider"], provider);
}
