//! Dispatches a JSON-RPC request to its method, and sends the result.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use zeroshot_protocol::client;
use zeroshot_protocol::dialect::Dialect;

use super::message::{Error, Outbox, result_message};
use super::params::{self, NoParams};
use super::runs::RunStatus;
use super::session::{RunRef, Session};
use super::streams::Feed;
use super::subscriptions::Subscription;
use super::{inbox, recovery, runs, steering, streams};
use crate::api::views;

/// The client accepts a message of up to 64 MiB.
const MAX_LIST_BYTES: usize = 60 << 20;
/// A longer list needs a permit of [`LONG_LISTS`].
const SHORT_LIST_BYTES: usize = 1 << 20;
const LIST_PAGE: usize = 500;

/// Bounds the number of long lists, since each stays in memory until its peer has read it.
static LONG_LISTS: Semaphore = Semaphore::const_new(2);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct InitializeParams {
    protocol_version: String,
}

pub struct Call {
    pub session: Arc<Session>,
    pub outbox: Outbox,
    pub id: Value,
    /// Used only if the method subscribes.
    pub subscription_id: String,
}

impl Call {
    pub async fn serve(self, method: String, params: Value) {
        if let Err(error) = self.dispatch(&method, params).await {
            self.outbox.send(vec![error.reply(&self.id)]).await;
        }
    }

    async fn dispatch(&self, method: &str, params: Value) -> Result<(), Error> {
        let session = &*self.session;
        match method {
            "initialize" => self.initialize(params::parse(params::object(params)?)?).await,
            "run/list" => self.list(params::parse(params::without_version(params, session.dialect())?)?).await,
            "run/status" => {
                let (run, NoParams {}) = self.run_params(params)?;
                self.reply_with_status(runs::status(session, &run).await?).await
            }
            "run/force" => {
                let (run, NoParams {}) = self.run_params(params)?;
                self.reply_with_status(runs::force(session, &run).await?).await
            }
            "run/watch" => {
                let (run, params) = self.run_params(params)?;
                self.subscribe(streams::watch(session, &run, params).await?).await
            }
            "run/logs" => {
                let (run, params) = self.run_params(params)?;
                self.subscribe(streams::logs(session, &run, params).await?).await
            }
            "run/attach" => {
                let (run, params) = self.run_params(params)?;
                self.subscribe(streams::attach(session, &run, params).await?).await
            }
            "run/checkpoints" => {
                let (run, params) = self.run_params(params)?;
                self.reply(&recovery::checkpoints(session, &run, params).await?).await
            }
            "run/resume" => {
                let (run, params) = self.run_params(params)?;
                self.reply(&recovery::resume(session, &run, params).await?).await
            }
            "run/resume_requirements" => {
                let (run, params) = self.run_params(params)?;
                self.reply(&recovery::resume_requirements(session, &run, params).await?).await
            }
            "run/discard_workspace" => {
                let (run, NoParams {}) = self.run_params(params)?;
                self.reply(&recovery::discard_workspace(session, &run).await?).await
            }
            "run/steer" => {
                let (run, params) = self.run_params(params)?;
                self.reply(&steering::steer(session, &run, params).await?).await
            }
            "run/suspend" => {
                let (run, NoParams {}) = self.run_params(params)?;
                self.reply_with_status(steering::suspend(session, &run).await?).await
            }
            "run/vectors" => {
                let (run, params) = self.run_params(params)?;
                self.reply(&steering::vectors(session, &run, params).await?).await
            }
            "run/vector" => {
                let (run, params) = self.run_params(params)?;
                self.reply(&steering::vector(session, &run, params).await?).await
            }
            "inbox/list" => {
                let params = params::parse(params::without_version(params, session.dialect())?)?;
                self.reply(&inbox::list(session, params).await?).await
            }
            "inbox/show" => {
                let (run, NoParams {}) = self.run_params(params)?;
                self.reply(&inbox::show(session, &run).await?).await
            }
            "run/submit" => Err(Error::refused("RUN_CONFLICT", "runs are submitted over HTTP")),
            "plan" | "watch" | "logs" => {
                Err(Error::refused("INVALID_PHASE", "this server has many runs; use the methods under run/"))
            }
            _ => Err(Error::new(-32601, None, format!("there is no method {method}"))),
        }
    }

    fn run_params<T: DeserializeOwned>(&self, params: Value) -> Result<(RunRef, T), Error> {
        params::for_run(params, self.session.dialect())
    }

    /// Only libraries choose a dialect here. A client of dialect B that asks for another is offering to use parts, and
    /// is refused so that it falls back, as in [`params::without_version`].
    async fn initialize(
        &self,
        InitializeParams { protocol_version: requested }: InitializeParams,
    ) -> Result<(), Error> {
        let current = self.session.dialect();
        let mut offered = [current].into_iter().chain(Dialect::ALL.into_iter().filter(|_| current != Dialect::B));
        let Some(dialect) = offered.find(|dialect| dialect.protocol_version() == requested) else {
            let versions =
                json!({"requestedProtocolVersion": requested, "supportedProtocolVersion": current.protocol_version()});
            let message = format!("this socket speaks {}", current.protocol_version());
            return Err(Error::refused("UNSUPPORTED_PROTOCOL_VERSION", message).with_details(versions));
        };
        self.session.switch_to(dialect);
        self.reply(&json!({
            "protocolVersion": requested,
            "capabilities": {"graphProfiles": ["openengine.graph.full/v1"], "logs": true, "agentAttach": true},
            "status": {"phase": "empty", "observedGeneration": null, "currentRunId": null, "atCursor": null},
        }))
        .await
    }

    /// Lists as many of the newest runs as the client can accept, oldest first.
    async fn list(&self, _: NoParams) -> Result<(), Error> {
        self.session.check_may_list()?;
        let dialect = self.session.dialect();
        let ledger = &self.session.runs.ledger;
        let _listing = self.session.listing.lock().await;
        let mut permit = None;
        let mut entries = Vec::new();
        let mut bytes = 0;
        let mut before = None;
        'pages: loop {
            let page = ledger.runs_before(before, LIST_PAGE).await?;
            let Some(last) = page.last() else { break };
            before = Some(last.number);
            for mut run in page.into_iter().filter(|run| views::is_listed(run, dialect)) {
                if dialect.has_parts() {
                    ledger.add_earlier_tokens(&mut run).await?;
                }
                let entry = to_raw_value(&views::run(&run, dialect, run.attempt.id())).map_err(anyhow::Error::from)?;
                bytes += entry.get().len() + 1;
                if bytes > MAX_LIST_BYTES {
                    break 'pages;
                }
                entries.push(entry);
            }
            if permit.is_none() && bytes > SHORT_LIST_BYTES {
                permit = LONG_LISTS.acquire().await.ok();
            }
        }
        entries.reverse();
        // The entries are freed before the wait for the peer.
        let message = result_message(&self.id, &BTreeMap::from([("runs", entries)]));
        self.outbox.send(vec![message]).await;
        self.outbox.flush().await;
        Ok(())
    }

    /// Sends the call's result first, since it must reach the client before any event.
    async fn subscribe(&self, feed: Feed) -> Result<(), Error> {
        let mut result = feed.result(self.session.dialect());
        result["subscriptionId"] = json!(self.subscription_id);
        self.reply(&result).await?;
        feed.send(&self.session, Subscription::new(&self.subscription_id, &self.outbox)).await;
        Ok(())
    }

    async fn reply_with_status(&self, RunStatus { run, dialect, last, steers }: RunStatus) -> Result<(), Error> {
        self.reply(&client::Run { steers, ..views::run(&run, dialect, last) }).await
    }

    async fn reply(&self, result: &impl Serialize) -> Result<(), Error> {
        self.outbox.send(vec![result_message(&self.id, result)]).await;
        Ok(())
    }
}
