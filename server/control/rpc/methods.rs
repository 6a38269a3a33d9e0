//! The JSON-RPC methods.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zeroshot_protocol::client::Run;
use zeroshot_protocol::event::Event;
use zeroshot_protocol::ids::{Cursor, ExecutionRef};

use super::message::{Error, Framing, Outbox};
use super::pace::Pace;
use super::subscriptions::{HOSTED_TEXT_BYTES, Subscription};
use crate::ledger::{Selection, StoredRun};
use crate::runs::Runs;
use crate::team::Caller;

const PROTOCOL_VERSION: &str = "openengine.cluster/v1";
/// After this, `run/force` answers with a run that is still stopping. Over HTTP, the client waits for 30 seconds.
const FORCE_PATIENCE: Duration = Duration::from_secs(25);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoParams {}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct InitializeParams {
    protocol_version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RunParams {
    pub run_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct WatchParams {
    run_id: String,
    from_cursor: Option<Cursor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct LogsParams {
    run_id: String,
    from_cursor: Option<Cursor>,
    execution: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AttachParams {
    run_id: String,
    execution: String,
}

pub struct Session {
    pub runs: Arc<Runs>,
    /// By which the client reached the server.
    pub origin: String,
    pub caller: Caller,
    /// The run that a hosted target's socket was opened for. An empty one allows no call about any run.
    pub only_run: Option<String>,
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
        if let Some(only) = &self.session.only_run
            && method != "initialize"
            && params["runId"].as_str().unwrap_or_default() != only
        {
            return Err(Error::refused("FORBIDDEN", "this socket's token is for another run"));
        }
        match method {
            "initialize" => self.initialize(parse(params)?).await,
            "run/list" => self.list(parse(params)?).await,
            "run/status" => self.status(parse(params)?).await,
            "run/force" => self.force(parse(params)?).await,
            "run/watch" => self.watch(parse(params)?).await,
            "run/logs" => self.logs(parse(params)?).await,
            "run/attach" => self.attach(parse(params)?).await,
            "run/checkpoints" => self.checkpoints(parse(params)?).await,
            "run/resume" => self.resume(parse(params)?).await,
            "run/discard_workspace" => self.discard_workspace(parse(params)?).await,
            "run/submit" => Err(Error::refused("RUN_CONFLICT", "runs are submitted over HTTP")),
            "plan" | "watch" | "logs" => {
                Err(Error::refused("INVALID_PHASE", "this server has many runs; use the methods under run/"))
            }
            _ => Err(Error::new(-32601, None, format!("there is no method {method}"))),
        }
    }

    async fn initialize(&self, InitializeParams { protocol_version }: InitializeParams) -> Result<(), Error> {
        if protocol_version != PROTOCOL_VERSION {
            let versions =
                json!({"requestedProtocolVersion": protocol_version, "supportedProtocolVersion": PROTOCOL_VERSION});
            let message = format!("this server speaks {PROTOCOL_VERSION}");
            return Err(Error::refused("UNSUPPORTED_PROTOCOL_VERSION", message).with_details(versions));
        }
        self.reply(&json!({
            "protocolVersion": PROTOCOL_VERSION,
            "capabilities": {"graphProfiles": ["openengine.graph.full/v1"], "logs": true, "agentAttach": true},
            "status": {"phase": "empty", "observedGeneration": null, "currentRunId": null, "atCursor": null},
        }))
        .await
    }

    async fn list(&self, _: NoParams) -> Result<(), Error> {
        #[derive(Serialize)]
        struct List<'a> {
            runs: Vec<Run<'a>>,
        }
        self.reply(&List { runs: self.session.runs.ledger.runs().await?.iter().map(StoredRun::view).collect() }).await
    }

    async fn status(&self, params: RunParams) -> Result<(), Error> {
        let run = self.session.runs.find(&params.run_id).await?;
        match self.outbox.framing {
            Framing::JsonRpc => self.reply(&run.view()).await,
            Framing::Lines => self.reply(&run.hosted_view(HOSTED_TEXT_BYTES)).await,
        }
    }

    async fn force(&self, params: RunParams) -> Result<(), Error> {
        let id = self.session.runs.force(&self.session.caller, &params.run_id).await?;
        let _ = tokio::time::timeout(FORCE_PATIENCE, self.session.runs.finished(id)).await;
        self.status(params).await
    }

    async fn watch(&self, params: WatchParams) -> Result<(), Error> {
        let run = self.session.runs.find(&params.run_id).await?;
        let from = start(&run, params.from_cursor)?;
        // A status is the sum of everything before it, so the reading starts at the beginning.
        let subscription =
            self.subscribe(&run, Selection::Milestones, Cursor(0), ("atCursor", &from.to_string())).await?;
        subscription.statuses(&run.attempt.heading, from).await;
        Ok(())
    }

    async fn logs(&self, params: LogsParams) -> Result<(), Error> {
        let run = self.session.runs.find(&params.run_id).await?;
        let from = start(&run, params.from_cursor)?;
        let selection = match &params.execution {
            Some(execution) => Selection::Execution(self.find_execution(&run, execution).await?),
            None => Selection::Logs,
        };
        self.subscribe(&run, selection, from, ("atCursor", &from.to_string()))
            .await?
            .logs(run.attempt.id(), from)
            .await;
        Ok(())
    }

    async fn attach(&self, AttachParams { run_id, execution }: AttachParams) -> Result<(), Error> {
        let run = self.session.runs.find(&run_id).await?;
        let number = self.find_execution(&run, &execution).await?;
        if run.state.execution(number).is_none() {
            return Err(Error::refused(
                "GONE",
                "execution is no longer active; `zeroshot logs --execution` has its output",
            ));
        }
        let subscription =
            self.subscribe(&run, Selection::Execution(number), run.head, ("execution", &execution)).await?;
        subscription.activity(run.attempt.id(), &execution).await;
        Ok(())
    }

    /// Sends the call's result, which must reach the client before any event.
    async fn subscribe(
        &self,
        run: &StoredRun,
        selection: Selection,
        from: Cursor,
        (field, value): (&str, &str),
    ) -> Result<Subscription<'_>, Error> {
        let id = run.attempt.id();
        self.reply(&json!({"subscriptionId": self.subscription, "runId": id, field: value})).await?;
        let follower = self.session.runs.follow(run, selection, from).await;
        Ok(Subscription::new(&self.subscription, &self.outbox, follower, Pace::for_request(&self.id, from > Cursor(0))))
    }

    async fn find_execution(&self, run: &StoredRun, reference: &str) -> Result<u64, Error> {
        let not_found = || Error::refused("NOT_FOUND", "execution was not found");
        let number = ExecutionRef::number_in(reference).ok_or_else(not_found)?;
        let events = self.session.runs.ledger.events(run.number, Selection::Execution(number), Cursor(0)).await?;
        match events.into_iter().next().map(|first| first.event) {
            Some(Event::ExecutionStarted(started)) if ExecutionRef::from(&started).to_string() == reference => {
                Ok(number)
            }
            _ => Err(not_found()),
        }
    }

    pub(super) async fn reply(&self, result: &impl Serialize) -> Result<(), Error> {
        self.outbox.send(vec![self.outbox.framing.result(&self.id, result)]).await;
        Ok(())
    }
}

fn parse<T: DeserializeOwned>(params: Value) -> Result<T, Error> {
    if !params.is_object() {
        return Err(Error::new(-32602, None, "params must be an object"));
    }
    zeroshot_protocol::json::parse("params", &params.to_string()).map_err(Error::bad_params)
}

fn start(run: &StoredRun, cursor: Option<Cursor>) -> Result<Cursor, Error> {
    match cursor.unwrap_or_default() {
        ahead if ahead > run.head => Err(Error::bad_params(format!(
            "params.fromCursor: the cursor {ahead} is ahead of the run's latest, {}",
            run.head
        ))),
        cursor => Ok(cursor),
    }
}
