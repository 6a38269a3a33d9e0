//! The Pi coding agent.

use anyhow::bail;
use serde_json::{Value, json};
use zeroshot_graph::Provider;
use zeroshot_protocol::event::Level;

use crate::address::{address_fields, declared_url};
use crate::provider::{Api, field, fields_with_api};
use crate::transcript::{cause, items, text, text_in, usage};
use crate::turn::{flag, set_defaults};
use crate::{Ending, Fields, Harness, Launch, Reserved, Transcript, Turn, Variables};

const NAME: &str = "Pi";
const BEDROCK_URL: &str = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME";

pub struct Pi;

impl Harness for Pi {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> &'static str {
        "pi"
    }

    fn providers(&self) -> &'static [Provider] {
        use Provider::*;
        &[Anthropic, OpenAi, OpenRouter, Gateway, Bedrock, GitHub]
    }

    fn fields(&self, provider: Provider) -> Fields {
        match provider {
            Provider::Anthropic => &[&["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN"]],
            other => fields_with_api(other),
        }
    }

    fn address_fields(&self, provider: Provider) -> &'static [&'static str] {
        match provider {
            Provider::Bedrock => &[BEDROCK_URL],
            Provider::GitHub => &[],
            other => address_fields(other),
        }
    }

    fn session_paths(&self) -> &'static [&'static str] {
        &["pi/sessions"]
    }

    fn reserved(&self) -> Reserved {
        Reserved {
            variables: &["PI_CODING_AGENT_DIR", "PI_CODING_AGENT_SESSION_DIR"],
            flags: "--provider --model --models --thinking --api-key --mode --print -p --export --continue -c \
                    --resume -r --session --session-id --session-dir --fork --no-session",
            options: "defaultProvider defaultModel enabledModels defaultThinkingLevel sessionDir extensions",
        }
    }

    fn takes_token_limits(&self, provider: Provider) -> bool {
        provider == Provider::Gateway
    }

    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch> {
        turn.refuse_fields(self.reserved().variables)?;
        let declared = declared_url(self, turn.job.lane.provider, &turn.job.connections, variables)?;
        let custom_address = turn.proxy_url.map(String::from).or(declared).map(|url| json!({"baseUrl": url}));
        let (provider, definition) = match turn.job.lane.provider {
            Provider::Anthropic => ("anthropic", custom_address),
            Provider::OpenAi => ("openai", custom_address),
            Provider::OpenRouter => ("openrouter", custom_address),
            Provider::Bedrock => {
                // A run may set `AWS_ENDPOINT_URL` for its tests, which redirects every service that has no variable.
                variables.insert(BEDROCK_URL.to_owned(), turn.url()?.to_owned());
                // The proxy speaks no HTTP/2.
                variables.insert("AWS_BEDROCK_FORCE_HTTP1".to_owned(), "1".to_owned());
                ("amazon-bedrock", custom_address)
            }
            Provider::GitHub => ("github-copilot", None),
            Provider::Gateway => ("gateway", Some(gateway(turn, variables)?)),
            other => bail!("{NAME} cannot use the provider {other}"),
        };
        let providers = Value::from_iter(definition.map(|definition| (provider, definition)));
        let files =
            vec![("pi/models.json", json!({"providers": providers})), ("pi/settings.json", turn.settings(json!({})))];
        variables.insert("PI_CODING_AGENT_DIR".to_owned(), turn.home.join("pi").display().to_string());
        set_defaults(variables, &[("PI_OFFLINE", "1"), ("PI_TELEMETRY", "0")]);

        let sessions = turn.home.join("pi/sessions").display().to_string();
        let mut arguments = vec!["--mode", "json", "--provider", provider, "--model", &turn.job.model];
        arguments.extend(["--session-dir", &sessions, "--session-id", turn.session.unwrap_or(turn.unused_id)]);
        arguments.extend(flag("--thinking", turn.effort()));
        arguments.extend(["--no-extensions", "--no-approve"]);
        arguments.extend(turn.extra_arguments());
        Ok(Launch { files, ..Launch::with(arguments) })
    }

    fn read(&self, event: &Value, transcript: &mut Transcript) {
        match text(&event["type"]) {
            "session" => {
                transcript.session = event["id"].as_str().map(String::from);
                transcript.log(Level::Debug, "Pi turn started");
            }
            "turn_start" => transcript.provisional = None,
            "message_end" if event["message"]["role"] == "assistant" => read_message(&event["message"], transcript),
            "tool_execution_start" => transcript.log_tool_call(NAME, &event["toolName"], &event["args"]),
            "tool_execution_end" => {
                transcript.log_tool_result(NAME, event["isError"] == true, &text_in(&event["result"]["content"]));
            }
            "auto_retry_start" => {
                let error = text(&event["errorMessage"]);
                transcript
                    .log(Level::Warn, format!("Pi API retry {}/{}: {error}", event["attempt"], event["maxAttempts"]));
                transcript.last_error = Some(error.to_owned());
            }
            "auto_retry_end" if event["success"] == true => transcript.last_error = None,
            "compaction_start" => transcript.has_hidden_tokens = true,
            // `agent_end` also comes before each retry.
            "agent_settled" => {
                transcript.complete_token_count();
                transcript.ending = transcript.provisional.take();
            }
            _ => {}
        }
    }
}

fn gateway(turn: &Turn, variables: &Variables) -> anyhow::Result<Value> {
    // Pi has the same names for the APIs.
    let api = Api::of_gateway(variables).and_then(|_| field(variables, "GATEWAY_API"))?;
    let id = &turn.job.model;
    let tuning = &turn.job.tuning;
    let mut model = json!({"id": id, "name": id, "api": api, "reasoning": turn.job.effort.is_some()});
    for (name, limit) in [("contextWindow", tuning.context_window), ("maxTokens", tuning.max_tokens)] {
        if let Some(limit) = limit {
            model[name] = limit.into();
        }
    }
    // Pi reads the key from the variable, so no file holds it.
    Ok(json!({"baseUrl": turn.url()?, "api": api, "apiKey": "$GATEWAY_API_KEY", "models": [model]}))
}

/// Only the last message tells of a failure: Pi exits with 0 all the same.
fn read_message(message: &Value, transcript: &mut Transcript) {
    transcript.add_tokens(usage(&message["usage"], ["input", "output", "cacheRead", "cacheWrite"]));
    for block in items(&message["content"]) {
        transcript.log_reasoning(NAME, &block["thinking"]);
    }
    let message_text = text_in(&message["content"]);
    transcript.log(Level::Info, &message_text);
    transcript.provisional = match text(&message["stopReason"]) {
        reason @ ("error" | "aborted") => Some(Ending::Failed(cause([text(&message["errorMessage"]), reason]))),
        "toolUse" => None,
        _ => Some(Ending::Answered(message_text)),
    };
}
