//! The parts of a run's preparation that concern what runs share: the setup lock and the ports.

use zeroshot_protocol::event::Level;

use super::Driver;
use crate::runs::machine::{ControlStep, Input, Interruption};
use crate::runs::ports::{PortWait, Registration};

impl Driver {
    pub(super) async fn prepare(&mut self, step: ControlStep) -> Result<Input, Interruption> {
        match step {
            ControlStep::LockSetup => self.lock_setup().await?,
            ControlStep::UnlockSetup => self.setup_lock = None,
            ControlStep::StoreSetupImage => self.store_setup_image().await?,
            ControlStep::AwaitMirrorFetch { budget } => return self.await_mirror_fetch(budget).await,
            ControlStep::ReleaseMirror => self.release_mirror().await,
            ControlStep::OpenCache { kind, install } => return self.open_cache(kind, install).await,
            ControlStep::CloseCache => self.close_cache().await?,
            ControlStep::ClaimPorts => return self.claim_ports().await,
            ControlStep::CheckPorts => {
                if let Some(ports) = &self.ports
                    && let Err(reason) = self.handle.stop.unless_stopped(ports.finish_start()).await?
                {
                    return Ok(Input::PortTaken(reason));
                }
            }
        }
        Ok(Input::Continue)
    }

    async fn lock_setup(&mut self) -> Result<(), Interruption> {
        let Some(lock) = self.services.setup_lock.clone() else { return Ok(()) };
        self.setup_lock = lock.clone().try_lock_owned().ok();
        if self.setup_lock.is_none() {
            self.log_and_commit(Level::Info, "Waiting for another run's setup to finish").await;
            self.setup_lock = Some(self.handle.stop.unless_stopped(lock.lock_owned()).await?);
        }
        Ok(())
    }

    /// Waits while a neighbour listens on a port that the run's startup may need. The run holds no slot meanwhile, or
    /// one project's runs could take them all.
    pub(super) async fn wait_for_ports(&mut self) -> Result<(), Interruption> {
        self.register_ports()?;
        let mut announced = None;
        while let Some(ports) = &self.ports
            && let Some(what) = ports.long_wait().await
        {
            self.slot = None;
            self.pause_for_ports(what, &mut announced).await?;
        }
        Ok(())
    }

    async fn claim_ports(&mut self) -> Result<Input, Interruption> {
        self.register_ports()?;
        let mut announced = None;
        while let Some(ports) = &self.ports
            && let Err(wait) = ports.try_to_start().await
        {
            match wait {
                PortWait::Long(what) => return Ok(Input::PortTaken(format!("Startup must wait for {what}"))),
                PortWait::Short(what) => self.pause_for_ports(what, &mut announced).await?,
            }
        }
        Ok(Input::Continue)
    }

    fn register_ports(&mut self) -> Result<(), Interruption> {
        let submission = self.loaded()?.submission.clone();
        if let Some(ports) = &self.services.ports
            && self.ports.is_none()
            && submission.environment.startup.is_some()
        {
            let project = submission.source.identity();
            let folder = self.services.workspaces.folder_of(&self.attempt);
            self.ports = Some(ports.register(self.attempt.id(), project, folder, &submission.environment));
        }
        Ok(())
    }

    async fn pause_for_ports(&mut self, what: String, announced: &mut Option<String>) -> Result<(), Interruption> {
        if announced.as_ref() != Some(&what) {
            self.log_and_commit(Level::Info, format!("Waiting for {what}: runs share this machine's network")).await;
        }
        *announced = Some(what);
        self.handle.stop.unless_stopped(Registration::pause()).await
    }
}
