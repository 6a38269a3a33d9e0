//! What a forge's answer means: its status, its rate-limit and paging headers, and its error message.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use crate::shared::one_line;
use crate::{Error, Result};

const MAX_MESSAGE_CHARS: usize = 1000;
/// The pause that GitHub asks for when a rate limit names no time.
const DEFAULT_PAUSE: Duration = Duration::from_secs(60);
/// No rate limit has a longer window, so a longer pause would come from a wrong clock.
const MAX_PAUSE_SECONDS: u64 = 3600;

pub struct Reply {
    /// Such as `GET api.github.com/user`.
    pub(super) call: String,
    pub(super) token: Arc<str>,
    pub(super) headers: HeaderMap,
    pub(super) body: Vec<u8>,
    pub status: StatusCode,
}

impl Reply {
    /// Fails on the answers that mean the same for every call.
    pub(super) fn check_common_errors(self) -> Result<Self> {
        match self.status.as_u16() {
            429 => Err(self.rate_limited()),
            403 if self.is_rate_limit() => Err(self.rate_limited()),
            401 | 403 => Err(Error::Denied(self.error_message())),
            408 | 500.. => Err(Error::Transient {
                cause: self.error_message(),
                retry_after: self.pause(SystemTime::now()),
                had_no_effect: false,
            }),
            _ => Ok(self),
        }
    }

    pub fn success(&self) -> Result<()> {
        if self.status.is_success() { Ok(()) } else { Err(Error::Refused(self.error_message())) }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        self.success()?;
        serde_json::from_slice(&self.body).map_err(|error| self.unreadable(&error))
    }

    /// Like [`Self::json`], but a success that we cannot read is no clear refusal: the object has probably been
    /// created.
    pub fn created<T: DeserializeOwned>(&self) -> Result<T> {
        self.success()?;
        self.json().map_err(|error| Error::transient(error.to_string()))
    }

    pub fn unreadable(&self, error: &serde_json::Error) -> Error {
        Error::Refused(self.describe(&format!("its answer is not as documented: {error}")))
    }

    /// The call, the status and the forge's own message.
    pub fn error_message(&self) -> String {
        let text = match serde_json::from_slice::<Value>(&self.body) {
            Ok(json) => {
                let parts = ["message", "error", "error_description", "errorMessages", "errors"]
                    .map(|key| flatten_reasons(&json[key]));
                Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(": ")
            }
            Err(_) => String::from_utf8_lossy(&self.body).into_owned(),
        };
        self.describe(&text)
    }

    fn describe(&self, text: &str) -> String {
        let text = if self.token.is_empty() { text.to_owned() } else { text.replace(&*self.token, "[REDACTED]") };
        let text = one_line(&text, MAX_MESSAGE_CHARS);
        let colon = if text.is_empty() { "" } else { ": " };
        format!("{} answered {}{colon}{text}", self.call, self.status.as_u16())
    }

    pub fn rate_limited(&self) -> Error {
        let pause = self.pause(SystemTime::now()).unwrap_or(DEFAULT_PAUSE);
        Error::Transient { cause: self.error_message(), retry_after: Some(pause), had_no_effect: true }
    }

    /// GitHub's secondary limits may show only in the message.
    fn is_rate_limit(&self) -> bool {
        self.header("retry-after").is_some()
            || self.header("x-ratelimit-remaining") == Some("0")
            || self.error_message().to_lowercase().contains("rate limit")
    }

    fn pause(&self, now: SystemTime) -> Option<Duration> {
        let number = |name| self.header(name)?.parse::<u64>().ok();
        let until_reset = |remaining, reset| {
            let reset = number(reset).filter(|_| number(remaining) == Some(0))?;
            Some(reset.saturating_sub(now.duration_since(UNIX_EPOCH).ok()?.as_secs()))
        };
        let seconds = number("retry-after")
            .or_else(|| until_reset("x-ratelimit-remaining", "x-ratelimit-reset"))
            .or_else(|| until_reset("ratelimit-remaining", "ratelimit-reset"))?;
        Some(Duration::from_secs(seconds.clamp(1, MAX_PAUSE_SECONDS)))
    }

    /// GitLab's page number is preferred to its link, which names the wrong host behind some proxies.
    pub(super) fn next_page(&self, current: &Url) -> Result<Option<Url>> {
        if let Some(page) = self.header("x-next-page").filter(|page| !page.is_empty()) {
            let mut next = current.clone();
            let others = current.query_pairs().filter(|(name, _)| name != "page");
            next.query_pairs_mut().clear().extend_pairs(others).append_pair("page", page);
            return Ok(Some(next));
        }
        let links = self.headers.get_all("link").into_iter().filter_map(|value| value.to_str().ok());
        let mut links = links.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
        let is_next = |parameter: &str| matches!(parameter.trim(), "rel=\"next\"" | "rel=next");
        let Some((link, _)) = links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)) else {
            return Ok(None);
        };
        match current.join(link) {
            Ok(next) if next.origin() == current.origin() => Ok(Some(next)),
            _ => Err(Error::Refused(self.describe(&format!("its next page is not on this forge: {link}")))),
        }
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().ok()?.trim())
    }
}

/// Both forges give reasons as a string, a list, or an object with or without a `message`.
fn flatten_reasons(json: &Value) -> String {
    match json {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(flatten_reasons)).join("; "),
        Value::Object(fields) => fields.get("message").map_or_else(
            || {
                Vec::from_iter(fields.iter().map(|(name, value)| format!("{name} {}", flatten_reasons(value))))
                    .join(", ")
            },
            flatten_reasons,
        ),
        other => other.to_string(),
    }
}

#[cfg(test)]
impl Reply {
    pub fn example(status: u16, headers: &[(&str, &str)], body: &str) -> Self {
        Self {
            call: "GET forge.test/x".into(),
            token: "made-up-token".into(),
            headers: headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect(),
            body: body.into(),
            status: StatusCode::from_u16(status).unwrap(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_rate_limit_from_a_missing_right() {
        let check_common_errors =
            |status, headers, body| Reply::example(status, headers, body).check_common_errors().err();
        let pause = |error| match error {
            Some(Error::Transient { retry_after, .. }) => retry_after.map(|pause| pause.as_secs()),
            other => panic!("{other:?}"),
        };
        assert_eq!(pause(check_common_errors(403, &[("retry-after", "7")], "")), Some(7));
        assert_eq!(
            pause(check_common_errors(403, &[], r#"{"message":"You have exceeded a secondary rate limit"}"#)),
            Some(60)
        );
        assert_eq!(pause(check_common_errors(429, &[], "Retry later")), Some(60));
        assert_eq!(pause(check_common_errors(502, &[], "<html>")), None);
        let plenty_left = [("x-ratelimit-remaining", "4999"), ("x-ratelimit-reset", "1030")];
        assert!(matches!(check_common_errors(403, &plenty_left, ""), Some(Error::Denied(_))));
        assert!(check_common_errors(404, &[], "").is_none());
    }

    #[test]
    fn pauses_until_the_reset_within_reason() {
        for (reset, seconds) in [("1030", 30), ("900", 1), ("99999999999", 3600)] {
            let reply = Reply::example(403, &[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", reset)], "");
            assert_eq!(reply.pause(UNIX_EPOCH + Duration::from_secs(1000)), Some(Duration::from_secs(seconds)));
        }
    }

    #[test]
    fn quotes_the_forge_but_not_the_token() {
        for (body, text) in [
            (r#"{"message":"Failed","errors":[{"code":"custom","message":"It exists"}]}"#, "Failed: It exists"),
            (r#"{"message":{"source_branch":["does not exist"]}}"#, "source_branch does not exist"),
            ("no such\r\ntoken: made-up-token", "no such token: [REDACTED]"),
        ] {
            let error_message = Reply::example(422, &[], body).error_message();
            assert_eq!(error_message, format!("GET forge.test/x answered 422: {text}"));
        }
    }

    #[test]
    fn pages_on_the_same_origin_only() {
        let current = Url::parse("https://forge.test/a%2Fb?page=2&per_page=100").unwrap();
        let next =
            |headers: &[_]| Reply::example(200, headers, "").next_page(&current).map(|url| url.map(String::from));
        let links = r#"<https://forge.test/1?page=1>; rel="prev", <https://forge.test/1?a=b,c&page=3>; rel="next""#;
        assert_eq!(next(&[("link", links)]).unwrap().unwrap(), "https://forge.test/1?a=b,c&page=3");
        assert_eq!(next(&[("x-next-page", "3")]).unwrap().unwrap(), "https://forge.test/a%2Fb?per_page=100&page=3");
        assert_eq!(next(&[("x-next-page", ""), ("link", r#"<https://forge.test/1>; rel="first""#)]).unwrap(), None);
        for elsewhere in ["https://other.test/1", "http://forge.test/1", "https://forge.test:8443/1"] {
            let reply = Reply::example(200, &[("link", &format!("<{elsewhere}>; rel=\"next\""))], "");
            assert!(reply.next_page(&current).is_err(), "{elsewhere}");
        }
    }
}
