//! The JSON-RPC methods.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;
use zeroshot_protocol::dialect::Dialect;

use super::message::{Error, Framing, Outbox};
use super::session::{Session, Subject};
use super::subscriptions::STATUS_BYTES;

/// After this, `run/force` answers with a run that is still stopping. Over HTTP, the client waits for 30 seconds.
const FORCE_TIMEOUT: Duration = Duration::from_secs(25);
/// The client takes a message of 64 MiB.
const MAX_LIST_BYTES: usize = 60 << 20;
const SHORT_LIST_BYTES: usize = 1 << 20;
const LIST_PAGE: usize = 500;

/// Each is in memory until its peer has read it.
static LONG_LISTS: Semaphore = Semaphore::const_new(2);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoParams {}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct InitializeParams {
    protocol_version: String,
}

pub struct Call {
    pub session: Arc<Session>,
    pub outbox: Outbox,
    pub id: Value,
    /// The name that it gets if it is a subscription.
    pub subscription: String,
}

impl Call {
    pub async fn serve(self, method: String, params: Value) {
        if let Err(error) = self.dispatch(&method, params).await {
            self.outbox.send(vec![error.reply(&self.id)]).await;
        }
    }

    pub async fn dispatch(&self, method: &str, params: Value) -> Result<(), Error> {
        match method {
            "initialize" => self.initialize(parse(object(params)?)?).await,
            "run/list" => self.list(parse(self.plain(params)?)?).await,
            "run/status" => self.status(self.about_run(params)?).await,
            "run/force" => self.force(self.about_run(params)?).await,
            "run/watch" => self.watch(self.about_run(params)?).await,
            "run/logs" => self.logs(self.about_run(params)?).await,
            "run/attach" => self.attach(self.about_run(params)?).await,
            "run/checkpoints" => self.checkpoints(self.about_run(params)?).await,
            "run/resume" => self.resume(self.about_run(params)?).await,
            "run/resume_requirements" => self.resume_requirements(self.about_run(params)?).await,
            "run/discard_workspace" => self.discard_workspace(self.about_run(params)?).await,
            "run/submit" => Err(Error::refused("RUN_CONFLICT", "runs are submitted over HTTP")),
            "plan" | "watch" | "logs" => {
                Err(Error::refused("INVALID_PHASE", "this server has many runs; use the methods under run/"))
            }
            _ => Err(Error::new(-32601, None, format!("there is no method {method}"))),
        }
    }

    fn about_run<T: DeserializeOwned>(&self, params: Value) -> Result<(Subject, T), Error> {
        let mut params = self.plain(params)?;
        Ok((self.session.subject_in(&mut params)?, parse(params)?))
    }

    /// Some clients of 17 may offer parts in this way, and fall back on just this refusal.
    fn plain(&self, params: Value) -> Result<Map<String, Value>, Error> {
        let mut params = object(params)?;
        if params.remove("protocolVersion").is_some() && !self.session.dialect().has_parts() {
            return Err(Error::new(-32602, None, "params: unknown field `protocolVersion`"));
        }
        Ok(params)
    }

    /// Only libraries choose a dialect here. From a client of dialect B, it is the second half of that offer.
    async fn initialize(&self, InitializeParams { protocol_version: asked }: InitializeParams) -> Result<(), Error> {
        let own = self.session.dialect();
        let mut offered = [own].into_iter().chain(Dialect::ALL.into_iter().filter(|_| own != Dialect::B));
        let Some(dialect) = offered.find(|dialect| dialect.protocol_version() == asked) else {
            let versions =
                json!({"requestedProtocolVersion": asked, "supportedProtocolVersion": own.protocol_version()});
            let message = format!("this socket speaks {}", own.protocol_version());
            return Err(Error::refused("UNSUPPORTED_PROTOCOL_VERSION", message).with_details(versions));
        };
        self.session.switch_to(dialect);
        self.reply(&json!({
            "protocolVersion": asked,
            "capabilities": {"graphProfiles": ["openengine.graph.full/v1"], "logs": true, "agentAttach": true},
            "status": {"phase": "empty", "observedGeneration": null, "currentRunId": null, "atCursor": null},
        }))
        .await
    }

    /// The newest that the client can take, oldest first.
    async fn list(&self, _: NoParams) -> Result<(), Error> {
        if !self.session.may_list() {
            return Err(Error::refused("FORBIDDEN", "this socket's token is for one run"));
        }
        let (dialect, mut entries, mut room, mut before) = (self.session.dialect(), Vec::new(), MAX_LIST_BYTES, None);
        let (_listing, mut turn) = (self.session.listing.lock().await, None);
        let ledger = &self.session.runs.ledger;
        'all: loop {
            let page = ledger.runs_before(before, LIST_PAGE).await?;
            let Some(last) = page.last() else { break };
            before = Some(last.number);
            for mut run in page.into_iter().filter(|run| run.is_listed_in(dialect)) {
                if dialect.has_parts() {
                    ledger.add_earlier_tokens(&mut run).await?;
                }
                let entry = to_raw_value(&run.view(dialect, run.attempt.id())).map_err(anyhow::Error::from)?;
                let Some(left) = room.checked_sub(entry.get().len() + 1) else { break 'all };
                room = left;
                entries.push(entry);
            }
            if turn.is_none() && MAX_LIST_BYTES - room > SHORT_LIST_BYTES {
                turn = LONG_LISTS.acquire().await.ok();
            }
        }
        entries.reverse();
        let answer = self.outbox.framing.result(&self.id, &BTreeMap::from([("runs", entries)]));
        self.outbox.send(vec![answer]).await;
        self.outbox.emptied().await;
        Ok(())
    }

    async fn status(&self, (subject, _): (Subject, NoParams)) -> Result<(), Error> {
        let (mut run, dialect) = (self.session.find(&subject).await?, self.session.dialect());
        if dialect.has_parts() && subject.part.is_none() {
            self.session.runs.ledger.add_earlier_tokens(&mut run).await?;
        }
        let last = match run.successor {
            Some(_) => self.session.runs.last_attempt(run.attempt.chain).await?.attempt.id(),
            None => run.attempt.id(),
        };
        match self.outbox.framing {
            Framing::JsonRpc => self.reply(&run.view(dialect, last)).await,
            Framing::Lines => self.reply(&run.hosted_view(dialect, last, STATUS_BYTES)).await,
        }
    }

    async fn force(&self, (subject, none): (Subject, NoParams)) -> Result<(), Error> {
        let run = self.session.find(&subject).await?;
        self.session.check_is_current(&run).await?;
        let id = self.session.runs.force(&self.session.caller, &run.attempt.id().to_string()).await?;
        let _ = tokio::time::timeout(FORCE_TIMEOUT, self.session.runs.finished(id)).await;
        self.status((subject, none)).await
    }

    pub(super) async fn reply(&self, result: &impl Serialize) -> Result<(), Error> {
        self.outbox.send(vec![self.outbox.framing.result(&self.id, result)]).await;
        Ok(())
    }
}

fn object(params: Value) -> Result<Map<String, Value>, Error> {
    let Value::Object(fields) = params else { return Err(Error::new(-32602, None, "params must be an object")) };
    Ok(fields)
}

fn parse<T: DeserializeOwned>(params: Map<String, Value>) -> Result<T, Error> {
    zeroshot_protocol::json::parse("params", &Value::from(params).to_string()).map_err(Error::bad_params)
}
