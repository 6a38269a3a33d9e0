//! What a post says of a run that has finished, or waits for a person.

use serde_json::{Value, json};
use url::Url;
use zeroshot_protocol::event::{Failure, Reason, RunResult};
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::state::WaitingFor;
use zeroshot_protocol::text::plain;

use crate::config::WebhookFormat;
use crate::readable::utc;
use crate::store::StoredRun;

const MAX_QUOTE_BYTES: usize = 500;
const MATTERMOST_KEY_LENGTH: usize = 26;

/// Mattermost takes the standard format's `type` for a type of post, and refuses it.
pub fn format_for(url: &Url) -> WebhookFormat {
    let is_slack = matches!(url.host_str(), Some("hooks.slack.com" | "hooks.slack-gov.com"));
    let is_mattermost = url.path().rsplit_once("/hooks/").is_some_and(|(_, key)| {
        key.len() == MATTERMOST_KEY_LENGTH && key.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
    });
    if is_slack || is_mattermost { WebhookFormat::Chat } else { WebhookFormat::Standard }
}

pub fn of(run: &StoredRun, format: WebhookFormat) -> Value {
    let text = summary(run);
    if format == WebhookFormat::Chat {
        return json!({"text": text});
    }
    let StoredRun { attempt, state, .. } = run;
    let source = &attempt.meta.source;
    let failure = failure_of(run);
    let (kind, time, status) = match state.waiting_for() {
        Some(waiting) => ("run.waiting", Some(waiting.since()), "waiting"),
        None => ("run.finished", run.finished_at, if failure.is_some() { "failed" } else { "succeeded" }),
    };
    let waiting_for = |waiting: WaitingFor| json!({"kind": waiting.kind(), "until": waiting.until().map(utc)});
    json!({"type": kind, "timestamp": time.map(utc), "text": text, "data": {
        "runId": attempt.id(), "firstRunId": attempt.chain, "title": attempt.meta.title,
        "repository": source.repository, "branch": source.branch, "revision": source.revision,
        "submittedBy": attempt.submitted_by, "page": attempt.page_url(),
        "pullRequest": state.pull_request().map(|(_, url)| url),
        "status": status, "waitingFor": state.waiting_for().map(waiting_for),
        "reason": failure.map(|failure| &failure.reason), "cause": failure.map(|failure| &failure.cause),
        "inputTokens": state.usage.map(|usage| usage.input), "outputTokens": state.usage.map(|usage| usage.output),
        "costUsd": state.tokens_and_cost().1.map(Cost::dollars),
    }})
}

fn failure_of(run: &StoredRun) -> Option<&Failure> {
    if let Some(RunResult::Failed(failure)) = &run.state.result { Some(failure) } else { None }
}

/// A chat message: what has happened, and then the addresses.
fn summary(run: &StoredRun) -> String {
    let question = run.state.hold.as_ref().and_then(|hold| hold.question());
    let news = match (run.state.waiting_for(), question, failure_of(run)) {
        (Some(_), Some(question), _) => format!("asks: {}", quoted(&question.text)),
        (Some(waiting), None, _) => format!("is waiting for {}", quoted(&waiting.what())),
        (None, _, Some(failure)) if failure.reason == Reason::ForceStopped.word() => "was stopped".to_owned(),
        (None, _, Some(failure)) => format!("has failed: {}", quoted(&failure.cause)),
        (None, _, None) => "has succeeded".to_owned(),
    };
    let mut text = format!("“{}” {news}\n{}", quoted(&run.attempt.meta.title), run.attempt.page_url());
    if let Some((_, url)) = run.state.pull_request() {
        text += &format!("\nPull request: {}", quoted(url));
    }
    text
}

/// Text on one line in which Slack and Mattermost find no mention, and no link under another name.
fn quoted(text: &str) -> String {
    let escaped = plain(text, MAX_QUOTE_BYTES).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    // Mattermost has no escape for these, so a space of no width breaks them.
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slack_and_mattermost_are_known_by_their_addresses() {
        for (url, expected) in [
            ("https://hooks.slack.com/services/T0/B0/made-up", WebhookFormat::Chat),
            ("https://chat.test/team/hooks/abcdefghijklmnopqrstuvwxy0", WebhookFormat::Chat),
            ("https://ci.test/hooks/zeroshot", WebhookFormat::Standard),
            ("https://hooks.slack.com.test/", WebhookFormat::Standard),
        ] {
            assert_eq!(format_for(&url.parse().unwrap()), expected, "{url}");
        }
    }

    #[test]
    fn a_title_mentions_nobody_and_hides_no_link() {
        assert_eq!(
            quoted("<!channel> & @all\n[docs](https://other.test)"),
            "&lt;!channel&gt; &amp; @\u{200b}all\\n[docs]\u{200b}(https://other.test)"
        );
    }
}
