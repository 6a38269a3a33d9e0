//! Builds a run's machine from the ledger, and finds what an earlier server has left of its worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};
use zeroshot_graph::Program;
use zeroshot_protocol::event::{Failure, Reason};
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::RunSpec;
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::submission::{InvalidSubmission, Submission};

use super::Driver;
use crate::config::Origin;
use crate::error::ServiceError;
use crate::placement::LaunchSpec;
use crate::runs::Services;
use crate::runs::machine::{GraphProgress, Input, Interruption, Machine, RunConfig};
use crate::runs::registry::DriverState;
use crate::store::{Attempt, Ledger, Phase, Selection, StoredRun};
use crate::team::Provenance;

const READ_RETRY: Duration = Duration::from_secs(5);

pub struct Loaded {
    pub submission: Arc<Submission>,
    pub program: Program,
    pub has_default_environment: bool,
    /// Made when it is first needed, and again for a new token. A worker that is taken over has its secrets already.
    spec: Option<RunSpec>,
    /// Where the spec's connections came from.
    pub provenance: Provenance,
}

/// `None` if the run has finished. Nothing can be done for a run that cannot be read, so this keeps trying.
pub async fn read_run(ledger: &Ledger, id: RunId) -> Option<StoredRun> {
    loop {
        match ledger.run(id).await {
            Ok(run) => return run.filter(|run| run.state.result.is_none()),
            Err(error) => error!("cannot read the run: {error:#}"),
        }
        tokio::time::sleep(READ_RETRY).await;
    }
}

impl Driver {
    /// Also returns the machine's first input.
    pub(super) async fn load(&mut self, run: &StoredRun) -> Result<(Machine, Input), Failure> {
        let machine = self.build_machine(run).await.map_err(cannot_go_on)?;
        let input = if Phase::of(&run.state) == Phase::Active && !run.state.is_suspended {
            self.rejoin(run.last_report).await
        } else {
            self.remove_leftovers().await;
            self.handle.stop.check().map_or_else(Input::Interrupted, |()| Input::Continue)
        };
        Ok((machine, input))
    }

    async fn build_machine(&mut self, run: &StoredRun) -> anyhow::Result<Machine> {
        let stored = self.ledger.submission_of(run).await?;
        let has_default_environment = stored.has_default_environment();
        let admitting = spawn_blocking(move || {
            let submission = stored.parse()?;
            let program = zeroshot_graph::admit(&submission.graph, &submission.initial_input, &submission.runtime)?;
            anyhow::Ok((Arc::new(submission), program))
        });
        let (submission, program) = admitting.await??;
        self.loaded = Some(Loaded {
            submission: submission.clone(),
            program: program.clone(),
            has_default_environment,
            spec: None,
            provenance: Provenance::default(),
        });

        let mut progress = GraphProgress::new(program);
        let mut events = self.ledger.reader(run.number, Selection::Lifecycle);
        while let Some(page) = events.next_page().await? {
            for stored in page {
                progress.replay(stored.event)?;
            }
        }
        progress.finish_replay();
        let config = RunConfig {
            id: run.attempt.id(),
            chain: run.attempt.chain,
            page_url: run.attempt.page_url(),
            is_page_public: Origin::parse(&run.attempt.origin).is_some_and(|origin| !origin.is_loopback()),
            submission,
            base_layer: run.attempt.base_layer.clone(),
            time_limits: self.services.time_limits,
            uses_mirror: self.services.workspaces.mirrors.are_kept(),
            uses_caches: self.services.workspaces.caches.options.are_on(),
        };
        Ok(Machine::new(config, progress, run.wake_at))
    }

    async fn rejoin(&mut self, last_report: u64) -> Input {
        let launch = LaunchSpec { run: Some(self.attempt.id()), ..self.services.workspaces.launch_spec(&self.attempt) };
        match self.services.placement.rejoin(launch, last_report, self.handle.stop.token()).await {
            Ok(worker) => {
                info!("taken over");
                self.worker = Some(worker);
                self.handle.may_have_leftovers.store(false, Relaxed);
                self.handle.driver.send_replace(DriverState::Detachable);
                Input::WorkerRejoined
            }
            Err(error) => match self.handle.stop.check() {
                Err(forced @ Interruption::Failed(_)) => Input::Interrupted(forced),
                _ => Input::Interrupted(Interruption::WorkerLost(format!("{error:#}"))),
            },
        }
    }

    /// For a run whose folder holds no work: it has not started, or is suspended.
    async fn remove_leftovers(&mut self) {
        if !self.handle.may_have_leftovers.load(Relaxed) {
            return;
        }
        match self.clear_and_remove_folder().await {
            Ok(()) => self.handle.may_have_leftovers.store(false, Relaxed),
            Err(error) => warn!("the run's old folder stays for now: {error:#}"),
        }
    }

    pub(super) async fn clear_and_remove_folder(&mut self) -> anyhow::Result<()> {
        let folder = self.services.workspaces.folder_of(&self.attempt);
        self.services.placement.clear(&folder).await?;
        self.services.placement.remove(&folder).await
    }

    pub(super) fn loaded(&self) -> Result<&Loaded, Failure> {
        self.loaded.as_ref().context("it could not be loaded").map_err(cannot_go_on)
    }

    /// What a worker needs of the run, its secrets included.
    pub(super) async fn spec(&mut self) -> Result<RunSpec, Failure> {
        self.try_spec().await.map_err(cannot_go_on)
    }

    pub(super) async fn try_spec(&mut self) -> anyhow::Result<RunSpec> {
        let loaded = self.loaded.as_ref().context("it could not be loaded")?;
        if let Some(spec) = loaded.spec.as_ref().filter(|_| !loaded.provenance.is_due_for_renewal()) {
            return Ok(spec.clone());
        }
        let (spec, provenance) = loaded.build_spec(&self.services, &self.attempt).await?;
        if let Some(loaded) = &mut self.loaded {
            loaded.spec = Some(spec.clone());
            loaded.provenance = provenance;
        }
        Ok(spec)
    }
}

impl Loaded {
    /// Without a spec, as after a takeover, it is not known yet where the token came from.
    pub fn may_have_expiring_token(&self) -> bool {
        let is_on_github = self.submission.source.project().is_some_and(|project| project.kind == ForgeKind::GitHub);
        is_on_github && (self.spec.is_none() || self.provenance.has_expiring_token())
    }

    async fn build_spec(&self, services: &Services, attempt: &Attempt) -> anyhow::Result<(RunSpec, Provenance)> {
        let Self { submission, program, has_default_environment, .. } = self;
        let id = attempt.id();
        let mut secrets = Secrets::default();
        if attempt.has_sealed_secrets {
            secrets = services.secrets.unseal(id).await?;
        }
        let owner = attempt.owner.as_ref();
        let provenance =
            services.connections.add_stored(owner, submission, *has_default_environment, &mut secrets).await?;
        // A stored connection may have been deleted since the run was admitted.
        let needed = zeroshot_agents::needed_connections(submission);
        secrets
            .check(&needed, &attempt.connections)
            .map_err(InvalidSubmission::Connections)
            .map_err(ServiceError::from)?;
        let spec = RunSpec {
            source: submission.source.clone(),
            environment: submission.environment.clone(),
            secrets,
            delivery_connections: submission.delivery_connections(),
            comment_destination: submission.comment_destination(program).transpose()?,
            context: submission.context()?,
            authorship: attempt.authorship.clone(),
            conversation_key: Some(services.secrets.conversation_key(id).await?),
            branch: attempt.branch.clone(),
            task: attempt.task.clone(),
        };
        Ok((spec, provenance))
    }
}

/// Such a run can be resumed, which brings new secrets and checks the graph again.
pub fn cannot_go_on(error: anyhow::Error) -> Failure {
    Reason::RuntimeLost.because(format!("The server cannot go on with the run: {error:#}"))
}
