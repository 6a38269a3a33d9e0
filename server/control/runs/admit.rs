//! Admits a new run, once for each submission key, and puts it in the queue.

use std::sync::Arc;

use anyhow::{Context, bail};
use tokio::sync::MutexGuard;
use tokio::task::spawn_blocking;
use tracing::info;
use zeroshot_graph::Program;
use zeroshot_protocol::client::RunMeta;
use zeroshot_protocol::event::{Event, Level};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::project::ProjectFile;
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::submission::{RunRequest, Submission};

use super::machine::{GraphProgress, Inheritance};
use super::registry::RunHandle;
use super::stop::Stop;
use super::{Runs, new_run_id, on_blocking_thread};
use crate::error::ServiceError;
use crate::store::{Attempt, Batch, KeyedSubmission, Owner, Phase, RunSource};
use crate::team::{Caller, Provenance, audit, stored_project_file};
use crate::workspaces::detached;

const MAX_UNFINISHED_RUNS: usize = 10_000;

/// What every way of starting a run builds.
pub struct NewRun {
    pub request: RunRequest,
    pub caller: Caller,
    /// The address by which the client reached the server, for the links in the run's log.
    pub origin: String,
    /// For a submission that the server has built, the digest of what it was asked for. Two such submissions differ when
    /// a branch has moved, so this decides whether one repeats the other.
    pub params_digest: Option<String>,
    pub budget: Option<Cost>,
}

impl NewRun {
    /// For a submission that has arrived whole.
    pub fn submitted(request: RunRequest, caller: Caller, origin: String) -> Self {
        Self { request, caller, origin, params_digest: None, budget: None }
    }
}

/// A submission that can run, with the secrets that it needs.
pub(super) struct AdmittedRun {
    pub submission: Submission,
    pub program: Program,
    /// Only those that came with the request. Stored connections are read again whenever the run needs them.
    own_secrets: Secrets,
    /// With the stored ones.
    pub secrets: Secrets,
    provenance: Provenance,
    admin_project: Option<ProjectFile>,
}

impl AdmittedRun {
    pub fn has_secrets(&self) -> bool {
        !self.own_secrets.connections.is_empty() || self.own_secrets.github_token.is_some()
    }

    /// What the run's history begins with. Fails if the outcomes that it takes over do not fit its graph.
    pub async fn first_events(&self, inheritance: Inheritance) -> anyhow::Result<Batch> {
        let mut notices = Vec::from_iter(inheritance.notice.clone());
        notices.extend(self.provenance.notice());
        notices.extend(inheritance.budget.limit.map(|limit| format!("The run's budget is {limit}")));
        if self.submission.runtime.asks_for_memory {
            let notice = "This server keeps no memory between runs: activeMemory does nothing, and no postmortem runs";
            notices.push(notice.to_owned());
        }
        let program = self.program.clone();
        let admin_project = self.admin_project.clone();
        spawn_blocking(move || {
            let mut events = Batch::default();
            for notice in notices {
                events.push(&Event::log(Level::Info, notice));
            }
            if let Some(file) = admin_project {
                events.push(&Event::AdminProjectRead(file));
            }
            for event in GraphProgress::first_events(program, inheritance)? {
                events.push(&event);
            }
            Ok(events)
        })
        .await?
    }
}

impl Runs {
    /// Returns the ID of the run that has this submission's key, once that run is on disk.
    pub async fn submit(self: &Arc<Self>, new_run: NewRun) -> Result<RunId, ServiceError> {
        detached(self.clone().submit_once(new_run)).await
    }

    /// The run that parameters with this key have started. Fails if the key was used for anything else.
    pub async fn started_before(
        &self,
        caller: &Caller,
        key: &str,
        digest: &str,
    ) -> Result<Option<RunId>, ServiceError> {
        let first = self.ledger.submission_with_key(&owned_key(caller, key)).await?;
        first.map(|first| repeat_of_params(&first, digest)).transpose()
    }

    async fn submit_once(self: Arc<Self>, new_run: NewRun) -> Result<RunId, ServiceError> {
        let NewRun { request, caller, origin, params_digest, budget } = new_run;
        let RunRequest { run, mut submission, text, has_environment, secrets, authorship, task } = request;
        let id = run.map_or_else(new_run_id, Ok)?;
        let edition = submission.graph.edition;
        let key = owned_key(&caller, &submission.submission_key);
        let checking = async {
            let default_environment =
                if has_environment { None } else { self.add_default_environment(&mut submission).await? };
            let admitted = self.admit(submission, secrets, caller.owner(), default_environment.is_some()).await?;
            let chosen = budget.map(|own| self.services.budgets.lowered_to(own, &admitted.submission)).transpose()?;
            let budget = self.first_budget(&admitted.submission, caller.owner(), None, chosen).await?;
            let events = admitted.first_events(Inheritance { budget, ..Inheritance::default() }).await?;
            Ok::<_, ServiceError>((admitted, events, default_environment))
        };
        let checked = checking.await;

        let admission_lock = self.admission_lock.lock().await;
        // A repeat gets its answer even if it could not be admitted today, as when it comes without its secrets.
        if let Some(first) = self.ledger.submission_with_key(&key).await? {
            drop(admission_lock);
            if let Some(digest) = &params_digest {
                return repeat_of_params(&first, digest);
            }
            let stored = first.as_received;
            let is_repeat = on_blocking_thread(move || {
                Ok(stored == text || Submission::parse(&stored, edition)? == Submission::parse(&text, edition)?)
            });
            return if is_repeat.await? { Ok(first.run) } else { Err(key_in_use(first.run)) };
        }
        let (admitted, events, default_environment) = checked?;
        let submission = &admitted.submission;
        let attempt = Attempt {
            meta: RunMeta {
                run_id: id,
                title: submission.title.clone(),
                source: submission.source.clone(),
                size: self.services.placement.sizes().choose(submission.runtime.size.as_ref())?,
            },
            chain: id,
            origin,
            connections: zeroshot_agents::declared_connections(submission),
            resumed_from: None,
            from_checkpoint: None,
            base_layer: None,
            owner: caller.owner().cloned(),
            submitted_by: caller.actor(),
            has_sealed_secrets: admitted.has_secrets(),
            edition,
            authorship,
            follows: None,
            branch: None,
            task,
        };
        let source = RunSource::Submission { key, body: text, default_environment, params_digest };
        self.enqueue(admission_lock, &attempt, source, &admitted, events).await?;
        audit(&self.ledger, &caller, "submitted the run", id).await;
        Ok(id)
    }

    /// Returns the text of the team's default environment for the source, if it has put that in.
    async fn add_default_environment(&self, submission: &mut Submission) -> Result<Option<String>, ServiceError> {
        let Some(team) = &self.services.team else { return Ok(None) };
        let Some(text) = team.default_environment(&submission.source).await? else { return Ok(None) };
        submission.environment = serde_json::from_str(&text).context("cannot read the default environment")?;
        Ok(Some(text))
    }

    /// Checks that the submission can run, with its own secrets and the connections that are stored for `owner`.
    pub(super) async fn admit(
        &self,
        submission: Submission,
        own_secrets: Secrets,
        owner: Option<&Owner>,
        has_default_environment: bool,
    ) -> Result<AdmittedRun, ServiceError> {
        let mut secrets = own_secrets.clone();
        let connections = &self.services.connections;
        let provenance = connections.add_stored(owner, &submission, has_default_environment, &mut secrets).await?;
        let admin_project = stored_project_file(&self.ledger, &submission.source).await?;
        on_blocking_thread(move || {
            let program = zeroshot_agents::admit(&submission, &secrets)?;
            Ok(AdmittedRun { submission, program, own_secrets, secrets, provenance, admin_project })
        })
        .await
    }

    /// Stores a run, and hands it to the scheduler. Returns false if the run that it resumes can no longer be resumed.
    pub(super) async fn enqueue(
        self: &Arc<Self>,
        _admission: MutexGuard<'_, ()>,
        attempt: &Attempt,
        source: RunSource,
        admitted: &AdmittedRun,
        mut events: Batch,
    ) -> Result<bool, ServiceError> {
        let id = attempt.id();
        if self.ledger.run(id).await?.is_some() {
            return Err(ServiceError::IdInUse(id));
        }
        self.check_room()?;
        if self.must_wait_for_slot().await? {
            events.push(&Event::log(Level::Info, self.services.slot_notice()));
        }
        // The handle comes first, since a stored run that has none counts as finished.
        let handle = self.registry.add(RunHandle::new(id, Stop::new(&self.shutdown), events.head(), false));
        let storing = async {
            if attempt.has_sealed_secrets {
                self.services.secrets.seal(id, &admitted.own_secrets).await?;
            }
            self.ledger.insert(attempt, source, events).await
        };
        let stored = storing.await;
        if !matches!(stored, Ok(true)) {
            self.services.secrets.erase(id).await;
            self.registry.remove(&handle);
            return Ok(stored?);
        }
        let resumed_from = attempt.resumed_from.map(String::from);
        info!(%id, title = attempt.meta.title, repository = attempt.meta.source.repository, resumed_from, "admitted");
        self.enqueue_webhook(Some(id)).await;
        self.return_to_scheduler(&handle);
        Ok(true)
    }

    async fn must_wait_for_slot(&self) -> anyhow::Result<bool> {
        let slots = usize::from(self.services.max_runs);
        let unfinished = self.registry.len();
        if unfinished < slots {
            return Ok(false);
        }
        let waiting = usize::try_from(self.ledger.count_in_phase(Phase::Waiting).await?)?;
        Ok(unfinished.saturating_sub(waiting) >= slots)
    }

    pub(super) fn check_room(&self) -> anyhow::Result<()> {
        if self.services.closing.is_cancelled() {
            bail!("the server is stopping, and takes no new work");
        }
        if self.registry.len() >= MAX_UNFINISHED_RUNS {
            bail!("{MAX_UNFINISHED_RUNS} runs are unfinished; try again when some have ended");
        }
        Ok(())
    }
}

/// No key has a line feed, so nobody can name another owner's key.
pub fn owned_key(caller: &Caller, key: &str) -> String {
    match caller.owner() {
        Some(owner) => format!("{}\n{key}", owner.as_str()),
        None => key.to_owned(),
    }
}

fn repeat_of_params(first: &KeyedSubmission, digest: &str) -> Result<RunId, ServiceError> {
    if first.params_digest.as_deref() == Some(digest) { Ok(first.run) } else { Err(key_in_use(first.run)) }
}

fn key_in_use(run: RunId) -> ServiceError {
    ServiceError::Conflict(format!("this submission key belongs to run {run}, whose submission is different"))
}
