//! Posts to the operator's address when a run ends, in the form of Standard Webhooks. What is owed is in the ledger.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use ring::hmac;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tracing::{error, info, warn};
use url::Url;
use zeroshot_protocol::event::RunResult;

use crate::readable::utc;
use crate::store::{Ledger, StoredRun, now};

const SHORTEST_KEY: usize = 24;
const TIMEOUT: Duration = Duration::from_secs(15);
const AT_ONCE: usize = 8;
const LONGEST_PAUSE_SECONDS: i64 = 3600;
/// That takes three days.
const MAX_TRIES: i64 = 84;

pub struct Webhook {
    url: Url,
    key: hmac::Key,
    client: reqwest::Client,
    ledger: Ledger,
    /// To be notified when a run has ended.
    pub ending: Notify,
}

impl Webhook {
    pub fn new(url: Url, secret: &Path, network: &BTreeMap<String, String>, ledger: Ledger) -> anyhow::Result<Self> {
        let key = key_in(secret).with_context(|| format!("cannot use {} (--webhook-secret-file)", secret.display()))?;
        let client = zeroshot_forge::client(network, url.scheme() == "https")?;
        Ok(Self { url, key, client, ledger, ending: Notify::new() })
    }

    /// Never ends.
    pub async fn keep_posting(&self) {
        loop {
            let pause = self.post_what_is_due().await.unwrap_or_else(|error| {
                error!("cannot keep track of the webhook's posts: {error:#}");
                Duration::from_secs(60)
            });
            let _ = tokio::time::timeout(pause, self.ending.notified()).await;
        }
    }

    /// Returns the time until more is.
    async fn post_what_is_due(&self) -> anyhow::Result<Duration> {
        let (due, later): (Vec<_>, Vec<_>) =
            self.ledger.pending_webhooks(AT_ONCE).await?.into_iter().partition(|it| it.due_at <= now());
        if due.is_empty() {
            return Ok(later.first().map_or(Duration::MAX, |next| Duration::from_millis(next.due_at.abs_diff(now()))));
        }
        let outcomes = join_all(due.iter().map(|owed| self.post(&owed.run))).await;
        for (owed, outcome) in due.iter().zip(outcomes) {
            let (id, tries) = (owed.run.attempt.id(), owed.tries + 1);
            if outcome.is_ok() && tries > 1 {
                info!(%id, tries, "the webhook has taken the post");
            }
            let again_at = outcome.err().and_then(|error| {
                let goes_on = tries < MAX_TRIES;
                warn!(%id, tries, goes_on, "the webhook failed: {error:#}");
                goes_on.then(|| now() + 1000 * LONGEST_PAUSE_SECONDS.min(1 << owed.tries.min(12)))
            });
            self.ledger.record_webhook_try(owed.run.number, again_at).await?;
        }
        Ok(Duration::ZERO)
    }

    async fn post(&self, run: &StoredRun) -> anyhow::Result<()> {
        let (id, time, body) = (run.attempt.id().to_string(), now() / 1000, message(run).to_string());
        let signature = BASE64_STANDARD.encode(hmac::sign(&self.key, format!("{id}.{time}.{body}").as_bytes()));
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).header("content-type", "application/json");
        let request = request.header("webhook-id", id).header("webhook-timestamp", time);
        let request = request.header("webhook-signature", format!("v1,{signature}")).body(body);
        // Many a service has its secret in the address.
        let status = request.send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

fn key_in(file: &Path) -> anyhow::Result<hmac::Key> {
    let text = std::fs::read_to_string(file)?;
    let text = String::from_iter(text.trim_start_matches('\u{feff}').split_whitespace());
    let key = BASE64_STANDARD.decode(text.trim_start_matches("whsec_")).ok().filter(|key| key.len() >= SHORTEST_KEY);
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &key.context("it must hold what `openssl rand -base64 32` prints")?))
}

fn message(run: &StoredRun) -> Value {
    let (attempt, source) = (&run.attempt, &run.attempt.meta.source);
    let failure = if let Some(RunResult::Failed(failure)) = &run.state.result { Some(failure) } else { None };
    json!({"type": "run.finished", "timestamp": run.finished_at.map(utc), "data": {
        "runId": attempt.id(), "firstRunId": attempt.chain, "title": attempt.meta.title,
        "repository": source.repository, "branch": source.branch, "revision": source.revision,
        "submittedBy": attempt.submitted_by, "page": format!("{}/ui/runs/{}", attempt.origin, attempt.id()),
        "status": if failure.is_some() { "failed" } else { "succeeded" },
        "reason": failure.map(|it| &it.reason), "cause": failure.map(|it| &it.cause),
        "inputTokens": run.state.usage.map(|it| it.input), "outputTokens": run.state.usage.map(|it| it.output),
    }})
}
