//! Where a run's worker lives.

mod common;
mod docker;
mod kubernetes;
mod marker;
mod process;
mod sizes;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use zeroshot_graph::Size;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::{RunSpec, SetupImageUse};
use zeroshot_snapshot::Layers;
use zeroshot_worker::host::RunFolder;

pub use self::docker::{Containers, SetupImage, SetupImages, is_behind_docker_engine};
pub use self::kubernetes::Pods;
pub use self::marker::check_marker;
pub use self::process::{FIRST_RUN_USER, Processes, confinement, is_run_user};
pub use self::sizes::Sizes;
use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::link::Link;

/// Starts workers and removes what they leave behind.
///
/// A worker is identified by its [`RunFolder`], which has at most one worker at a time and outlives it. Every method
/// that ends or removes something is idempotent. `tests/e2e/placement` checks this for each implementation.
#[async_trait]
pub trait Placement: Send + Sync {
    fn isolation(&self) -> Isolation;

    fn sizes(&self) -> &Sizes;

    /// How many runs of the default size the host has memory for. `None` if runs have no size or a scheduler
    /// places them.
    fn runs_that_fit(&self) -> Option<u16> {
        None
    }

    /// When `stop` is cancelled the worker stops its processes, even if its driver is blocked.
    async fn start(&self, launch: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker>;

    /// Takes over the worker that an earlier server started with this spec. The error is why the run is lost.
    async fn rejoin(&self, launch: LaunchSpec, last_report: u64, stop: &CancellationToken) -> anyhow::Result<Worker>;

    /// Why a worker is shutting down, after it has reported that it is.
    async fn why_leaving(&self, _: &RunFolder) -> String {
        "The run's worker was asked to end".to_owned()
    }

    /// Ends whatever an earlier worker left running. The workspace stays.
    async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()>;

    async fn has_workspace(&self, folder: &RunFolder) -> anyhow::Result<bool>;

    /// Identifies the system on which the folder's worker runs. A cache entry serves only the system that made it.
    async fn image_of(&self, folder: &RunFolder) -> anyhow::Result<String>;

    /// `None` where no image can be made of a run's system.
    fn setup_images(&self) -> Option<Arc<SetupImages>> {
        None
    }

    /// Writes an archive of a workspace that has no worker and could not be saved.
    async fn export(&self, folder: &RunFolder, format: ArchiveFormat, out: BodyWriter) -> anyhow::Result<()>;

    /// Where an operator finds the workspace.
    fn location(&self, folder: &RunFolder) -> String;

    /// The folder is free for the next worker when this returns.
    async fn remove(&self, folder: &RunFolder) -> anyhow::Result<()>;

    /// The folders that have a container, a volume or a Job outside the storage.
    async fn list_remote(&self) -> anyhow::Result<Vec<RunFolder>>;

    /// Where a run would find each agent CLI, before its hooks.
    async fn agents(&self) -> anyhow::Result<Vec<(&'static str, Option<PathBuf>)>>;

    /// Whether a connection from this address comes from a run.
    fn has_address(&self, address: IpAddr) -> bool;

    /// Closes the runs' routes to this address of the server's, where their connections could look like the host's.
    /// Returns how often this server has closed a route that a run already had. Any connection that was made before
    /// that number last grew may be a run's.
    async fn close_routes_to(&self, _: IpAddr) -> anyhow::Result<u64> {
        Ok(0)
    }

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
    /// Each run has its own namespaces, under the server's user.
    Sandbox,
    /// Each run has its own user ID.
    User,
    /// The worker shares nothing with the server, and outlives it.
    Container,
}

/// What a worker is to work on.
pub struct LaunchSpec {
    /// `None` for a helper worker, which only saves or compares files and is never taken over.
    pub run: Option<RunId>,
    pub size: Size,
    pub folder: RunFolder,
    pub layers: Layers,
    pub base_layer: Option<String>,
    pub spec: RunSpec,
    /// `None` for the operator's image, with no setup cached.
    pub image: Option<RunImage>,
    /// Receives the reasons why the worker has not started yet, for the run's log.
    pub delays: watch::Sender<String>,
}

/// An image of [`Placement::setup_images`], or the base for a new one.
pub struct RunImage {
    pub id: String,
    pub purpose: SetupImageUse,
}

/// Error context for a failure that is not the run's fault, so that a resume may succeed.
#[derive(Debug, thiserror::Error)]
#[error("The run's pod cannot start")]
pub struct NoPod;

/// Waits for a worker to exit, and cleans up after it. The argument says whether the worker had closed the link itself.
pub type EndWorker = Box<dyn FnOnce(bool) -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync>;

pub struct Worker {
    pub link: Link,
    end: EndWorker,
}

impl Worker {
    pub fn new(link: Link, end: EndWorker) -> Self {
        Self { link, end }
    }

    /// Returns when the worker and all of the run's processes are gone. Fails if the worker did not exit cleanly.
    pub async fn destroy(self) -> anyhow::Result<()> {
        let has_disconnected = self.link.has_ended();
        drop(self.link);
        (self.end)(has_disconnected).await
    }
}
