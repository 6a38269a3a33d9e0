//! Starts a run's container from the image of an earlier setup, or makes that image of the run's own.

use tracing::warn;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::{CacheKind, RunSpec, SetupImageUse, SourceFacts, WorkerRequest};

use super::Driver;
use super::cache::{describe_miss, describe_origin};
use crate::locks::Guard;
use crate::placement::{RunImage, SetupImage};
use crate::runs::machine::Interruption;
use crate::workspaces::caches::{CacheKey, HookContext, Lookup, SetupRecord, Setups};

const LABEL: &str = "Setup cache";

pub enum SetupPlan {
    Restore(SetupImage),
    Store {
        key: CacheKey,
        base: String,
        /// Runs that need the same image wait for this one's.
        build_lock: Option<Guard>,
    },
}

impl Driver {
    /// Returns the image for a new worker, or `None` for the operator's.
    pub(super) async fn choose_image(&mut self, spec: &RunSpec) -> Result<Option<RunImage>, Interruption> {
        let caches = self.services.workspaces.caches.clone();
        let setups = caches.setups.as_ref().filter(|setups| !setups.max_age.is_zero());
        let Some(setups) = setups.filter(|_| spec.environment.setup.is_some()) else { return Ok(None) };
        let handle = self.handle.clone();
        let closing = self.services.closing.clone();
        let planned = tokio::select! {
            biased;
            () = closing.cancelled() => return Err(Interruption::ServerStopping),
            planned = handle.stop.unless_stopped(self.plan_setup(setups, spec)) => planned?,
        };
        self.setup_plan = planned.unwrap_or_else(|error| {
            self.log(Level::Warn, format!("{LABEL}: not used: {error:#}"));
            None
        });
        Ok(self.setup_plan.as_ref().map(|plan| match plan {
            SetupPlan::Restore(image) => RunImage { id: image.id.clone(), purpose: SetupImageUse::Restore },
            SetupPlan::Store { base, .. } => RunImage { id: base.clone(), purpose: SetupImageUse::Store },
        }))
    }

    async fn plan_setup(&mut self, setups: &Setups, spec: &RunSpec) -> anyhow::Result<Option<SetupPlan>> {
        let services = self.services.clone();
        let vault = services.vault.get().await?;
        let base = setups.images.base().await?;
        let source = SourceFacts::default();
        let owner = self.sole_user_of_cache(CacheKind::Setup, &source);
        let hook = HookContext { kind: CacheKind::Setup, spec, install: None, image: &base, source, owner };
        let mut lookup = Lookup::new(hook, vault)?;
        lookup.depend_on("a setting of the server", &setups.images.server_settings, vault);
        // Setup's home has the first, and `$ZEROSHOT_CONTEXT` shows the second.
        lookup.depend_on("the Git identity", &serde_json::to_string(&spec.authorship.identity)?, vault);
        lookup.depend_on("the context", &spec.context.is_empty().to_string(), vault);

        let obstacle = if self.journal.state().graph_started {
            Some("its files are restored before its setup")
        } else if services.workspaces.caches.is_short_of_room().await {
            Some("the disk is short of room")
        } else {
            None
        };
        let mut found = setups.find(&lookup).await?;
        let mut build_lock = None;
        if found.is_err() && obstacle.is_none() {
            let notice = "Waiting for another run's setup, whose result this one can use";
            build_lock = setups.builds.claim(&lookup.key, self.log_and_commit(Level::Info, notice)).await;
            found = setups.find(&lookup).await?;
        }
        let (note, plan) = match found {
            Ok(setup) => {
                let note = format!("hit, from {}", describe_origin(setup.record.made_by, setup.age()));
                (note, Some(SetupPlan::Restore(setup.image)))
            }
            Err(reason) => {
                let plan = obstacle.is_none().then_some(SetupPlan::Store { key: lookup.key, base, build_lock });
                (describe_miss(&reason, obstacle), plan)
            }
        };
        self.log(Level::Info, format!("{LABEL}: {note}"));
        Ok(plan)
    }

    /// For a run whose container or setup has failed. Removes the cached image that it had, and returns whether it had one.
    pub(super) async fn give_up_setup_image(&mut self, cause: &str) -> bool {
        let Some(SetupPlan::Restore(image)) = self.setup_plan.take() else { return false };
        self.log(Level::Warn, format!("{LABEL}: the image is removed, since it cannot be used: {cause}"));
        if let Some(setups) = &self.services.workspaces.caches.setups
            && let Err(error) = setups.images.remove(&image).await
        {
            warn!("{error:#}");
        }
        true
    }

    /// For a setup that has just succeeded. The worker has no process, and gets no step until this returns.
    pub(super) async fn store_setup_image(&mut self) -> Result<(), Interruption> {
        let Some(SetupPlan::Store { key, base, build_lock: _build_lock }) = self.setup_plan.take() else {
            return Ok(());
        };
        let workspaces = self.services.workspaces.clone();
        let Some(setups) = &workspaces.caches.setups else { return Ok(()) };
        let handle = self.handle.clone();
        let folder = workspaces.folder_of(&self.attempt);
        let record = SetupRecord { key, made_by: self.attempt.id() };
        let storing = async {
            self.ask_worker::<()>(WorkerRequest::CheckSetupImage).await?;
            self.log_and_commit(Level::Info, format!("{LABEL}: making an image of the result")).await;
            setups.store(&folder, &base, &record).await
        };
        let stored = handle.stop.unless_stopped(storing).await?;
        setups.builds.note_outcome(record.key, stored.is_ok());
        self.log_storing(LABEL, stored.as_ref().copied());
        Ok(())
    }
}
