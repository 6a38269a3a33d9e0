//! A run's worker: the process that prepares its workspace and drives its agents, as control commands.
//!
//! It knows one run and no database. It is either control's child, with one end of the link as its standard input, or
//! lives in a container or a pod, and dials control.
//!
//! The functions at the top level are the entry points of the hidden subcommands. [`host`] has all else that control
//! uses.

mod agent;
mod cache;
mod checkout;
mod checks;
mod commands;
mod delivery;
mod dialer;
mod differ;
mod digest;
mod docker;
mod downloads;
mod empty_repository;
mod file_times;
mod fixed_path;
mod folder;
mod git;
mod home;
mod hook;
pub mod host;
mod init;
mod lfs;
mod limits;
mod link;
mod lookup;
mod memory_file;
mod mirror_pack;
mod output;
mod process;
mod project_file;
mod proxy;
mod refs;
mod routes;
mod run;
mod sandbox;
mod script;
mod search_path;
mod sessions;
mod tool;
mod transfer;
mod workspace;

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use zeroshot_protocol::link::{Command, Report, Settings, WorkerConfig};
use zeroshot_snapshot::{Layers, Pool};

use crate::dialer::Dialer;
use crate::folder::RunFolder;
pub use crate::init::run_init;
use crate::link::{Link, Outbox};
use crate::process::forkserver::{Forked, Forkserver};
pub use crate::routes::{close_routes, hold_namespace};
use crate::run::{Run, blocking};
use crate::workspace::Workspace;

/// The worker's `main`. With an address, the worker dials control. It first closes `private_folder` to other users, and
/// mounts its own folder at `mount_point`.
pub fn run_worker(
    address: Option<String>,
    private_folder: Option<&Path>,
    mount_point: Option<&Path>,
) -> anyhow::Result<()> {
    if let Some(folder) = private_folder {
        folder::allow_traversal(folder, None).with_context(|| format!("cannot close {}", folder.display()))?;
    }
    if let Some(mount_point) = mount_point {
        let folder = std::env::var_os(host::WORKER_ENV).context("the worker has no folder")?;
        fixed_path::enter(folder.as_ref(), mount_point)?;
    }
    nix::sys::prctl::set_name(c"zeroshot-worker")?;
    nix::sys::prctl::set_child_subreaper(true)?;
    if nix::unistd::geteuid().is_root() {
        // Otherwise a thread that acts as the run's user would still have root's groups.
        nix::unistd::setgroups(&[])?;
    }
    if address.is_none() {
        // Without a terminal, nothing below us can prompt on it, and Ctrl-C reaches control alone.
        nix::unistd::setsid().context("cannot start a session")?;
    }
    let Some(forked) = process::forkserver::fork(differ::serve)? else { return Ok(()) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = match address {
        Some(address) => runtime.block_on(work_remotely(Dialer::of(address)?, forked)),
        None => runtime.block_on(work_as_child(forked)),
    };
    drop(runtime);
    // Anything that is left has lost its reaper and become our child.
    process::reaper::end_orphans();
    outcome
}

/// The fork server's `main`.
pub fn run_forkserver() -> anyhow::Result<()> {
    process::forkserver::serve(differ::serve)
}

async fn work_as_child(forked: Forked) -> anyhow::Result<()> {
    let connection = std::os::unix::net::UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    connection.set_nonblocking(true)?;
    let (link, serving) = serve(None, forked);
    let connected = link.run_as_child(Box::new(UnixStream::from_std(connection)?));
    let mut serving = std::pin::pin!(serving);
    tokio::select! {
        () = connected => serving.await,
        () = &mut serving => {}
    }
    Ok(())
}

async fn work_remotely(control: Dialer, forked: Forked) -> anyhow::Result<()> {
    // The worker holds the run's keys, and in a pod its agents may have the same user. This closes its memory to them.
    nix::sys::prctl::set_dumpable(false)?;
    let (link, serving) = serve(Some(&control), forked);
    let mut terminate = signal(SignalKind::terminate())?;
    let outbox = link.outbox.clone();
    let assigned = link.assigned.clone();
    let leaving = async {
        terminate.recv().await;
        // A container's volume stays, but a pod's files go with it. The report is repeated for a control that takes
        // over.
        while control.is_in_a_pod() && assigned.is_cancelled() {
            outbox.send(&Report::Leaving).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        () = link.keep_dialing(&control) => Ok(()),
        () = serving => Ok(()),
        () = leaving => bail!("it was told to stop from outside"),
    }
}

/// The link, and the work that it feeds.
fn serve(remote: Option<&Dialer>, forked: Forked) -> (Link, impl Future<Output = ()>) {
    let (config_sender, config) = oneshot::channel();
    let (command_sender, commands) = mpsc::channel(16);
    let link = Link::new(config_sender, command_sender);
    let outbox = link.outbox.clone();
    let serving = async move {
        let Ok(config) = config.await else { return };
        if let Err(error) = run_assigned(*config, commands, outbox.clone(), remote, forked).await {
            let number = outbox.send(&Report::Broken { cause: format!("{error:#}") }).await;
            tokio::select! {
                () = outbox.acknowledged(number) => {}
                () = outbox.closed() => {}
            }
        }
    };
    (link, serving)
}

async fn run_assigned(
    mut config: WorkerConfig,
    commands: mpsc::Receiver<anyhow::Result<Command>>,
    outbox: Outbox,
    remote: Option<&Dialer>,
    forked: Forked,
) -> anyhow::Result<()> {
    if remote.is_some() {
        // Control cannot reach into the volume to clear what an earlier worker left around the workspace.
        let folder = RunFolder::new(config.folder.clone());
        blocking(move || Ok(folder.close()?)).await.context("cannot clear the run's folder")?;
    }
    if remote.is_some_and(Dialer::is_in_a_pod) {
        take_pod_variables(&mut config.settings);
    }
    let layers = match config.pool.clone() {
        Some(pool) => Layers::sharing(config.layers.clone(), Pool::new(pool)),
        None => Layers::new(config.layers.clone()),
    };
    let base_layer = config.base_layer.clone();
    let run = Run::open(config, outbox, Forkserver::adopt(forked)?).await?;
    let workspace = Workspace::new(&run, layers, base_layer, remote);
    let outcome = tokio::select! {
        outcome = commands::run_commands(&run, &workspace, commands) => outcome,
        () = run.log_limits_met() => Ok(()),
    };
    tokio::join!(run.forkserver.close(), run.trusted_forkserver.close());
    outcome
}

/// Takes the variables of the pod's image and of the operator's template, which control cannot know.
fn take_pod_variables(settings: &mut Settings) {
    let all =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let is_for_runs = |name: &str| !name.starts_with("ZEROSHOT_TARGET_") && !name.starts_with("KUBERNETES_");
    settings.variables = all.filter(|(name, _)| is_for_runs(name)).collect();
    if let Some(path) = settings.variables.remove("PATH").filter(|_| settings.path.is_empty()) {
        settings.path = path;
    }
}
