//! Anthropic's Claude Code CLI.

use std::collections::BTreeMap;

use anyhow::bail;
use serde_json::{Value, json};
use zeroshot_graph::Provider;

use super::provider::{field, foundry_url, gateway_url, usual_fields};
use super::transcript::{cause, items, text, text_in, usage};
use super::turn::{default_to, flag};
use super::{Ending, Fields, Harness, Launch, Reserved, Transcript, Turn, Variables};
use crate::event::{Level, Usage};

const NAME: &str = "Claude";
const SETTINGS_FILE: &str = "claude-settings.json";
/// Claude answers by calling this tool.
const ANSWER_TOOL: &str = "StructuredOutput";
const API_COUNTS: [&str; 4] =
    ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
const MODEL_COUNTS: [&str; 4] = ["inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"];
/// Each of these chooses where requests go or which key they carry.
const ROUTING_FIELDS: [&str; 8] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_FOUNDRY_RESOURCE",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
];
/// The `env` of a repository's own settings would override these, and so send the key elsewhere.
const ADDRESS_VARIABLES: [&str; 7] = [
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_BEDROCK_BASE_URL",
    "ANTHROPIC_FOUNDRY_BASE_URL",
    "ANTHROPIC_FOUNDRY_RESOURCE",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
];

pub struct Claude;

impl Harness for Claude {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> &'static str {
        "claude"
    }

    fn providers(&self) -> &'static [Provider] {
        use Provider::*;
        &[Anthropic, OpenRouter, Gateway, Bedrock, Foundry]
    }

    fn fields(&self, provider: Provider) -> Fields {
        match provider {
            Provider::Anthropic => &[&[
                "ANTHROPIC_API_KEY",
                "ANTHROPIC_AUTH_TOKEN",
                "CLAUDE_CODE_OAUTH_TOKEN",
                "CLAUDE_CODE_OAUTH_REFRESH_TOKEN",
            ]],
            other => usual_fields(other),
        }
    }

    fn reserved(&self) -> Reserved {
        Reserved {
            variables: &["CLAUDE_CONFIG_DIR"],
            flags: "--model --fallback-model --effort --settings --print -p --input-format --output-format \
                    --json-schema --resume -r --continue -c --session-id --fork-session --no-session-persistence \
                    --worktree -w",
            options: "model fallbackModel modelOverrides effortLevel env apiKeyHelper awsAuthRefresh \
                      awsCredentialExport forceLoginMethod",
        }
    }

    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch> {
        if turn.job.lane.provider != Provider::Anthropic {
            turn.refuse_fields(&ROUTING_FIELDS)?;
        }
        let mut own = match turn.job.lane.provider {
            Provider::Anthropic => vec![],
            Provider::Bedrock => vec![("CLAUDE_CODE_USE_BEDROCK", "1".to_owned())],
            Provider::OpenRouter => vec![
                ("ANTHROPIC_BASE_URL", "https://openrouter.ai/api".to_owned()),
                ("ANTHROPIC_AUTH_TOKEN", field(variables, "OPENROUTER_API_KEY")?),
                ("ANTHROPIC_API_KEY", String::new()),
            ],
            Provider::Gateway => vec![
                ("ANTHROPIC_BASE_URL", gateway_url(variables)?),
                ("ANTHROPIC_API_KEY", field(variables, "GATEWAY_API_KEY")?),
            ],
            Provider::Foundry => vec![
                ("CLAUDE_CODE_USE_FOUNDRY", "1".to_owned()),
                ("ANTHROPIC_FOUNDRY_BASE_URL", foundry_url(variables, "services.ai.azure.com")? + "/anthropic"),
                ("ANTHROPIC_FOUNDRY_API_KEY", field(variables, "AZURE_FOUNDRY_API_KEY")?),
            ],
            other => bail!("{NAME} cannot use the provider {other}"),
        };
        own.extend(turn.doubt_key.then(|| ("CLAUDE_CODE_MAX_RETRIES", "0".to_owned())));
        variables.extend(own.into_iter().map(|(name, value)| (name.to_owned(), value)));
        // No telemetry, error reports or self-updates, unless the run's own variables ask for them.
        default_to(variables, &[("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")]);

        let pinned =
            BTreeMap::from(ADDRESS_VARIABLES.map(|name| (name, variables.get(name).map_or("", String::as_str))));
        let settings_file = turn.home.join(SETTINGS_FILE).display().to_string();
        let mut arguments = vec!["--print", "--input-format", "text", "--output-format", "stream-json", "--verbose"];
        arguments.extend(["--include-partial-messages", "--model", &turn.job.model, "--json-schema", turn.schema]);
        arguments.extend(flag("--effort", turn.effort()));
        arguments.extend(flag("--resume", turn.session));
        arguments.extend(["--settings", &settings_file, "--dangerously-skip-permissions"]);
        arguments.extend(turn.extra_arguments());
        let files = vec![(SETTINGS_FILE, turn.settings(json!({"env": pinned})))];
        Ok(Launch { files, ..Launch::with(arguments) })
    }

    fn read(&self, event: &Value, transcript: &mut Transcript) {
        if let Some(session) = event["session_id"].as_str() {
            transcript.session = Some(session.to_owned());
        }
        match (text(&event["type"]), text(&event["subtype"])) {
            ("system", "init") => transcript.log(Level::Debug, "Claude turn started"),
            ("system", "api_retry") => read_retry(event, transcript),
            ("stream_event", _) => count_streamed(&event["event"], &mut transcript.turn_tokens),
            ("assistant" | "user", _) => {
                for block in items(&event["message"]["content"]) {
                    read_block(block, event["type"] == "assistant", transcript);
                }
            }
            ("rate_limit_event", _) => {
                let status = text(&event["rate_limit_info"]["status"]);
                transcript.log(Level::Debug, format!("Claude rate limit: {status}"));
            }
            ("result", _) => read_result(event, transcript),
            _ => {}
        }
    }
}

fn read_retry(event: &Value, transcript: &mut Transcript) {
    let error = match event["error_status"].as_u64() {
        Some(status) => format!("{} (HTTP {status})", text(&event["error"])),
        None => text(&event["error"]).to_owned(),
    };
    transcript.log(Level::Warn, format!("Claude API retry {}/{}: {error}", event["attempt"], event["max_retries"]));
    transcript.last_error = Some(error);
    if event["error"] == "authentication_failed" {
        transcript.ending = Some(Ending::KeyRefused);
    }
}

/// These figures serve only a turn that is cut off before its result.
fn count_streamed(event: &Value, tokens: &mut Usage) {
    let seen = match text(&event["type"]) {
        "message_start" => usage(&event["message"]["usage"], API_COUNTS).map(|usage| Usage { output: 0, ..usage }),
        "message_delta" => event["usage"]["output_tokens"].as_u64().map(|output| Usage { output, ..Usage::default() }),
        _ => None,
    };
    *tokens = tokens.plus(seen.unwrap_or_default());
}

/// Whole blocks are logged, never their streamed parts, so that a secret cannot be split between two lines.
fn read_block(block: &Value, from_assistant: bool, transcript: &mut Transcript) {
    match text(&block["type"]) {
        "text" if from_assistant => transcript.say(text(&block["text"]).to_owned()),
        "thinking" => transcript.log_reasoning(NAME, &block["thinking"]),
        "tool_use" if block["name"] == ANSWER_TOOL => transcript.say(block["input"].to_string()),
        "tool_use" => transcript.log_tool_call(NAME, &block["name"], &block["input"]),
        "tool_result" => transcript.log_tool_result(NAME, block["is_error"] == true, &text_in(&block["content"])),
        _ => {}
    }
}

fn read_result(result: &Value, transcript: &mut Transcript) {
    let by_model = result["modelUsage"].as_object().into_iter().flat_map(|models| models.values());
    transcript.session_tokens = by_model.filter_map(|counts| usage(counts, MODEL_COUNTS)).reduce(Usage::plus);
    transcript.turn_tokens = usage(&result["usage"], API_COUNTS).unwrap_or(transcript.turn_tokens);

    if let Some(status @ (429 | 500..)) = result["api_error_status"].as_u64() {
        transcript.last_error = Some(format!("HTTP {status}"));
    }

    let subtype = text(&result["subtype"]);
    let ending = if subtype == "error_max_structured_output_retries" {
        // The provider did its part: it is the model's answer that is wrong.
        Ending::Answered(transcript.last_message.clone().unwrap_or_default())
    } else if result["is_error"] == true || subtype.starts_with("error") {
        // A failed turn can have the subtype `success`.
        let errors = Vec::from_iter(items(&result["errors"]).iter().map(text)).join("; ");
        let words = [text(&result["result"]), &errors, transcript.last_message.as_deref().unwrap_or_default(), subtype];
        Ending::Failed(cause(words))
    } else if result["structured_output"].is_null() {
        Ending::Answered(text(&result["result"]).to_owned())
    } else {
        Ending::Answered(result["structured_output"].to_string())
    };
    if let Ending::Answered(answer) = &ending
        && transcript.last_message.as_ref() != Some(answer)
    {
        transcript.say(answer.clone());
    }
    let outcome = if matches!(ending, Ending::Answered(_)) { "completed" } else { "failed" };
    transcript.log(Level::Debug, format!("Claude turn {outcome}"));
    transcript.ending = Some(ending);
}
