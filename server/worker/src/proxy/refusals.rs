//! What a provider's error calls for: a wait, the end of the execution, or nothing but passing it on to the CLI.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hyper::{HeaderMap, StatusCode};
use serde_json::Value;
use zeroshot_protocol::text::plain;

const MAX_CAUSE_BYTES: usize = 300;
/// The codes and types of an account that has no money left. Some come with a 429.
const EMPTY_ACCOUNT: [&str; 5] =
    ["insufficient_quota", "billing_error", "billing_hard_limit_reached", "billing_not_active", "budget_exceeded"];
/// The codes and types of errors inside a stream that say nothing about the request, with the status of each.
const STREAM_OUTAGES: [(&str, u16); 9] = [
    ("rate_limit_error", 429),
    ("rate_limit_exceeded", 429),
    ("throttlingException", 429),
    ("overloaded_error", 529),
    ("server_is_overloaded", 503),
    ("serviceUnavailableException", 503),
    ("api_error", 500),
    ("server_error", 500),
    ("internalServerException", 500),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Outage {
    pub cause: String,
    /// How long the provider says to wait.
    pub retry_after: Option<Duration>,
    /// Whether other requests with the same key would meet it too. One request alone can bring about a 500.
    pub is_shared: bool,
}

impl Outage {
    pub fn new(status: u16, message: &str, retry_after: Option<Duration>) -> Self {
        Self { cause: describe(status, message), retry_after, is_shared: matches!(status, 429 | 503 | 529) }
    }

    /// For a time in Unix seconds.
    pub fn time_until(seconds: u64) -> Option<Duration> {
        UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?.duration_since(SystemTime::now()).ok()
    }
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    Outage(Outage),
    /// No wait would help, and a CLI would take it for a limit.
    Final(String),
    /// The CLI knows what to do, such as compacting a conversation that is too long, or giving up on a wrong key.
    ForTheCli,
}

impl Refusal {
    pub fn of_response(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        // Gemini puts the error of a streaming call in a list, and Bedrock's has nothing around it.
        let json = json.get(0).unwrap_or(&json);
        let error = json.get("error").unwrap_or(json);
        let message = error["message"].as_str().or(error.as_str()).or(status.canonical_reason()).unwrap_or_default();
        let status = status.as_u16();
        if status == 402 || has_code(error, &EMPTY_ACCOUNT) {
            return Self::Final(format!("the provider's account has no credit left: {}", describe(status, message)));
        }
        let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
        let retry_after = retry_after(header, error);
        let is_final = header("x-should-retry") == Some("false") && retry_after.is_none();
        // OpenAI's 429 for a request that is larger than a whole minute's limit, and Gemini's for a model that the
        // account may not use, have the code of any other.
        if status == 429 && (exceeds_whole_limit(message) == Some(true) || message.contains("limit: 0")) {
            return Self::Final(format!("the request cannot pass the account's limit: {}", describe(status, message)));
        }
        if let Some(time) = end_of_usage_limit(message) {
            return Self::Outage(Outage { is_shared: true, ..Outage::new(status, message, Some(time)) });
        }
        if !matches!(status, 408 | 429 | 500 | 502..=504 | 520..=529) || is_final {
            return Self::ForTheCli;
        }
        Self::Outage(Outage::new(status, message, retry_after))
    }

    /// For an error that comes after a status of 200.
    pub fn in_stream(error: &Value) -> Self {
        let known = STREAM_OUTAGES.iter().find(|(code, _)| has_code(error, &[code])).map(|(_, status)| *status);
        let status = known.or(error["code"].as_u64().and_then(|code| code.try_into().ok())).unwrap_or(400);
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
        Self::of_response(status, &HeaderMap::new(), &error.to_string())
    }
}

/// OpenAI also calls a request too large that only has to wait, so its figures decide: `Limit 30000, Requested 31538`.
fn exceeds_whole_limit(message: &str) -> Option<bool> {
    let number_after = |label: &str| -> Option<u64> {
        let rest = message.split_once(label)?.1;
        rest.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
    };
    Some(number_after("Requested ")? > number_after("Limit ")?)
}

/// Anthropic answers a usage limit with a 400, and says only in words when it ends.
fn end_of_usage_limit(message: &str) -> Option<Duration> {
    let (day, rest) = message.split_once("regain access on ")?.1.split_once(" at ")?;
    let end = humantime::parse_rfc3339(&format!("{day}T{}:00Z", rest.split_once(" UTC")?.0)).ok()?;
    Some(end.duration_since(SystemTime::now()).unwrap_or_default())
}

fn has_code(error: &Value, codes: &[&str]) -> bool {
    codes.iter().any(|code| error["code"] == *code || error["type"] == *code)
}

fn describe(status: u16, message: &str) -> String {
    match message.trim() {
        "" => format!("HTTP {status}"),
        message => format!("HTTP {status}: {}", plain(message, MAX_CAUSE_BYTES)),
    }
}

fn retry_after<'a>(header: impl Fn(&str) -> Option<&'a str>, error: &Value) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let date = |text: &str| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    let mut details = error["details"].as_array().into_iter().flatten();
    let said = [
        header("retry-after-ms").and_then(seconds).map(|time| time / 1000),
        header("retry-after").and_then(|text| seconds(text).or_else(|| date(text))),
        error["resets_in_seconds"].as_u64().map(Duration::from_secs),
        error["resets_at"].as_u64().and_then(Outage::time_until),
        details.find_map(|detail| seconds(detail["retryDelay"].as_str()?.strip_suffix('s')?)),
        // A subscription's answers always have this header, also when another fault is the cause.
        header("anthropic-ratelimit-unified-reset")
            .filter(|_| header("anthropic-ratelimit-unified-status") == Some("rejected"))
            .and_then(|text| Outage::time_until(text.parse().ok()?)),
    ];
    said.into_iter().flatten().next()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(status: u16, headers: &[(&'static str, &str)], body: Value) -> Refusal {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Refusal::of_response(StatusCode::from_u16(status).unwrap(), &headers, &body.to_string())
    }

    fn seconds_of(refusal: Refusal) -> Option<u64> {
        let Refusal::Outage(outage) = refusal else { panic!("{refusal:?} is no outage") };
        outage.retry_after.map(|time| time.as_secs_f64().round() as u64)
    }

    #[test]
    fn each_provider_is_heard_on_how_long_to_wait() {
        let gemini = json!([{"error": {"code": 429, "details": [{}, {"retryDelay": "37s"}]}}]);
        assert_eq!(seconds_of(refusal(429, &[("retry-after", "12")], json!({}))), Some(12));
        assert_eq!(seconds_of(refusal(429, &[("retry-after-ms", "2000"), ("retry-after", "9")], json!({}))), Some(2));
        assert_eq!(seconds_of(refusal(429, &[], json!({"error": {"resets_in_seconds": 900}}))), Some(900));
        assert_eq!(seconds_of(refusal(429, &[], gemini)), Some(37));
        assert_eq!(seconds_of(refusal(529, &[("retry-after", "-1")], json!("busy"))), None);

        let usage_limit = json!({"error": {"message": "You will regain access on 2999-01-01 at 00:00 UTC."}});
        assert!(seconds_of(refusal(400, &[], usage_limit)) > Some(86_400));

        let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
        let seconds = seconds_of(refusal(503, &[("retry-after", &in_an_hour)], json!({}))).unwrap();
        assert!((3000..=3600).contains(&seconds), "{seconds}");
    }

    #[test]
    fn an_empty_account_or_a_request_beyond_its_limit_is_not_waited_for() {
        let openai = json!({"error": {"code": "insufficient_quota", "message": "No credit"}});
        assert_eq!(
            refusal(429, &[], openai),
            Refusal::Final("the provider's account has no credit left: HTTP 429: No credit".to_owned())
        );
        let too_large = |tokens: u64| {
            let message = format!("Request too large for gpt-5 (TPM): Limit 30000, Requested {tokens}. Reduce it.");
            refusal(429, &[], json!({"error": {"code": "rate_limit_exceeded", "message": message}}))
        };
        assert!(matches!(too_large(31_538), Refusal::Final(_)));
        assert!(matches!(too_large(546), Refusal::Outage(_)));
        assert!(matches!(refusal(402, &[], json!({})), Refusal::Final(_)));
        assert!(matches!(refusal(429, &[], json!({"error": {"type": "billing_error"}})), Refusal::Final(_)));
    }

    #[test]
    fn what_a_wait_cannot_mend_is_left_to_the_cli() {
        assert_eq!(refusal(429, &[("x-should-retry", "false")], json!({})), Refusal::ForTheCli);
        for status in [400, 401, 403, 404, 413, 501] {
            assert_eq!(refusal(status, &[], json!({})), Refusal::ForTheCli);
        }
    }

    #[test]
    fn an_error_inside_a_stream_is_judged_by_its_code() {
        let overloaded = Refusal::in_stream(&json!({"type": "overloaded_error", "message": "Overloaded"}));
        assert_eq!(overloaded, Refusal::Outage(Outage::new(529, "Overloaded", None)));
        assert_eq!(Refusal::in_stream(&json!({"code": "context_length_exceeded"})), Refusal::ForTheCli);
    }
}
