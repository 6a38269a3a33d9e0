//! The scripts that prepare a run: setup, install and startup.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::{Failure, Level, Origin};
use zeroshot_protocol::link::{CacheKind, CacheUse, SetupImageUse, StepError};

use crate::cache::{
    BeforeSetup, Downloads, Installed, Listing, has_files_beside_workspace, installed_in_workspace, record_installed,
};
use crate::downloads;
use crate::folder::{allow_traversal, hand_over};
use crate::home::Homes;
use crate::output::Excerpt;
use crate::process::{Account, Process, Program, within};
use crate::run::{Logger, Run, Variables, blocking};
use crate::script::{self, Output};
use crate::workspace::Workspace;

/// What a hook's step has to work with.
pub struct Hooks<'a> {
    pub run: &'a Run,
    pub homes: &'a Homes<'a>,
    pub workspace: &'a Workspace<'a>,
    pub cache: CacheUse,
    pub budget: Duration,
    pub stop: CancellationToken,
}

impl<'a> Hooks<'a> {
    /// Runs the setup hook as the worker's own user, which is root if the server is root. Nothing that the hook starts
    /// outlives it.
    pub async fn setup(self) -> Result<(), StepError> {
        let Self { run, homes, ref stop, .. } = self;
        if tokio::fs::try_exists(run.folder.workspace()).await? {
            discard_tools(run).await?;
        }
        if run.settings.setup_image == Some(SetupImageUse::Restore) {
            self.workspace.cache.unpack_setup().await?;
        } else {
            self.run_setup_script().await?;
        }

        let folder = run.folder.clone();
        let user = run.user;
        blocking(move || {
            // An archive that is unpacked here can bring an owner and a mode for the folder itself.
            allow_traversal(folder.path(), user)?;
            if let Some(user) = user {
                hand_over(&folder.tools(), user)?;
            }
            Ok(())
        })
        .await?;
        homes.adopt_identity(&run.folder.setup_home(), None, stop).await;
        homes.share_setups_tools().await?;
        if run.sandbox.is_some() {
            // The next sandbox will have the workspace, which may not exist yet.
            run.forkserver.close().await;
        }
        Ok(())
    }

    async fn run_setup_script(&self) -> Result<(), StepError> {
        let Self { run, homes, workspace, ref stop, .. } = *self;
        let home = homes.for_setup().await?;
        let mut before = None;
        if run.settings.setup_image == Some(SetupImageUse::Store) {
            let folder = run.folder.clone();
            before = Some(blocking(move || BeforeSetup::now(&folder)).await);
        }
        let earlier_downloads = self.restore_downloads(CacheKind::Setup, &home).await?;
        let program = self.setup_program(&home).await?;
        let hook = Hook::run(run, "setup", Origin::Setup, &program, self.budget, stop).await?;
        hook.finish().await;
        if let Some(before) = before {
            workspace.cache.pack_setup(before, stop).await;
        }
        self.pack_downloads(CacheKind::Setup, &home, earlier_downloads).await;
        Ok(())
    }

    async fn setup_program(&self, home: &Path) -> anyhow::Result<Program> {
        let run = self.run;
        let tmp = run.tmp.clone();
        let account = blocking(move || Ok(Account::of(None, &tmp))).await?;
        let mut script = normalize(run.spec.environment.setup.as_deref());
        if run.user.is_some() && blocking(|| Ok(dpkg_was_interrupted())).await? {
            run.note(Level::Info, "An earlier setup was stopped while it installed packages; finishing that first")
                .await;
            // On the script's first line, so that Bash's line numbers stay right.
            script.insert_str(0, "DEBIAN_FRONTEND=noninteractive dpkg --configure -a || true; ");
        }
        let mut variables = run.variables_of(&account, home);
        // Outside a container, what apt has installed stays on the machine.
        if self.workspace.remote.is_some() && self.cache.is_on() {
            let home = home.to_owned();
            let settings = blocking(move || Ok(downloads::configure_apt(&home)?)).await?;
            variables.entry("APT_CONFIG".to_owned()).or_insert(settings.display().to_string());
        }
        // A confined run may not write its own folder, whose links and subfolders the server trusts.
        let folder = if run.sandbox.is_some() { home } else { run.folder.path() };
        let mut program = bash_with_secrets(run, &script, variables, folder.to_owned());
        program.variables.insert("PATH".to_owned(), run.path() + ":/usr/local/sbin:/usr/sbin:/sbin");
        program.user = None;
        program.may_gain_privileges = true;
        Ok(program)
    }

    /// Runs the project's install script as the run's user, unless the cache has its files. Nothing that the script
    /// starts outlives it.
    pub async fn install(self, script: &str) -> Result<(), StepError> {
        let Self { run, homes, workspace, .. } = self;
        let home = homes.for_startup().await?;
        let fingerprint = self.cache.fingerprint.clone();
        let label = CacheKind::Install.label();
        let installed = installed_in_workspace(run).await?;
        let is_installed = !fingerprint.is_empty() && installed.fingerprint == fingerprint;
        // A restored workspace keeps its own dependencies, so an entry for others is of no use to it.
        let is_outdated = workspace.is_restored() && !is_installed;
        if is_outdated && self.cache.offer.is_some() {
            run.note(Level::Info, &format!("{label}: miss, since the workspace has the files of another install"))
                .await;
        }
        let is_hit = !is_outdated && self.restore(CacheKind::Install).await?;
        if !is_hit && is_installed && installed.is_self_contained {
            run.note(Level::Info, "The workspace has all that its install made, so that does not run again").await;
        } else if !is_hit {
            // A script that fails half way leaves the files of no install.
            record_installed(run, &Installed::default()).await?;
            self.run_install_script(script, &home).await?;
        }
        let is_self_contained = !has_files_beside_workspace(run).await;
        record_installed(run, &Installed { fingerprint, is_self_contained }).await?;
        Ok(homes.share_downloads().await?)
    }

    async fn run_install_script(&self, script: &str, home: &Path) -> Result<(), StepError> {
        let Self { run, workspace, ref stop, .. } = *self;
        let before = if self.may_store() { Some(Listing::of(run).await) } else { None };
        let program = bash_with_secrets(run, script, run.variables(home), run.folder.workspace());
        let hook = Hook::run(run, "install", Origin::Install, &program, self.budget, stop).await?;
        hook.finish().await;
        if let Some(before) = before {
            let outputs = async { before?.outputs_since(run, stop).await };
            workspace.cache.pack(CacheKind::Install, outputs.await, stop).await;
        }
        workspace.record_filtered_files(stop).await;
        Ok(())
    }

    /// Runs the startup hook as the run's user. The services that it leaves running live until `stop` is cancelled.
    pub async fn startup(self) -> Result<Hook<'a>, StepError> {
        let Self { run, homes, workspace, ref stop, .. } = self;
        let home = homes.for_startup().await?;
        let earlier_downloads = self.restore_downloads(CacheKind::Startup, &home).await?;
        let script = normalize(run.spec.environment.startup.as_deref());
        let program = bash_with_secrets(run, &script, run.variables(&home), run.folder.workspace());

        let mut hook = Hook::run(run, "startup", Origin::Startup, &program, self.budget, stop).await?;
        hook.output.catch_up().await;
        homes.adopt_identity(&home, run.user, stop).await;
        hook.output.log.note(Level::Debug, "Environment startup completed").await;
        self.pack_downloads(CacheKind::Startup, &home, earlier_downloads).await;
        homes.share_downloads().await?;
        workspace.record_filtered_files(stop).await;
        Ok(hook)
    }

    /// Control never asks to store what follows an agent's work. The worker does not rely on that.
    fn may_store(&self) -> bool {
        self.cache.may_store && !self.workspace.is_restored()
    }

    /// Returns whether the cache had the hook's files.
    async fn restore(&self, kind: CacheKind) -> anyhow::Result<bool> {
        let Some(offer) = self.cache.offer.clone() else { return Ok(false) };
        self.workspace.cache.restore(kind, offer, self.workspace.is_restored(), &self.stop).await
    }

    /// Returns what the home then has, if further downloads are to be stored.
    async fn restore_downloads(&self, kind: CacheKind, home: &Path) -> anyhow::Result<Option<Downloads>> {
        self.restore(kind).await?;
        Ok(if self.may_store() { Downloads::in_home(self.run, home).await.ok() } else { None })
    }

    async fn pack_downloads(&self, kind: CacheKind, home: &Path, earlier: Option<Downloads>) {
        let Some(earlier) = earlier else { return };
        match Downloads::in_home(self.run, home).await {
            Ok(now) if !now.have_grown_since(&earlier) => {}
            now => self.workspace.cache.pack(kind, now.map(|now| now.folders), &self.stop).await,
        }
    }
}

/// For a setup that follows a restore. The workspace's Git filters have run by then, and may have written to the tools
/// folder, which comes first on setup's `PATH`. Setup has more rights than they do.
async fn discard_tools(run: &Run) -> anyhow::Result<()> {
    // A sandbox has the old folder mounted.
    run.forkserver.close().await;
    let folder = run.folder.clone();
    let user = run.user;
    blocking(move || folder.reset_tools(user)).await
}

/// After an interrupted dpkg, apt refuses to work, for every run.
fn dpkg_was_interrupted() -> bool {
    std::fs::read_dir("/var/lib/dpkg/updates").is_ok_and(|mut journal| journal.next().is_some())
}

/// The script without a byte order mark or CRLF line ends.
fn normalize(script: Option<&str>) -> String {
    script.unwrap_or_default().trim_start_matches('\u{feff}').trim_end_matches('\r').replace("\r\n", "\n")
}

fn bash_with_secrets(run: &Run, script: &str, mut variables: Variables, folder: PathBuf) -> Program {
    for (key, names) in run.spec.environment.connections.iter() {
        for name in names.iter() {
            if let Some(value) = run.spec.secrets.field(key, name.as_str()) {
                variables.insert(name.to_string(), value.to_owned());
            }
        }
    }
    script::bash(run, script, variables, folder)
}

/// A hook whose script has succeeded, with whatever it left running.
pub struct Hook<'a> {
    name: &'static str,
    process: Process,
    output: Output<'a, Excerpt>,
    stop: CancellationToken,
}

impl<'a> Hook<'a> {
    async fn run(
        run: &'a Run,
        name: &'static str,
        origin: Origin,
        program: &Program,
        budget: Duration,
        stop: &CancellationToken,
    ) -> Result<Self, StepError> {
        let mut log = Logger::new(run, origin, None);
        log.note(Level::Debug, &format!("Environment {name} started")).await;
        let (process, output) = Output::start(run, program, log, stop).await?;
        let mut hook = Self { name, process, output, stop: stop.clone() };

        let (exit, out_of_time) = within(budget, stop, hook.output.log_until(hook.process.exit())).await;
        let problem = match exit {
            Ok(status) if status.success() && !stop.is_cancelled() => return Ok(hook),
            Ok(status) => status.to_string(),
            Err(error) => format!("{error:#}"),
        };
        let last_lines = hook.stop().await.excerpt.labelled(Failure::LAST_LINES);
        if out_of_time {
            return Err(StepError::OutOfTime { last_lines });
        }
        Err(anyhow!("Environment {name} failed: {problem}{last_lines}").into())
    }

    /// Ends whatever the script has left running.
    async fn finish(self) {
        let name = self.name;
        let left = self.process.left_running.clone();
        let mut log = self.stop().await.log;
        if !left.is_empty() {
            let names = Vec::from_iter(left).join(", ");
            log.note(
                Level::Warn,
                &format!("What {name} left running ends with it: {names}. Start services in startup"),
            )
            .await;
        }
        log.note(Level::Debug, &format!("Environment {name} completed")).await;
    }

    /// Logs what the services print until the run ends.
    pub async fn follow(mut self) {
        self.output.log_until(self.stop.cancelled()).await;
        self.stop().await;
    }

    async fn stop(self) -> Output<'a, Excerpt> {
        self.output.finish(self.process).await
    }
}
