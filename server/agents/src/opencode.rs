//! The OpenCode CLI. It has no final event, so a turn ends with its process.

use anyhow::bail;
use serde_json::{Value, json};
use zeroshot_graph::Provider;
use zeroshot_protocol::event::{Level, Usage};

use crate::address::address_fields;
use crate::provider::{Api, fields_with_api};
use crate::transcript::{cause, text};
use crate::turn::{flag, set_defaults};
use crate::{Ending, Fields, Harness, Launch, Reserved, Transcript, Turn, Variables};

const NAME: &str = "OpenCode";
const SETTINGS: &str = "OPENCODE_CONFIG_CONTENT";
/// In the error of a tool call that a `deny` rule has stopped.
const DENIED: &str = "specified a rule which prevents you from using this specific tool call";

pub struct OpenCode;

impl Harness for OpenCode {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> &'static str {
        "opencode"
    }

    // Not GitHub, for which OpenCode needs its own login: with a token, it sends some models to the wrong API.
    fn providers(&self) -> &'static [Provider] {
        use Provider::*;
        &[OpenAi, Anthropic, OpenRouter, Gateway, Bedrock]
    }

    fn fields(&self, provider: Provider) -> Fields {
        fields_with_api(provider)
    }

    fn address_fields(&self, provider: Provider) -> &'static [&'static str] {
        match provider {
            Provider::Bedrock => &["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"],
            other => address_fields(other),
        }
    }

    fn repository_settings(&self) -> &'static [&'static str] {
        &["opencode.json", "opencode.jsonc", ".opencode"]
    }

    fn session_paths(&self) -> &'static [&'static str] {
        &[".local/share/opencode"]
    }

    fn reserved(&self) -> Reserved {
        Reserved {
            variables: &[SETTINGS],
            flags: "--model -m --variant --format --session -s --continue -c --fork --title --attach --dir --command",
            options: "model provider enabled_providers disabled_providers plugin",
        }
    }

    fn takes_token_limits(&self, provider: Provider) -> bool {
        provider == Provider::Gateway
    }

    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch> {
        turn.refuse_fields(self.reserved().variables)?;
        // OpenCode accepts only a model that it knows of, and its built-in list lacks models newer than its release.
        let models = json!({&turn.job.model: {}});
        // The repository's own `opencode.json` must not say where the key goes.
        let at = |url: &str| json!({"models": models, "options": {"baseURL": url}});
        let url = turn.url()?;
        let (provider, definition) = match turn.job.lane.provider {
            Provider::OpenAi => ("openai", at(url)),
            Provider::Anthropic => ("anthropic", at(&with_version(url))),
            Provider::OpenRouter => ("openrouter", at(url)),
            Provider::Bedrock => {
                // OpenCode has two names for this option.
                ("amazon-bedrock", json!({"models": models, "options": {"baseURL": url, "endpoint": url}}))
            }
            Provider::Gateway => ("gateway", gateway(turn, variables)?),
            other => bail!("{NAME} cannot use the provider {other}"),
        };
        // With snapshots, OpenCode would copy the workspace into each home.
        let settings = turn.settings(json!({
            "provider": {provider: definition}, "enabled_providers": [provider],
            "autoupdate": false, "share": "disabled", "snapshot": false,
        }));
        variables.insert(SETTINGS.to_owned(), settings.to_string());
        set_defaults(variables, &[("OPENCODE_DISABLE_MODELS_FETCH", "1"), ("OPENCODE_PURE", "1")]);

        let model = format!("{provider}/{}", turn.job.model);
        // Without a title, OpenCode would ask a model for one.
        let mut arguments =
            vec!["run", "--format", "json", "--thinking", "--auto", "--model", &model, "--title", "zeroshot"];
        arguments.extend(flag("--variant", turn.effort()));
        arguments.extend(flag("--session", turn.session));
        arguments.extend(turn.extra_arguments());
        Ok(Launch::with(arguments))
    }

    fn read(&self, event: &Value, transcript: &mut Transcript) {
        if transcript.session.is_none() {
            transcript.session = event["sessionID"].as_str().map(String::from);
        }
        let part = &event["part"];
        match text(&event["type"]) {
            "step_start" => {
                transcript.provisional = None;
                transcript.last_message = None;
                transcript.turn_tokens.complete = false;
            }
            "text" => transcript.add_message(text(&part["text"]).to_owned()),
            "reasoning" => transcript.log_reasoning(NAME, &part["text"]),
            "tool_use" => {
                let state = &part["state"];
                transcript.log_tool_call(NAME, &part["tool"], &state["input"]);
                let output = state["output"].as_str().unwrap_or(text(&state["error"]));
                transcript.log_tool_result(NAME, state["status"] == "error", output);
                if text(&state["error"]).contains(DENIED) {
                    transcript.record_denial(NAME, text(&part["tool"]), output);
                }
                // A subagent has a session of its own, whose events are not printed.
                transcript.has_hidden_tokens |= part["tool"] == "task";
            }
            "step_finish" => {
                transcript.add_tokens(tokens_in(&part["tokens"]));
                transcript.complete_token_count();
                if part["reason"] != "tool-calls" && transcript.provisional.is_none() {
                    transcript.provisional = Some(transcript.take_answer());
                }
            }
            "error" => {
                let error = &event["error"];
                let problem = cause([text(&error["data"]["message"]), text(&error["name"])]);
                transcript.log(Level::Warn, format!("OpenCode: {problem}"));
                // After an overflow OpenCode compacts its session and answers, but still exits with 1.
                let is_transient = error["data"]["isRetryable"] == true || error["name"] == "ContextOverflowError";
                transcript.last_error = is_transient.then(|| problem.clone());
                transcript.provisional = Some(Ending::Failed(problem));
            }
            _ => {}
        }
    }
}

fn gateway(turn: &Turn, variables: &Variables) -> anyhow::Result<Value> {
    let url = turn.url()?.to_owned();
    let (package, url, effort_option) = match Api::of_gateway(variables)? {
        Api::Responses => ("@ai-sdk/openai", url, "reasoningEffort"),
        Api::Completions => ("@ai-sdk/openai-compatible", url, "reasoningEffort"),
        Api::Messages => ("@ai-sdk/anthropic", with_version(&url), "effort"),
    };
    let mut model = json!({});
    if let Some(effort) = turn.effort() {
        model = json!({"reasoning": true, "variants": {effort: {effort_option: effort}}});
    }
    let context = turn.job.tuning.context_window;
    let output = turn.job.tuning.max_tokens;
    if context.is_some() || output.is_some() {
        // OpenCode wants both limits, and takes 0 for unknown.
        model["limit"] = json!({"context": context.unwrap_or(0), "output": output.unwrap_or(0)});
    }
    let options = json!({"baseURL": url, "apiKey": "{env:GATEWAY_API_KEY}"});
    Ok(json!({"npm": package, "options": options, "models": {&turn.job.model: model}}))
}

/// The other CLIs add `/v1` to the root of Anthropic's API themselves.
fn with_version(url: &str) -> String {
    format!("{}/v1", url.trim_end_matches('/'))
}

fn tokens_in(counts: &Value) -> Option<Usage> {
    Some(Usage {
        input: counts["input"].as_u64()?,
        output: counts["output"].as_u64()?.saturating_add(counts["reasoning"].as_u64().unwrap_or(0)),
        cache_read: counts["cache"]["read"].as_u64(),
        cache_creation: counts["cache"]["write"].as_u64(),
        complete: true,
    })
}
