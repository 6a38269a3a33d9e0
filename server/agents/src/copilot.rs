//! GitHub's Copilot CLI, run as a JSON-RPC server. In no other mode does it report its tokens.

use anyhow::bail;
use serde_json::{Value, json};
use zeroshot_graph::{AgentBinding, Provider};
use zeroshot_protocol::event::{Level, Usage};
use zeroshot_protocol::spending::Tokens;

use crate::address::address_fields;
use crate::provider::{Api, field, fields_with_api, usual_url_for_responses};
use crate::transcript::{cause, text, usage};
use crate::turn::set_defaults;
use crate::{Ending, Fields, Harness, Launch, Reserved, Transcript, Turn, Variables};

const NAME: &str = "Copilot";
const PROTOCOL_VERSION: u64 = 3;

// The IDs of a turn's requests.
const CONNECT: u64 = 1;
const OPEN: u64 = 2;
const SEND: u64 = 3;
const DETACH: u64 = 4;
const FIRST_APPROVAL: u64 = 5;

pub struct Copilot;

impl Harness for Copilot {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> &'static str {
        "copilot"
    }

    fn providers(&self) -> &'static [Provider] {
        use Provider::*;
        &[GitHub, OpenAi, Anthropic, OpenRouter, Gateway, Bedrock]
    }

    fn fields(&self, provider: Provider) -> Fields {
        fields_with_api(provider)
    }

    fn address_fields(&self, provider: Provider) -> &'static [&'static str] {
        match provider {
            Provider::Bedrock => &["AWS_BEDROCK_BASE_URL"],
            // Copilot reads these itself.
            Provider::GitHub => &["COPILOT_GH_HOST", "COPILOT_API_URL", "GH_HOST"],
            other => address_fields(other),
        }
    }

    fn usual_url(&self, provider: Provider, variables: &Variables) -> anyhow::Result<String> {
        usual_url_for_responses(provider, variables)
    }

    fn tokens_in(&self, usage: Usage) -> Tokens {
        // Copilot's input includes the cached tokens.
        let tokens = Tokens::from(usage);
        Tokens { input: tokens.input.saturating_sub(tokens.cache_read).saturating_sub(tokens.cache_write), ..tokens }
    }

    fn repository_settings(&self) -> &'static [&'static str] {
        &[".github/hooks", ".github/copilot/settings.json", ".claude/settings.json"]
    }

    fn session_paths(&self) -> &'static [&'static str] {
        &[".copilot/session-state"]
    }

    fn reserved(&self) -> Reserved {
        Reserved {
            variables: &["COPILOT_HOME"],
            flags: "",
            options: "model models reasoningEffort provider providers gitHubToken sessionId configDir cloud \
                      workingDirectory streaming requestPermission requestUserInput",
        }
    }

    fn check(&self, agent: &AgentBinding) -> Result<(), String> {
        if !agent.tuning.config.args.is_empty() {
            return Err("harnessConfig.args: Copilot runs as a server, and takes its settings in options".to_owned());
        }
        Ok(())
    }

    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch> {
        turn.refuse_fields(self.reserved().variables)?;
        let id = turn.session.unwrap_or(turn.unused_id);
        let mut session = turn.settings(json!({
            "sessionId": id, "model": turn.job.model, "workingDirectory": turn.workspace.to_string_lossy(),
            "streaming": true, "requestPermission": true, "requestUserInput": false,
            "excludedTools": ["ask_user"], "enableSessionTelemetry": false, "envValueMode": "direct",
        }));
        if let Some(effort) = turn.effort() {
            session["reasoningEffort"] = effort.into();
        }
        if turn.job.lane.provider == Provider::GitHub {
            session["gitHubToken"] = variables.remove("COPILOT_GITHUB_TOKEN").into();
        } else {
            session["provider"] = own_provider(turn, variables)?;
            // Offline means without GitHub, which Copilot accepts only if it has this address.
            variables.insert("COPILOT_PROVIDER_BASE_URL".to_owned(), text(&session["provider"]["baseUrl"]).to_owned());
            set_defaults(variables, &[("COPILOT_OFFLINE", "true")]);
        }
        // Copilot unpacks 170 MB of itself, by default into each new home.
        let cache = turn.cache.join("copilot");
        set_defaults(variables, &[("COPILOT_CACHE_HOME", &cache.to_string_lossy()), ("COPILOT_DISABLE_KEYTAR", "1")]);

        let calls = vec![
            call(CONNECT, "connect", json!({})),
            call(OPEN, if turn.session.is_some() { "session.resume" } else { "session.create" }, session),
            call(SEND, "session.send", json!({"sessionId": id, "prompt": turn.prompt, "wait": true})),
            call(DETACH, "session.detach", json!({"sessionId": id})),
        ];
        let mut arguments = vec!["--headless", "--stdio", "--no-auto-update", "--no-auto-login", "--no-ask-user"];
        arguments.extend(["--disable-builtin-mcps", "--log-level", "error", "--model", &turn.job.model]);
        Ok(Launch { calls, ..Launch::with(arguments) })
    }

    fn read(&self, message: &Value, transcript: &mut Transcript) {
        match (message["method"].as_str(), &message["id"]) {
            (Some("session.event"), _) => read_event(&message["params"], transcript),
            (Some(_), Value::Null) => {}
            // Copilot would wait for ever for an answer.
            (Some(method), id) => {
                let error = json!({"code": -32601, "message": format!("{method} is not offered")});
                transcript.unsent.push(json!({"jsonrpc": "2.0", "id": id, "error": error}));
            }
            (None, _) => read_response(message, transcript),
        }
    }
}

fn call(id: u64, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
}

fn own_provider(turn: &Turn, variables: &Variables) -> anyhow::Result<Value> {
    let url = turn.url()?;
    let (api, key) = match turn.job.lane.provider {
        Provider::OpenAi => (Api::Responses, "OPENAI_API_KEY"),
        Provider::Anthropic => (Api::Messages, "ANTHROPIC_API_KEY"),
        Provider::OpenRouter => (Api::Completions, "OPENROUTER_API_KEY"),
        Provider::Bedrock => (Api::Responses, "AWS_BEARER_TOKEN_BEDROCK"),
        Provider::Gateway => (Api::of_gateway(variables)?, "GATEWAY_API_KEY"),
        other => bail!("{NAME} cannot use the provider {other}"),
    };
    let key = field(variables, key)?;
    Ok(match api {
        Api::Responses => json!({"type": "openai", "wireApi": "responses", "baseUrl": url, "apiKey": key}),
        Api::Completions => json!({"type": "openai", "wireApi": "completions", "baseUrl": url, "apiKey": key}),
        Api::Messages => json!({"type": "anthropic", "baseUrl": url, "apiKey": key}),
    })
}

fn read_response(response: &Value, transcript: &mut Transcript) {
    let result = &response["result"];
    let error = &response["error"];
    match response["id"].as_u64() {
        // Older versions lack the method, and save the session all the same.
        Some(DETACH) => transcript.ending = transcript.provisional.take(),
        Some(CONNECT | OPEN | SEND) if !error.is_null() => {
            let reported = transcript.provisional.take();
            transcript.ending = reported.or_else(|| Some(Ending::Failed(cause([text(&error["message"])]))));
        }
        Some(CONNECT) if result["protocolVersion"] != PROTOCOL_VERSION => {
            let problem = format!("it speaks protocol {}, and we speak {PROTOCOL_VERSION}", result["protocolVersion"]);
            transcript.ending = Some(Ending::Failed(problem));
        }
        Some(CONNECT) => transcript.make_next_call(),
        Some(OPEN) => {
            transcript.session = result["sessionId"].as_str().map(String::from);
            transcript.log(Level::Debug, "Copilot turn started");
            transcript.make_next_call();
        }
        // This request succeeds even after an error.
        Some(SEND) => {
            transcript.provisional = transcript.provisional.take().or_else(|| Some(transcript.take_answer()));
            transcript.complete_token_count();
            transcript.make_next_call();
        }
        // The tool would wait for ever.
        Some(FIRST_APPROVAL..) if !error.is_null() => {
            transcript.ending = Some(Ending::Failed(format!("it refused an approval: {}", text(&error["message"]))));
        }
        _ => {}
    }
}

fn read_event(params: &Value, transcript: &mut Transcript) {
    let event = &params["event"];
    let data = &event["data"];
    let is_subagents = !event["agentId"].is_null() || !data["parentToolCallId"].is_null();
    match text(&event["type"]) {
        "assistant.message" if text(&data["content"]).is_empty() => {}
        "assistant.message" if is_subagents => {
            transcript.log(Level::Debug, format!("Copilot subagent: {}", text(&data["content"])));
        }
        "assistant.message" => {
            transcript.provisional.take_if(|ending| matches!(ending, Ending::Failed(_)));
            transcript.add_message(text(&data["content"]).to_owned());
        }
        "assistant.reasoning" => transcript.log_reasoning(NAME, &data["content"]),
        "assistant.usage" => {
            transcript.add_tokens(usage(data, ["inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens"]));
        }
        "tool.execution_start" => transcript.log_tool_call(NAME, &data["toolName"], &data["arguments"]),
        "tool.execution_complete" => {
            let output = data["result"]["content"].as_str().unwrap_or(text(&data["error"]["message"]));
            transcript.log_tool_result(NAME, data["success"] == false, output);
            if data["error"]["code"] == "denied" {
                transcript.record_denial(NAME, "a tool", output);
            }
        }
        // The run's user is the sandbox.
        "permission.requested" => {
            let approval = json!({
                "sessionId": params["sessionId"], "requestId": data["requestId"], "result": {"kind": "approve-once"},
            });
            let id = FIRST_APPROVAL + transcript.approvals;
            transcript.approvals += 1;
            transcript.unsent.push(call(id, "session.permissions.handlePendingPermissionRequest", approval));
        }
        "session.error" => {
            let problem = cause([text(&data["message"]), text(&data["errorType"])]);
            transcript.log(Level::Warn, format!("Copilot: {problem}"));
            if !is_subagents {
                transcript.note_status(&data["statusCode"]);
                let is_transient = matches!(data["statusCode"].as_u64(), None | Some(429 | 500..));
                transcript.last_error = is_transient.then(|| problem.clone());
                transcript.provisional = Some(Ending::Failed(problem));
            }
        }
        _ => {}
    }
}
