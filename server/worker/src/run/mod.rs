//! What every part of a worker shares: its configuration, the run's folder, its redactor and the outbox for reports.

mod logger;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
pub use zeroshot_agents::Variables;
use zeroshot_protocol::event::{Completion, Level, Origin};
use zeroshot_protocol::forge::Project;
use zeroshot_protocol::link::{Report, RunSpec, Settings, WorkerConfig};
use zeroshot_protocol::secrets::Secret;
use zeroshot_protocol::text::abridge;

pub use self::logger::Logger;
use crate::downloads;
use crate::folder::{RunFolder, create_private};
use crate::limits::Limits;
use crate::link::Outbox;
use crate::output::{Confidential, Redactor, SHORTEST_SECRET};
use crate::process::forkserver::Forkserver;
use crate::process::{Account, Input, Process, Program, User};
use crate::proxy::Models;
use crate::sandbox::Sandbox;

const MAX_CAUSE_BYTES: usize = 4000;

pub struct Run {
    /// As the run sees it, which may be at the fixed path.
    pub folder: RunFolder,
    pub folder_in_storage: RunFolder,
    /// The parent of the run's temporary folders.
    pub tmp: PathBuf,
    pub user: Option<User>,
    pub account: Account,
    pub spec: RunSpec,
    pub settings: Settings,
    pub redactor: Redactor,
    /// Masks only credentials. A setting, or a password such as `postgres`, must neither cut holes in an answer,
    /// which instructs the next agent, nor keep a file from being published.
    pub answer_redactor: Arc<Redactor>,
    pub limits: Option<Limits>,
    pub models: Arc<Models>,
    pub outbox: Outbox,
    pub sandbox: Option<Sandbox>,
    /// Runs in the sandbox, if there is one.
    pub forkserver: Forkserver,
    /// Runs outside the sandbox.
    pub trusted_forkserver: Forkserver,
    /// Set once a hook has downloaded crates. Cargo builds them again if it finds them at another path.
    pub cargo_home: OnceLock<PathBuf>,
    /// Whether the checkout has gone on without a submodule or LFS content.
    pub lacks_source_files: AtomicBool,
    /// Has replaced the spec's token for the source's forge.
    renewed_token: Mutex<Option<Secret>>,
}

impl Run {
    /// `unconfined` is a fork server without a sandbox.
    pub async fn open(config: WorkerConfig, outbox: Outbox, unconfined: Forkserver) -> anyhow::Result<Self> {
        let WorkerConfig { folder, fixed_path, user, spec, mut settings, .. } = config;
        let path_in_storage = fixed_path.is_some().then(|| folder.clone());
        let folder_in_storage = RunFolder::new(folder.clone());
        let folder = RunFolder::new(fixed_path.unwrap_or(folder));
        let tmp = {
            let folder = folder.clone();
            blocking(move || folder.create(user)).await.context("cannot create the run's folders")?
        };
        if let Some(host) = &settings.docker_host {
            let host = crate::docker::forward(host, &tmp, user).context("cannot give the run its Docker endpoint")?;
            settings.variables.insert("DOCKER_HOST".to_owned(), host);
        }
        let limits = settings.memory_limit.clone().map(Limits::watch);
        let account = {
            let tmp = tmp.clone();
            blocking(move || Ok(Account::of(user, &tmp))).await?
        };
        let models = Arc::new(Models::new(&settings));
        let mut confidential = Confidential::of(&spec.secrets, &settings.network);
        confidential.add_short_lived(&models.token_prefix);
        let mut sandbox =
            settings.confinement.clone().map(|confinement| Sandbox::new(confinement, &settings.path, &folder, &tmp));
        if let Some(sandbox) = &mut sandbox {
            sandbox.path_in_storage = path_in_storage;
        }
        let (forkserver, trusted_forkserver) = match &sandbox {
            Some(sandbox) => (Forkserver::new(Some(sandbox.clone())), unconfined),
            None => (unconfined, Forkserver::new(None)),
        };
        let run = Self {
            redactor: confidential.log_redactor()?,
            answer_redactor: Arc::new(confidential.credential_redactor()?),
            forkserver,
            trusted_forkserver,
            cargo_home: OnceLock::new(),
            lacks_source_files: AtomicBool::new(false),
            renewed_token: Mutex::default(),
            sandbox,
            folder,
            folder_in_storage,
            tmp,
            user,
            account,
            spec,
            settings,
            limits,
            models,
            outbox,
        };
        for name in confidential.unmasked() {
            run.note(Level::Warn, &format!("{name} is shorter than {SHORTEST_SECRET} bytes, so it is not masked"))
                .await;
        }
        Ok(run)
    }

    pub fn use_token(&self, token: Secret) {
        *self.renewed_token.lock().unwrap_or_else(PoisonError::into_inner) = Some(token);
    }

    pub fn token_for(&self, project: &Project) -> Option<String> {
        let renewed = self.renewed_token.lock().unwrap_or_else(PoisonError::into_inner);
        let token = self.spec.token_for(project)?;
        Some(renewed.as_ref().map_or(token, Secret::expose).to_owned())
    }

    pub async fn report(&self, report: Report) {
        let report = match &self.limits {
            Some(limits) => limits.explain(report),
            None => report,
        };
        self.outbox.send(&report).await;
    }

    /// Masks and shortens the cause of a failure. An execution without a completion was cancelled.
    pub async fn report_end(&self, execution: u64, completion: Option<Completion>) {
        let Some(mut completion) = completion else { return self.report(Report::Cancelled { execution }).await };
        if let Completion::Failure { cause, .. } = &mut completion {
            let masked = self.redactor.mask(cause);
            *cause = abridge(&masked, MAX_CAUSE_BYTES).into_owned();
        }
        self.report(Report::Ended { execution, completion }).await;
    }

    /// Logs each limit that the run meets, and never returns. An agent may survive the death of its compiler, and only
    /// the log can then say what happened.
    pub async fn log_limits_met(&self) {
        let Some(limits) = &self.limits else { return std::future::pending().await };
        loop {
            limits.next_check().await;
            for notice in limits.new_notices() {
                self.note(Level::Warn, notice).await;
            }
        }
    }

    /// Logs a line of our own about the whole run, unless it is empty.
    pub async fn note(&self, level: Level, text: &str) {
        Logger::new(self, Origin::Server, None).note(level, text).await;
    }

    /// Starts a program under a reaper. See [`Process::start`].
    pub async fn start(
        &self,
        program: &Program,
        stdout: OwnedFd,
        stderr: OwnedFd,
        stop: &CancellationToken,
    ) -> anyhow::Result<Process> {
        let leaves_sandbox = program.is_trusted && self.sandbox.is_some();
        let forkserver = if leaves_sandbox { &self.trusted_forkserver } else { &self.forkserver };
        // The programs that we run for ourselves get no `USER`, and need no account either.
        let needs_account = program.user == self.user && program.variables.contains_key("USER");
        Process::start(forkserver, program, needs_account.then_some(&self.account), stdout, stderr, stop).await
    }

    /// A program that we run for ourselves in the workspace. It gets nothing from the run's own environment.
    pub fn tool(&self, name: &str, arguments: &[&str], home: &Path) -> Program {
        let mut variables = self.base_variables(home);
        variables.insert("GIT_CONFIG_NOSYSTEM".to_owned(), "1".to_owned());
        Program {
            name: name.to_owned(),
            arguments: arguments.iter().copied().map(String::from).collect(),
            variables,
            folder: self.folder.workspace(),
            user: self.user,
            may_gain_privileges: false,
            is_trusted: false,
            input: Input::NONE,
        }
    }

    fn base_variables(&self, home: &Path) -> Variables {
        let mut variables = self.settings.network.clone();
        variables.extend([
            ("HOME".to_owned(), home.display().to_string()),
            ("LANG".to_owned(), "C.UTF-8".to_owned()),
            ("PATH".to_owned(), self.settings.path.clone()),
            ("ZEROSHOT_TOOLS".to_owned(), self.folder.tools().display().to_string()),
        ]);
        variables
    }

    /// What hooks and agents get, before their secrets.
    pub fn variables(&self, home: &Path) -> Variables {
        self.variables_of(&self.account, home)
    }

    pub fn variables_of(&self, account: &Account, home: &Path) -> Variables {
        let mut variables = downloads::variables(home);
        if let Some(cargo_home) = self.cargo_home.get() {
            variables.insert("CARGO_HOME".to_owned(), cargo_home.display().to_string());
        }
        variables.extend(self.settings.variables.clone());
        variables.extend(["USER", "LOGNAME"].map(|name| (name.to_owned(), account.name.clone())));
        variables.extend(self.base_variables(home));
        variables.insert("PATH".to_owned(), self.path());
        if !self.spec.context.is_empty() {
            variables.insert("ZEROSHOT_CONTEXT".to_owned(), self.folder.context().display().to_string());
        }
        variables.extend(self.spec.environment.variables.iter().map(|(name, value)| (name.to_string(), value.clone())));
        variables
    }

    /// What a hook could have left in its files. `None` if hooks get no secrets.
    pub fn hook_credentials(&self) -> Option<Arc<Redactor>> {
        self.spec.environment.connections.iter().next().map(|_| self.answer_redactor.clone())
    }

    pub fn path(&self) -> String {
        format!("{}/bin:{}", self.folder.tools().display(), self.settings.path)
    }

    /// Runs file work on a thread of its own, which has the rights of the run's user to files and no others.
    pub async fn as_user<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let user = self.user;
        let sandbox = self.sandbox.clone();
        let (sender, outcome) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().spawn(move || {
            if let Some(user) = user {
                nix::unistd::setfsgid(user.gid.into());
                nix::unistd::setfsuid(user.uid.into());
            }
            let restricted = sandbox.as_ref().map_or(Ok(()), Sandbox::restrict_thread);
            let _ = sender.send(restricted.and_then(|()| work()));
        })?;
        outcome.await?
    }

    /// Makes a folder that only `owner` can enter. It fails if anything is at `path` already.
    pub async fn private_folder(&self, path: PathBuf, owner: Option<User>) -> anyhow::Result<PathBuf> {
        blocking(move || create_private(&path, owner).map(|()| path)).await
    }
}

/// Runs file work off the runtime's one thread.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
