//! One message of the scripted model, as each provider's API streams it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

/// The tokens that each answered request costs. Fresh input is neither read from the cache nor written to it.
pub const FRESH_INPUT: usize = 100;
pub const CACHE_READ: usize = 20;
pub const CACHE_WRITE: usize = 3;
pub const OUTPUT: usize = 7;

pub enum Message {
    Text(String),
    ToolCall { name: &'static str, arguments: Value },
}

/// Anthropic's Messages API.
pub fn messages_stream(id: &str, message: &Message, model: &Value) -> Vec<Value> {
    let (block, delta, stop_reason) = match message {
        Message::Text(text) => {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}), "end_turn")
        }
        Message::ToolCall { name, arguments } => (
            json!({"type": "tool_use", "id": format!("call_{id}"), "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": arguments.to_string()}),
            "tool_use",
        ),
    };
    let usage = json!({
        "input_tokens": FRESH_INPUT, "output_tokens": 1,
        "cache_read_input_tokens": CACHE_READ, "cache_creation_input_tokens": CACHE_WRITE,
    });
    vec![
        json!({"type": "message_start", "message": {
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model,
            "content": [], "stop_reason": null, "usage": usage,
        }}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({
            "type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": OUTPUT},
        }),
        json!({"type": "message_stop"}),
    ]
}

/// OpenAI's Responses API.
pub fn responses_stream(id: &str, message: &Message, model: &Value) -> Vec<Value> {
    let item = match message {
        Message::Text(text) => json!({
            "id": format!("item_{id}"), "type": "message", "status": "completed", "role": "assistant",
            "content": [{"type": "output_text", "text": text, "annotations": []}],
        }),
        Message::ToolCall { name, arguments } => json!({
            "id": format!("item_{id}"), "type": "function_call", "status": "completed",
            "call_id": format!("call_{id}"), "name": name, "arguments": arguments.to_string(),
        }),
    };
    let input = FRESH_INPUT + CACHE_READ + CACHE_WRITE;
    let usage = json!({
        "input_tokens": input, "output_tokens": OUTPUT, "total_tokens": input + OUTPUT,
        "input_tokens_details": {"cached_tokens": CACHE_READ, "cache_write_tokens": CACHE_WRITE},
        "output_tokens_details": {"reasoning_tokens": 0},
    });
    let id = format!("resp_{id}");
    vec![
        json!({"type": "response.created", "response": {
            "id": id, "model": model, "status": "in_progress", "output": [],
        }}),
        json!({"type": "response.output_item.added", "output_index": 0, "item": item}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": {
            "id": id, "model": model, "status": "completed", "output": [item], "usage": usage,
        }}),
    ]
}

/// Google's Gemini API, which does not tell of cache writes.
pub fn gemini_stream(id: &str, message: &Message, _model: &Value) -> Vec<Value> {
    let part = match message {
        Message::Text(text) => json!({"text": text}),
        Message::ToolCall { name, arguments } => {
            json!({"functionCall": {"id": format!("call_{id}"), "name": name, "args": arguments}})
        }
    };
    let input = FRESH_INPUT + CACHE_READ;
    vec![json!({
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": input, "cachedContentTokenCount": CACHE_READ,
            "candidatesTokenCount": OUTPUT, "totalTokenCount": input + OUTPUT,
        },
    })]
}

/// One of Anthropic's events, as Bedrock wraps it.
pub fn aws_frame(event: &Value) -> Vec<u8> {
    let mut headers = Vec::new();
    for (name, value) in [(":event-type", "chunk"), (":content-type", "application/json"), (":message-type", "event")] {
        const STRING: u8 = 7;
        headers
            .extend([&[name.len() as u8], name.as_bytes(), &[STRING, 0, value.len() as u8], value.as_bytes()].concat());
    }
    let payload = json!({"bytes": BASE64_STANDARD.encode(event.to_string())}).to_string();
    let mut frame = [16 + headers.len() + payload.len(), headers.len()].map(|it| (it as u32).to_be_bytes()).concat();
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame.extend([&headers, payload.as_bytes()].concat());
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame
}
