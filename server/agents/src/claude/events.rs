//! What Claude's events mean.
//!
//! One process may give several results: each time that a background task ends, the main agent gets another turn.

use std::collections::BTreeSet;

use serde_json::Value;
use zeroshot_protocol::event::{Level, Usage};

use super::NAME;
use crate::transcript::{cause, items, text, text_in, usage};
use crate::{Ending, Outage, Progress, Transcript};

/// Claude answers by calling this tool.
const ANSWER_TOOL: &str = "StructuredOutput";
/// Begins the message with which Claude Code demands an answer from a model that has stopped without one.
const REMINDER: &str = "[structured-output-enforce]";
/// A rule that denies one of these as a whole hides it from the model, so that no call is ever refused.
const WORKING_TOOLS: [&str; 3] = ["Bash", "Edit", "Write"];
const API_COUNTS: [&str; 4] =
    ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
const MODEL_COUNTS: [&str; 4] = ["inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"];

#[derive(Default)]
pub struct State {
    /// The main agent has had its result, and has not begun another turn.
    is_idle: bool,
    /// The IDs of the tasks that are running.
    subagents: BTreeSet<String>,
    commands: BTreeSet<String>,
    /// The main agent's last attempt at an answer, valid or not, which a result may lack.
    attempt: Option<String>,
    /// The answer in the last result that had an answer.
    answer: Option<String>,
    was_reminded: bool,
    /// The last answer came without a reminder, so the agent was not waiting for anything.
    answered_unprompted: bool,
    /// The sum over the results.
    tokens: Option<Usage>,
    /// The IDs of the tool calls whose denial has been logged.
    denied_calls: BTreeSet<String>,
}

pub fn read(event: &Value, transcript: &mut Transcript) {
    if let Some(session) = event["session_id"].as_str() {
        transcript.session = Some(session.to_owned());
    }
    let is_main_agents = event["parent_tool_use_id"].is_null();
    match (text(&event["type"]), text(&event["subtype"])) {
        ("system", "init") => read_start(event, transcript),
        ("system", "api_retry") => read_retry(event, transcript),
        ("system", "permission_denied") => read_denial(event, text(&event["message"]), transcript),
        ("system", "task_started" | "task_updated" | "task_notification") => read_task(event, &mut transcript.claude),
        ("stream_event", _) => count_streamed(&event["event"], &mut transcript.turn_tokens),
        (role @ ("assistant" | "user"), _) => {
            if is_main_agents && role == "assistant" {
                transcript.claude.is_idle = false;
            }
            for block in items(&event["message"]["content"]) {
                read_block(block, role, is_main_agents, transcript);
            }
        }
        ("rate_limit_event", _) => {
            let status = text(&event["rate_limit_info"]["status"]);
            transcript.log(Level::Debug, format!("Claude rate limit: {status}"));
            let ends_at = event["rate_limit_info"]["resetsAt"].as_u64();
            transcript.outage = (status == "rejected").then_some(Outage { status: 429, ends_at });
        }
        ("result", _) => read_result(event, transcript),
        _ => {}
    }
    update_progress(transcript);
}

fn update_progress(transcript: &mut Transcript) {
    let state = &transcript.claude;
    let has_answered = matches!(transcript.provisional, Some(Ending::Answered(_)));
    transcript.progress = if !state.is_idle || !state.subagents.is_empty() {
        Progress::Working
    } else if has_answered && !state.answered_unprompted && !state.commands.is_empty() {
        Progress::AwaitingCommand
    } else {
        Progress::Finished
    };
    // The last result's counts lack whatever has been asked since.
    if transcript.progress == Progress::Working
        && let Some(tokens) = &mut transcript.session_tokens
    {
        tokens.complete = false;
    }
}

fn read_start(event: &Value, transcript: &mut Transcript) {
    transcript.log(Level::Debug, "Claude turn started");
    transcript.claude.is_idle = false;
    transcript.claude.was_reminded = false;
    // Only this turn's result can tell whether the earlier answer still holds.
    transcript.provisional = None;

    let Some(tools) = event["tools"].as_array().filter(|_| transcript.first_denial.is_none()) else { return };
    let hidden = Vec::from_iter(WORKING_TOOLS.into_iter().filter(|name| !tools.iter().any(|tool| tool == name)));
    if !hidden.is_empty() {
        transcript.record_denial(NAME, &hidden.join(", "), "its settings hide that from the model");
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

fn read_denial(call: &Value, why: &str, transcript: &mut Transcript) {
    if transcript.claude.denied_calls.insert(text(&call["tool_use_id"]).to_owned()) {
        transcript.record_denial(NAME, text(&call["tool_name"]), why);
    }
}

fn read_task(event: &Value, state: &mut State) {
    let id = text(&event["task_id"]);
    let has_ended = matches!(text(&event["patch"]["status"]), "completed" | "failed" | "stopped" | "killed");
    if has_ended || event["subtype"] == "task_notification" {
        state.subagents.remove(id);
        state.commands.remove(id);
    } else if matches!(text(&event["task_type"]), "local_agent" | "local_workflow") {
        state.subagents.insert(id.to_owned());
    } else if event["task_type"] == "local_bash" {
        state.commands.insert(id.to_owned());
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
fn read_block(block: &Value, role: &str, is_main_agents: bool, transcript: &mut Transcript) {
    let message_text = text(&block["text"]);
    match text(&block["type"]) {
        "text" if role == "user" => {
            transcript.claude.was_reminded |= is_main_agents && message_text.starts_with(REMINDER)
        }
        "text" if !is_main_agents => transcript.log(Level::Debug, format!("Claude subagent: {message_text}")),
        "text" if is_answer(message_text) => read_attempt(message_text.to_owned(), transcript),
        "text" => transcript.add_message(message_text.to_owned()),
        "thinking" => transcript.log_reasoning(NAME, &block["thinking"]),
        "tool_use" if is_main_agents && block["name"] == ANSWER_TOOL => {
            read_attempt(block["input"].to_string(), transcript);
        }
        "tool_use" => transcript.log_tool_call(NAME, &block["name"], &block["input"]),
        "tool_result" => transcript.log_tool_result(NAME, block["is_error"] == true, &text_in(&block["content"])),
        _ => {}
    }
}

fn is_answer(message_text: &str) -> bool {
    serde_json::from_str::<Value>(message_text).is_ok_and(|value| value.get("response").is_some())
}

fn read_attempt(answer: String, transcript: &mut Transcript) {
    transcript.claude.answered_unprompted = !transcript.claude.was_reminded;
    transcript.claude.attempt = Some(answer.clone());
    transcript.add_message(answer);
}

fn read_result(result: &Value, transcript: &mut Transcript) {
    count_result(result, transcript);
    for call in items(&result["permission_denials"]) {
        let why = format!("a permission rule or a hook refused {}", call["tool_input"]);
        read_denial(call, &why, transcript);
    }
    if !result["api_error_status"].is_null() {
        transcript.note_status(&result["api_error_status"]);
    }
    if let Some(status @ (429 | 500..)) = result["api_error_status"].as_u64() {
        transcript.last_error = Some(format!("HTTP {status}"));
    }

    let subtype = text(&result["subtype"]);
    let message_text = text(&result["result"]);
    // If Claude gives up on matching the schema, the provider has not failed: the answer is malformed.
    let has_failed = (result["is_error"] == true || subtype.starts_with("error"))
        && subtype != "error_max_structured_output_retries";
    transcript.provisional = Some(if has_failed {
        let errors = Vec::from_iter(items(&result["errors"]).iter().map(text)).join("; ");
        Ending::Failed(cause([message_text, &errors, transcript.last_message.as_deref().unwrap_or_default(), subtype]))
    } else {
        Ending::Answered(answer_after(result, transcript))
    });
    transcript.log(Level::Debug, if has_failed { "Claude turn failed" } else { "Claude turn completed" });
    transcript.claude.is_idle = true;
    transcript.results += 1;
}

/// If the result has no answer, the previous answer still counts.
fn answer_after(result: &Value, transcript: &mut Transcript) -> String {
    let message_text = text(&result["result"]);
    let own = match &result["structured_output"] {
        Value::Null => is_answer(message_text).then(|| message_text.to_owned()),
        answer => Some(answer.to_string()),
    };
    let state = &mut transcript.claude;
    if own.is_some() {
        state.answer.clone_from(&own);
    }
    let answer = own.or(state.attempt.clone()).or(state.answer.clone()).unwrap_or_else(|| message_text.to_owned());
    let is_logged = state.attempt.is_some() || transcript.last_message.as_ref() == Some(&answer);
    if !is_logged {
        transcript.add_message(answer.clone());
    }
    answer
}

fn count_result(result: &Value, transcript: &mut Transcript) {
    // These are totals for the session, subagents included. `usage` has only this result's main agent.
    let by_model = result["modelUsage"].as_object().into_iter().flat_map(|models| models.values());
    let total = by_model.filter_map(|counts| usage(counts, MODEL_COUNTS)).reduce(Usage::plus);
    transcript.session_tokens = total.or(transcript.session_tokens);
    if let Some(own) = usage(&result["usage"], API_COUNTS) {
        transcript.turn_tokens = transcript.claude.tokens.map_or(own, |earlier| earlier.plus(own));
        transcript.claude.tokens = Some(transcript.turn_tokens);
    }
}
