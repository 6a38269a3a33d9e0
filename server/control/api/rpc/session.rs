//! Who is calling, in which dialect, and so which attempt a call is about.

use std::sync::{Arc, Mutex, PoisonError};

use serde_json::{Map, Value, json};
use zeroshot_protocol::dialect::Dialect;

use super::message::Error;
use crate::error::ServiceError;
use crate::runs::Runs;
use crate::store::StoredRun;
use crate::team::Caller;
use crate::web::RequestContext;

pub struct Session {
    pub runs: Arc<Runs>,
    /// By which the client reached the server.
    pub origin: String,
    pub caller: Caller,
    /// `initialize` can change it.
    dialect: Mutex<Dialect>,
    /// The run that a hosted target's socket was opened for. An empty one allows no call about any run.
    only_run: Option<String>,
    /// Held while a list is made and read, so that one peer cannot take every turn.
    pub(super) listing: tokio::sync::Mutex<()>,
}

/// What a call names.
pub struct Subject {
    pub run: String,
    pub part: Option<String>,
}

impl Session {
    pub fn new(
        runs: Arc<Runs>,
        RequestContext { origin, caller, dialect }: RequestContext,
        only_run: Option<String>,
    ) -> Self {
        Self {
            runs,
            origin: origin.to_string(),
            caller,
            dialect: dialect.into(),
            only_run,
            listing: Default::default(),
        }
    }

    pub fn dialect(&self) -> Dialect {
        *self.dialect.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn switch_to(&self, dialect: Dialect) {
        *self.dialect.lock().unwrap_or_else(PoisonError::into_inner) = dialect;
    }

    pub(super) fn may_list(&self) -> bool {
        self.only_run.as_ref().is_none_or(String::is_empty)
    }

    /// Takes it out of a call's parameters.
    pub(super) fn subject_in(&self, params: &mut Map<String, Value>) -> Result<Subject, Error> {
        let mut text = |field: &str| match params.remove(field) {
            Some(Value::String(text)) => Ok(Some(text)),
            None | Some(Value::Null) => Ok(None),
            Some(_) => Err(Error::bad_params(format!("params.{field}: expected a string"))),
        };
        let run = text("runId")?.ok_or_else(|| Error::bad_params("params: missing field `runId`"))?;
        Ok(Subject { run, part: if self.dialect().has_parts() { text("partId")? } else { None } })
    }

    /// Where a run has parts, any part's ID names the run, and without a part that means its last one.
    pub async fn find(&self, subject: &Subject) -> Result<StoredRun, ServiceError> {
        let named = self.runs.find(&subject.run).await?;
        let chain = named.attempt.chain;
        if let Some(only) = self.only_run.as_ref().filter(|only| **only != subject.run)
            && !self.runs.find(only).await.is_ok_and(|run| run.attempt.chain == chain)
        {
            return Err(ServiceError::Forbidden("this socket's token is for another run".to_owned()));
        }
        match &subject.part {
            Some(part) => match self.runs.find(part).await {
                Ok(found) if found.attempt.chain == chain => Ok(found),
                Ok(_) | Err(ServiceError::NotFound(_)) => {
                    Err(ServiceError::NotFound(format!("run {chain} has no part {part}")))
                }
                Err(other) => Err(other),
            },
            None if self.dialect().has_parts() && named.successor.is_some() => self.runs.last_attempt(chain).await,
            None => Ok(named),
        }
    }

    /// A command that names a part must not hit the run after someone else has resumed it.
    pub(super) async fn check_is_current(&self, run: &StoredRun) -> Result<(), Error> {
        if self.dialect().has_parts() && run.successor.is_some() {
            let (id, current) = (run.attempt.id(), self.runs.last_attempt(run.attempt.chain).await?.attempt.id());
            let conflict = ServiceError::Conflict(format!("part {id} has been resumed; the current part is {current}"));
            return Err(Error::from(conflict).with_details(json!({"currentPartId": current})));
        }
        Ok(())
    }
}
