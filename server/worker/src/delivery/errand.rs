//! What every step of one delivery shares: its log, its memory, and patience with a remote.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use zeroshot_forge::{Access, Forge};
use zeroshot_graph::NodeError;
use zeroshot_protocol::event::{DeliveryState, Level, Origin, Publication};
use zeroshot_protocol::forge::Project;
use zeroshot_protocol::link::{Delivery, Report};

use crate::folder::CREDENTIALS;
use crate::run::{Logger, Run};
use crate::workspace::Reviews;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// Why a step did not get there, by who can do something about it.
pub enum Setback {
    /// Time.
    Passing { cause: String, retry_after: Option<Duration>, had_no_effect: bool },
    /// An agent, in another round.
    Repairable(String),
    /// An agent, in another round. The remote has objected to the commits, in these words.
    Declined(String),
    /// Only a person.
    Failed(NodeError, String),
}

impl Setback {
    pub fn crash(cause: impl Into<String>) -> Self {
        Self::Failed(NodeError::Crash, cause.into())
    }

    pub fn refusal(cause: impl Into<String>) -> Self {
        Self::Failed(NodeError::Refusal, cause.into())
    }

    pub fn passing(cause: impl Into<String>) -> Self {
        Self::Passing { cause: cause.into(), retry_after: None, had_no_effect: false }
    }
}

impl From<anyhow::Error> for Setback {
    fn from(error: anyhow::Error) -> Self {
        Self::crash(format!("{error:#}"))
    }
}

impl From<zeroshot_forge::Error> for Setback {
    fn from(error: zeroshot_forge::Error) -> Self {
        match error {
            zeroshot_forge::Error::Passing { cause, retry_after, had_no_effect } => {
                Self::Passing { cause, retry_after, had_no_effect }
            }
            zeroshot_forge::Error::Denied(cause) => {
                Self::refusal(format!("{cause}. Resume the run with a token that may do this"))
            }
            zeroshot_forge::Error::Refused(cause) => Self::crash(cause),
        }
    }
}

pub struct Errand<'a> {
    pub run: &'a Run,
    pub reviews: &'a Reviews<'a>,
    pub job: &'a Delivery,
    pub cancel: &'a CancellationToken,
    memory: RefCell<DeliveryState>,
    waiting_for: RefCell<Option<String>>,
}

impl<'a> Errand<'a> {
    pub fn new(run: &'a Run, reviews: &'a Reviews<'a>, job: &'a Delivery, cancel: &'a CancellationToken) -> Self {
        Self { run, reviews, job, cancel, memory: job.memory.clone().into(), waiting_for: None.into() }
    }

    /// Those of Git in the workspace and of Git with the credential.
    pub fn homes(&self) -> [PathBuf; 2] {
        [&self.run.tmp, &self.run.tmp.with_file_name(CREDENTIALS)]
            .map(|it| it.join(format!("git-{}", self.job.execution.number)))
    }

    pub fn forge<F: Forge>(&self, project: &Project) -> Result<F, Setback> {
        let missing = || Setback::refusal(format!("it needs {} for {}", project.kind.token_field(), project.base));
        let token = self.run.spec.token_for(project).ok_or_else(missing)?.to_owned();
        Ok(F::connect(project, &Access { token, network: self.run.settings.network.clone() })?)
    }

    pub async fn log(&self, text: &str) {
        self.note(Level::Info, text).await;
    }

    pub async fn note(&self, level: Level, text: &str) {
        Logger::new(self.run, Origin::Server, Some(self.job.execution.clone())).note(level, text).await;
    }

    pub async fn announce(&self, publication: Publication) {
        self.run.report(Report::Published(publication)).await;
    }

    /// Says what the delivery is waiting for, if that is news. Returns whether it was.
    pub async fn announce_wait(&self, what: &str) -> bool {
        let is_news = self.waiting_for.replace(Some(what.to_owned())).as_deref() != Some(what);
        if is_news {
            self.log(&format!("Waiting for {what}")).await;
        }
        is_news
    }

    pub fn occupation(&self) -> String {
        self.waiting_for.borrow().as_ref().map_or("at work".to_owned(), |what| format!("waiting for {what}"))
    }

    pub fn memory(&self) -> DeliveryState {
        self.memory.borrow().clone()
    }

    /// Returns when the change is in the ledger.
    pub async fn remember(&self, change: impl FnOnce(&mut DeliveryState)) -> Result<(), Setback> {
        let mut memory = self.memory();
        change(&mut memory);
        if self.memory.replace(memory.clone()) == memory {
            return Ok(());
        }
        let number = self.run.outbox.send(&Report::Remember(memory)).await;
        self.unless_cancelled(self.run.outbox.acknowledged(number)).await
    }

    /// One call to a forge.
    pub async fn ask<T>(&self, call: impl Future<Output = zeroshot_forge::Result<T>>) -> Result<T, Setback> {
        Ok(self.unless_cancelled(call).await??)
    }

    pub async fn pause(&self, time: Duration) -> Result<(), Setback> {
        self.unless_cancelled(tokio::time::sleep(time)).await
    }

    /// Repeats a step for as long as its trouble may pass.
    pub async fn persist<T>(&self, mut step: impl AsyncFnMut() -> Result<T, Setback>) -> Result<T, Setback> {
        let mut delay = FIRST_RETRY;
        loop {
            match step().await {
                Err(Setback::Passing { cause, retry_after, .. }) if !self.cancel.is_cancelled() => {
                    let wait = retry_after.map_or(delay, |asked| asked.max(FIRST_RETRY));
                    self.waiting_for.replace(Some(format!("the remote: {cause}")));
                    self.note(Level::Warn, &format!("Waiting for {}s to try again: {cause}", wait.as_secs())).await;
                    self.pause(wait).await?;
                    delay = LONGEST_RETRY.min(delay * 2);
                }
                outcome => return outcome,
            }
        }
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T, Setback> {
        self.cancel.run_until_cancelled(work).await.ok_or_else(|| Setback::crash("it was stopped"))
    }
}
