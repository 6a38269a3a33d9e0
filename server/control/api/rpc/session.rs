//! Who is calling, in which dialect, and so which attempt a call is about.

use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;
use zeroshot_protocol::dialect::Dialect;

use super::message::Error;
use crate::error::ServiceError;
use crate::runs::Runs;
use crate::store::StoredRun;
use crate::team::Caller;
use crate::web::RequestContext;

pub struct Session {
    pub runs: Arc<Runs>,
    /// The origin by which the client reached the server.
    pub origin: String,
    pub caller: Caller,
    /// The method `initialize` can change the dialect.
    dialect: Mutex<Dialect>,
    /// The run that a hosted target's socket was opened for. An empty string allows no call about any run.
    only_run: Option<String>,
    /// Held while a list is made and read, so that one peer cannot take all permits for long lists.
    pub(super) listing: tokio::sync::Mutex<()>,
}

/// The run that a call names, and perhaps one of its parts.
pub struct RunRef {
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

    pub(super) fn check_may_list(&self) -> Result<(), Error> {
        if self.only_run.as_ref().is_some_and(|run| !run.is_empty()) {
            return Err(Error::refused("FORBIDDEN", "this socket's token is for one run"));
        }
        Ok(())
    }

    /// In a dialect with parts, any part's ID names the whole run. If no part is given, this returns the last part.
    pub async fn find(&self, subject: &RunRef) -> Result<StoredRun, ServiceError> {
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

    /// A command that names a part must not affect the run after someone else has resumed that part.
    pub(super) async fn check_is_current(&self, run: &StoredRun) -> Result<(), Error> {
        if self.dialect().has_parts() && run.successor.is_some() {
            let id = run.attempt.id();
            let current = self.runs.last_attempt(run.attempt.chain).await?.attempt.id();
            let conflict = ServiceError::Conflict(format!("part {id} has been resumed; the current part is {current}"));
            return Err(Error::from(conflict).with_details(json!({"currentPartId": current})));
        }
        Ok(())
    }
}
