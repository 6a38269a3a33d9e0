//! Anthropic's Claude Code CLI.

use anyhow::bail;
use serde_json::Value;
use zeroshot_graph::Provider;
use zeroshot_protocol::event::{Level, Usage};

use super::answer::Dialect;
use super::harness::{Ending, Harness, Transcript, Turn, field, gateway_url, items, refuse_fields, text, usage};
use crate::run::Variables;

/// Claude answers by calling this tool.
const ANSWER_TOOL: &str = "StructuredOutput";
const API_COUNTS: [&str; 4] =
    ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
const MODEL_COUNTS: [&str; 4] = ["inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"];
/// Each of these chooses where requests go or which key they carry.
const ROUTING_FIELDS: [&str; 7] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
];

pub struct Claude;

impl Harness for Claude {
    fn name(&self) -> &'static str {
        "Claude"
    }

    fn program(&self) -> &'static str {
        "claude"
    }

    fn dialect(&self) -> Dialect {
        Dialect::Plain
    }

    fn command(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Vec<String>> {
        if turn.job.lane.provider != Provider::Anthropic {
            refuse_fields(turn.job, &ROUTING_FIELDS)?;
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
            provider @ (Provider::OpenAi | Provider::GitHub) => {
                bail!("Claude cannot use the provider {provider}")
            }
        };
        own.extend(turn.doubt_key.then(|| ("CLAUDE_CODE_MAX_RETRIES", "0".to_owned())));
        variables.extend(own.into_iter().map(|(name, value)| (name.to_owned(), value)));
        // No telemetry, error reports or self-updates, unless the run's own variables ask for them.
        variables.entry("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC".to_owned()).or_insert("1".to_owned());

        let effort = turn.job.effort.map(|effort| effort.to_string());
        let mut arguments = vec!["--print", "--input-format", "text", "--output-format", "stream-json", "--verbose"];
        arguments.extend(["--include-partial-messages", "--model", &turn.job.model, "--json-schema", turn.schema]);
        arguments.extend(effort.iter().flat_map(|effort| ["--effort", effort]));
        arguments.extend(turn.session.iter().flat_map(|session| ["--resume", session]));
        arguments.push("--dangerously-skip-permissions");
        Ok(arguments.into_iter().map(String::from).collect())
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

    fn may_retry(&self, transcript: &Transcript) -> bool {
        // What Claude itself does not retry, such as a bad request, would only fail again.
        transcript.last_error.is_some()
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
        "thinking" if !text(&block["thinking"]).is_empty() => {
            transcript.log(Level::Debug, format!("Claude reasoning: {}", text(&block["thinking"])));
        }
        "tool_use" if block["name"] == ANSWER_TOOL => transcript.say(block["input"].to_string()),
        "tool_use" => {
            let input = block["input"]["command"].as_str().map_or_else(|| block["input"].to_string(), String::from);
            transcript.log(Level::Debug, format!("Claude tool started: {}: {input}", text(&block["name"])));
        }
        "tool_result" => {
            let parts = items(&block["content"]).iter().map(|part| text(&part["text"]));
            let output: String = parts.chain(block["content"].as_str()).collect();
            let outcome = if block["is_error"] == true { "failed" } else { "completed" };
            transcript.log(Level::Debug, format!("Claude tool {outcome}: {output}"));
        }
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
        Ending::Failed(words.into_iter().find(|words| !words.is_empty()).unwrap_or("it did not say why").to_owned())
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
