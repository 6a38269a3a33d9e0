use serde_json::json;

use super::*;

const REQUEST_BYTES: usize = 4000;
/// What each of the responses below has used.
const USED: Tokens = Tokens { input: 100, cache_read: 20, cache_write: 3, output: 7 };

fn meter_after(events: &[Value]) -> Meter {
    let mut meter = Meter::default();
    for event in events {
        meter.read(event.to_string().as_bytes());
    }
    meter
}

fn tokens_after(events: &[Value]) -> Option<(Tokens, bool)> {
    meter_after(events).tokens(REQUEST_BYTES)
}

fn message_start() -> Value {
    json!({"type": "message_start", "message": {"model": "exact", "usage": {
        "input_tokens": 100, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 3, "output_tokens": 1,
        "cache_creation": {"ephemeral_1h_input_tokens": 2},
    }}})
}

#[test]
fn the_same_use_is_counted_alike_in_every_api() {
    let delta = json!({"type": "message_delta", "usage": {"output_tokens": 7, "input_tokens": null}});
    let details = json!({"cached_tokens": 20, "cache_write_tokens": 3});
    let responses = json!({"input_tokens": 123, "input_tokens_details": details, "output_tokens": 7});
    let chat = json!({"prompt_tokens": 123, "prompt_tokens_details": details, "completion_tokens": 7});
    let converse =
        json!({"inputTokens": 100, "cacheReadInputTokens": 20, "cacheWriteInputTokens": 3, "outputTokens": 7});
    let wrapped = |event: &Value| json!({"bytes": BASE64_STANDARD.encode(event.to_string())});
    for events in [
        vec![message_start(), delta.clone()],
        vec![wrapped(&message_start()), wrapped(&delta)],
        vec![json!({"type": "response.completed", "response": {"usage": responses}})],
        vec![json!({"object": "response.compaction", "usage": responses})],
        vec![json!({"choices": [{"delta": {"content": "Hello"}}], "usage": null}), json!({"usage": chat})],
        vec![json!({"usage": converse})],
    ] {
        assert_eq!(tokens_after(&events), Some((USED, false)), "{events:?}");
    }
}

#[test]
fn running_totals_are_not_added_up() {
    let gemini = |output: u64, finish_reason: Value| {
        json!({"candidates": [{"finishReason": finish_reason}], "usageMetadata": {
            "promptTokenCount": 120, "cachedContentTokenCount": 20, "candidatesTokenCount": output, "thoughtsTokenCount": 2,
        }})
    };
    let events = [gemini(1, Value::Null), gemini(5, "STOP".into())];
    assert_eq!(tokens_after(&events), Some((Tokens { cache_write: 0, ..USED }, false)));
    assert_eq!(tokens_after(&[json!(events)]), tokens_after(&events));

    let repeated = json!({"input_tokens": 100, "cache_read_input_tokens": 20, "output_tokens": 7});
    let meter = meter_after(&[message_start(), json!({"type": "message_delta", "usage": repeated})]);
    assert_eq!((meter.tokens(0), meter.hour_writes, meter.model), (Some((USED, false)), 2, Some("exact".to_owned())));
}

#[test]
fn a_compaction_on_anthropics_side_is_counted() {
    let iterations = json!([{"input_tokens": 5000, "output_tokens": 300}, {"input_tokens": 100, "output_tokens": 7}]);
    let usage = json!({"input_tokens": 100, "output_tokens": 7, "iterations": iterations});
    let (tokens, _) = tokens_after(&[json!({"type": "message_delta", "usage": usage})]).unwrap();
    assert_eq!((tokens.input, tokens.output), (5100, 307));
}

#[test]
fn a_broken_stream_is_estimated_from_what_has_passed() {
    let text = "x".repeat(400);
    let anthropic = json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}});
    assert_eq!(tokens_after(&[message_start(), anthropic]), Some((Tokens { output: 100, ..USED }, true)));

    let estimate = Tokens { input: 1000, output: 100, ..Tokens::default() };
    for event in [
        json!({"type": "response.output_text.delta", "delta": text}),
        json!({"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]}}]}),
        json!({"candidates": [{"content": {"parts": [{"text": text}]}}]}),
    ] {
        assert_eq!(tokens_after(&[event]), Some((estimate, true)));
    }
}

#[test]
fn an_error_before_any_work_costs_nothing() {
    for event in [
        json!({"type": "error", "error": {"type": "overloaded_error"}}),
        json!({"type": "error", "code": "server_error", "message": "Sorry"}),
        json!({"type": "response.failed", "response": {"error": {"code": "server_error"}, "usage": null}}),
    ] {
        let meter = meter_after(&[event]);
        assert_eq!((meter.tokens(REQUEST_BYTES), meter.error.is_some()), (None, true));
    }
    assert_eq!(tokens_after(&[message_start(), json!({"type": "error", "error": {"type": "overloaded_error"}})]), None);
}
