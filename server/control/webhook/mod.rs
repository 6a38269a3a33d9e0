//! Posts to the operator's address when a run ends or begins to wait for a person, in the form of Standard Webhooks.
//! Pending posts are stored in the outbox.

mod payload;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use ring::hmac;
use tracing::{error, info, warn};
use url::Url;

use crate::config::WebhookFormat;
use crate::store::{Ledger, PendingWebhook, now};

const MIN_KEY_BYTES: usize = 24;
const POST_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_CONCURRENT_POSTS: usize = 8;
const MAX_RETRY_DELAY_SECONDS: i64 = 3600;
/// This many tries take three days.
const MAX_TRIES: i64 = 84;

pub struct Webhook {
    url: Url,
    format: WebhookFormat,
    /// Without one, posts are not signed.
    key: Option<hmac::Key>,
    client: reqwest::Client,
    ledger: Ledger,
}

impl Webhook {
    pub fn new(
        url: Url,
        format: Option<WebhookFormat>,
        secret: Option<&Path>,
        network: &BTreeMap<String, String>,
        ledger: Ledger,
    ) -> anyhow::Result<Self> {
        let read = |file: &Path| {
            read_key(file).with_context(|| format!("cannot use {} (--webhook-secret-file)", file.display()))
        };
        let key = secret.map(read).transpose()?;
        let format = format.unwrap_or_else(|| payload::format_for(&url));
        let client = zeroshot_forge::client::build(network, url.scheme() == "https")?;
        Ok(Self { url, format, key, client, ledger })
    }

    /// Never ends.
    pub async fn keep_posting(&self) {
        let mut news = self.ledger.news();
        loop {
            let pause = self.post_due().await.unwrap_or_else(|error| {
                error!("cannot keep track of the webhook's posts: {error:#}");
                Duration::from_secs(60)
            });
            let _ = tokio::time::timeout(pause, news.changed()).await;
        }
    }

    /// Returns the time until the next post is due.
    async fn post_due(&self) -> anyhow::Result<Duration> {
        let (due, later): (Vec<_>, Vec<_>) = self
            .ledger
            .pending_webhooks(MAX_CONCURRENT_POSTS)
            .await?
            .into_iter()
            .partition(|pending| pending.due_at <= now());
        if due.is_empty() {
            return Ok(later.first().map_or(Duration::MAX, |next| Duration::from_millis(next.due_at.abs_diff(now()))));
        }
        let outcomes = join_all(due.iter().map(|pending| self.post(pending))).await;
        for (pending, outcome) in due.iter().zip(outcomes) {
            let id = pending.run.attempt.id();
            let tries = pending.tries + 1;
            let mut retry_at = None;
            match outcome {
                Ok(()) if tries > 1 => info!(%id, tries, "the webhook has taken the post"),
                Ok(()) => {}
                Err(error) => {
                    let will_retry = tries < MAX_TRIES;
                    warn!(%id, tries, goes_on = will_retry, "the webhook failed: {error:#}");
                    if will_retry {
                        retry_at = Some(now() + retry_delay_milliseconds(pending.tries));
                    }
                }
            }
            self.ledger.record_webhook_try(pending, retry_at).await?;
        }
        Ok(Duration::ZERO)
    }

    async fn post(&self, pending: &PendingWebhook) -> anyhow::Result<()> {
        let run = &pending.run;
        // The run goes on in its successor, whose end is posted.
        if run.state.handed_over.is_some() {
            return Ok(());
        }
        let id = pending.id();
        let time = now() / 1000;
        let body = payload::of(run, self.format).to_string();
        let mut request =
            self.client.post(self.url.clone()).timeout(POST_TIMEOUT).header("content-type", "application/json");
        if let Some(key) = &self.key {
            let signature = BASE64_STANDARD.encode(hmac::sign(key, format!("{id}.{time}.{body}").as_bytes()));
            request = request.header("webhook-signature", format!("v1,{signature}"));
        }
        let request = request.header("webhook-id", id).header("webhook-timestamp", time).body(body);
        // Many services have a secret in the URL, so the error must not quote it.
        let status = request.send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

/// The pause doubles with each try, from one second up to an hour.
fn retry_delay_milliseconds(earlier_tries: i64) -> i64 {
    1000 * MAX_RETRY_DELAY_SECONDS.min(1 << earlier_tries.min(12))
}

fn read_key(file: &Path) -> anyhow::Result<hmac::Key> {
    let text = std::fs::read_to_string(file)?;
    let text = String::from_iter(text.trim_start_matches('\u{feff}').split_whitespace());
    let key = BASE64_STANDARD.decode(text.trim_start_matches("whsec_")).ok().filter(|key| key.len() >= MIN_KEY_BYTES);
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &key.context("it must hold what `openssl rand -base64 32` prints")?))
}
