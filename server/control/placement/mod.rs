//! Where a run's worker lives.

mod common;
mod docker;
mod kubernetes;
mod marker;
mod process;
mod sizes;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use zeroshot_graph::Size;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::RunSpec;
use zeroshot_worker::host::RunFolder;

pub use self::docker::{Containers, is_behind_docker_engine};
pub use self::kubernetes::Pods;
pub use self::marker::check_marker;
pub use self::process::{Processes, confinement, is_run_user};
pub use self::sizes::Sizes;
use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::link::Link;

/// The command for [`Placement::export`]. No process of its run is left to change the folder, so plain `tar` will do.
fn tar(workspace: &Path, format: ArchiveFormat) -> Vec<String> {
    let create = if format == ArchiveFormat::TarGz { "-cz" } else { "-c" };
    let options = ["--sparse", "--owner=0", "--group=0", "--mode=u-s,g-s", "-C"];
    [&["tar", create][..], &options, &[&workspace.to_string_lossy(), "."]]
        .concat()
        .into_iter()
        .map(String::from)
        .collect()
}

/// A placement knows a worker by its [`RunFolder`], which has one at a time, and outlives it. Whatever ends or removes
/// something is safe to repeat. `tests/e2e/placement` holds every implementation to this.
#[async_trait]
pub trait Placement: Send + Sync {
    fn isolation(&self) -> Isolation;

    fn sizes(&self) -> &Sizes;

    /// How many runs of the default size the host has memory for. Nothing, where runs have no size or a scheduler
    /// places them.
    fn runs_that_fit(&self) -> Option<u16> {
        None
    }

    /// When `stop` is cancelled the worker stops its processes, even if its supervisor is held up.
    async fn start(&self, order: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker>;

    /// Takes over the worker that an earlier server started on this order. The error is why the run is lost.
    async fn rejoin(&self, order: LaunchSpec, last_report: u64, stop: &CancellationToken) -> anyhow::Result<Worker>;

    /// The cause, after its worker has said that it is leaving.
    async fn why_leaving(&self, _: &RunFolder) -> String {
        "The run's worker was asked to end".to_owned()
    }

    /// Ends whatever an earlier worker left running. The workspace stays.
    async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()>;

    async fn has_workspace(&self, folder: &RunFolder) -> anyhow::Result<bool>;

    /// Writes a workspace that has no worker, and could not be saved.
    async fn export(&self, folder: &RunFolder, format: ArchiveFormat, out: BodyWriter) -> anyhow::Result<()>;

    /// Where an operator finds the workspace.
    fn location(&self, folder: &RunFolder) -> String;

    /// The folder is free for the next worker when this returns.
    async fn remove(&self, folder: &RunFolder) -> anyhow::Result<()>;

    /// Those for which it holds anything outside the storage.
    async fn list_remote(&self) -> anyhow::Result<Vec<RunFolder>>;

    /// Where a run would find each agent CLI, before its hooks.
    async fn agents(&self) -> anyhow::Result<Vec<(&'static str, Option<PathBuf>)>>;

    /// Whether a connection from there is a run's.
    fn has_address(&self, address: IpAddr) -> bool;

    /// Whether the server is in a container, and its API, which needs no credential, is meant for the host alone.
    fn is_published_on_loopback(&self) -> bool {
        false
    }

    /// The server is about to exit.
    async fn close(&self);
}

/// What keeps runs apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    None,
    /// Namespaces of its own, under the server's user.
    Sandbox,
    User,
    /// Such a worker shares nothing with the server, and outlives it.
    Container,
}

/// What a worker is to work on.
pub struct LaunchSpec {
    /// Nothing, for a worker that only saves or compares files. Such a one is never taken over.
    pub run: Option<RunId>,
    pub size: Size,
    pub folder: RunFolder,
    pub layers: PathBuf,
    pub base_layer: Option<String>,
    pub spec: RunSpec,
    /// For the run's log: what keeps the worker from starting.
    pub delays: watch::Sender<String>,
}

/// The context of a failure that is no fault of the run's, which may do better when it is resumed.
#[derive(Debug, thiserror::Error)]
#[error("The run's pod cannot start")]
pub struct NoPod;

pub struct Worker {
    pub link: Link,
    /// Is told whether the worker had hung up by itself.
    end: Box<dyn FnOnce(bool) -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync>,
}

impl Worker {
    /// Returns when the worker and all of the run's processes are gone. The error tells how it ended, if not well.
    pub async fn destroy(self) -> anyhow::Result<()> {
        let has_hung_up = self.link.has_ended();
        drop(self.link);
        (self.end)(has_hung_up).await
    }
}
