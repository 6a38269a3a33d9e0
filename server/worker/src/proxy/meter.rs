//! Reads one response's usage from its events. It tells the APIs apart by their fields, as a gateway may speak any.

#[cfg(test)]
mod tests;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use zeroshot_protocol::spending::Tokens;

const BYTES_IN_A_TOKEN: usize = 4;
/// Images make a request large, and take few tokens for that.
const MAX_ESTIMATED_INPUT: u64 = 250_000;
/// The fields in which the APIs stream what a model writes.
const OUTPUT_FIELDS: [&str; 8] =
    ["text", "thinking", "partial_json", "content", "reasoning", "reasoning_content", "arguments", "input"];

/// Whatever else an event has is skipped unparsed, since some repeat the whole request.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event<'a> {
    r#type: Value,
    model: Value,
    usage: Value,
    usage_metadata: Value,
    delta: Value,
    choices: Value,
    candidates: Value,
    error: Value,
    /// Anthropic's first event has the counts so far in here.
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    /// The Responses API has them in here.
    #[serde(borrow)]
    response: Option<&'a RawValue>,
    /// Bedrock wraps each of Anthropic's events, in base64.
    bytes: Value,
}

#[derive(Default)]
pub struct Meter {
    /// The model that answers, which may be more exact than the one that was asked for.
    pub model: Option<String>,
    /// The part of the cache writes that is kept for an hour.
    pub hour_writes: u64,
    pub error: Option<Value>,
    /// A CLI may go on as soon as it has the last event, without waiting for the end of the body.
    pub has_ended: bool,
    /// The stream is of an API that has such a last event.
    pub expects_end: bool,
    tokens: Tokens,
    has_final_counts: bool,
    output_bytes: usize,
}

impl Meter {
    pub fn read(&mut self, json: &[u8]) {
        self.has_ended |= json.trim_ascii() == b"[DONE]";
        // Gemini gives its events as one list unless it is asked for server-sent events.
        if json.trim_ascii_start().starts_with(b"[") {
            for item in serde_json::from_slice::<Vec<&RawValue>>(json).unwrap_or_default() {
                self.read_event(item.get().as_bytes());
            }
        } else {
            self.read_event(json);
        }
    }

    /// Whether the model has done any of its work, which a status of 200 alone does not show.
    pub fn has_answer(&self) -> bool {
        self.has_ended || self.has_final_counts || self.output_bytes > 0
    }

    fn read_event(&mut self, json: &[u8]) {
        let Ok(event) = serde_json::from_slice::<Event>(json) else { return };
        if let Some(Ok(inner)) = event.bytes.as_str().map(|text| BASE64_STANDARD.decode(text)) {
            return self.read_event(&inner);
        }
        let kind = event.r#type.as_str().unwrap_or_default();
        self.expects_end |= matches!(kind, "message_start" | "response.created");
        self.has_ended |=
            matches!(kind, "message_stop" | "response.completed" | "response.incomplete" | "response.failed");
        if let Some(Ok(inner)) = event.message.or(event.response).map(|raw| serde_json::from_str::<Event>(raw.get())) {
            self.read_counts(&inner, self.has_ended);
        }
        // Gemini has running counts in every event.
        let is_final = event.usage_metadata.is_null() || !event.candidates[0]["finishReason"].is_null();
        self.read_counts(&event, is_final);
        // The Responses API has the fields of such an error in the event itself.
        if kind == "error" && event.error.is_null() {
            self.error = serde_json::from_slice(json).ok();
        }
        self.output_bytes += event.delta.as_str().map_or(0, str::len);
        self.output_bytes += [event.delta, event.choices, event.candidates].iter().map(output_bytes_in).sum::<usize>();
    }

    /// Also returns whether they are an estimate. `None` if the provider reported a failure before any output.
    pub fn tokens(&self, request_bytes: usize) -> Option<(Tokens, bool)> {
        let mut tokens = self.tokens;
        if self.has_final_counts && tokens != Tokens::default() {
            return Some((tokens, false));
        }
        if self.error.is_some() && self.output_bytes == 0 {
            return None;
        }
        if tokens.all_input() == 0 {
            tokens.input = (request_bytes.div_ceil(BYTES_IN_A_TOKEN) as u64).min(MAX_ESTIMATED_INPUT);
        }
        tokens.output = tokens.output.max(self.output_bytes.div_ceil(BYTES_IN_A_TOKEN) as u64);
        Some((tokens, true))
    }

    /// Counts are running totals, so later ones replace earlier ones. An event may leave some out.
    fn read_counts(&mut self, event: &Event, is_final: bool) {
        if let Some(model) = event.model.as_str() {
            self.model = Some(model.to_owned());
        }
        if !event.error.is_null() {
            self.error = Some(event.error.clone());
        }
        let Some(usage) = [&event.usage, &event.usage_metadata].into_iter().find(|usage| usage.is_object()) else {
            return;
        };
        // Anthropic leaves a compaction on its side out of the totals, and lists it among the iterations.
        let iterations = usage["iterations"].as_array().into_iter().flatten().map(tokens_in).reduce(Tokens::plus);
        let seen = iterations.unwrap_or_else(|| tokens_in(usage));
        let later = |seen: u64, earlier: u64| if seen > 0 { seen } else { earlier };
        let has_all_input = seen.cache_read > 0 && usage.get("cache_read_input_tokens").is_none();
        self.tokens = Tokens {
            input: if has_all_input { seen.input } else { later(seen.input, self.tokens.input) },
            cache_read: later(seen.cache_read, self.tokens.cache_read),
            cache_write: later(seen.cache_write, self.tokens.cache_write),
            output: later(seen.output, self.tokens.output),
        };
        self.hour_writes = later(count(usage, &["/cache_creation/ephemeral_1h_input_tokens"]), self.hour_writes);
        self.has_final_counts |= is_final;
    }
}

fn tokens_in(usage: &Value) -> Tokens {
    let cache_read = count(
        usage,
        &[
            "/cache_read_input_tokens",
            "/input_tokens_details/cached_tokens",
            "/prompt_tokens_details/cached_tokens",
            "/cachedContentTokenCount",
            "/cacheReadInputTokens",
        ],
    );
    let cache_write = count(
        usage,
        &[
            "/cache_creation_input_tokens",
            "/input_tokens_details/cache_write_tokens",
            "/prompt_tokens_details/cache_write_tokens",
            "/cacheWriteInputTokens",
        ],
    );
    let mut input = count(usage, &["/prompt_tokens", "/input_tokens", "/promptTokenCount", "/inputTokens"]);
    // OpenAI and Gemini count cached tokens as input too. Anthropic and Bedrock do not.
    if ["input_tokens_details", "prompt_tokens", "promptTokenCount"].iter().any(|name| !usage[name].is_null()) {
        input = input.saturating_sub(cache_read).saturating_sub(cache_write);
    }
    let output = count(usage, &["/completion_tokens", "/output_tokens", "/candidatesTokenCount", "/outputTokens"]);
    // Only Gemini counts these apart.
    let input = input.saturating_add(count(usage, &["/toolUsePromptTokenCount"]));
    let output = output.saturating_add(count(usage, &["/thoughtsTokenCount"]));
    Tokens { input, cache_read, cache_write, output }
}

/// The first of these counts that is not zero.
fn count(usage: &Value, pointers: &[&str]) -> u64 {
    pointers.iter().filter_map(|pointer| usage.pointer(pointer)?.as_u64()).find(|count| *count > 0).unwrap_or(0)
}

fn output_bytes_in(value: &Value) -> usize {
    let of_field = |(name, value): (&String, &Value)| match value {
        Value::String(text) if OUTPUT_FIELDS.contains(&name.as_str()) => text.len(),
        _ => output_bytes_in(value),
    };
    match value {
        Value::Array(items) => items.iter().map(output_bytes_in).sum(),
        Value::Object(fields) => fields.iter().map(of_field).sum(),
        _ => 0,
    }
}
