//! Each worker is the first process of a fresh container, and its folder is a volume. Both have the folder's name.
//!
//! The server copies its own program into the container, so the image need not have it, and both are of one version.

mod container;
mod daemon;
mod home;
mod network;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use async_trait::async_trait;
use bollard::models::Mount;
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::link::{self, ConnectionKind, Handshake, Settings};
use zeroshot_snapshot::Layers;
use zeroshot_worker::host::{RunFolder, Stream};

use self::container::{Blueprint, DOCKER_SOCKET, Image, LINK_FOLDER, volume_at};
use self::daemon::Daemon;
use self::home::Home;
pub use self::home::is_behind_docker_engine;
use self::network::Network;
use super::{Isolation, LaunchSpec, Link, Placement, Sizes, Worker, common, tar};
use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::config::ContainerOptions;
use crate::link::listener::{Incoming, WorkerListener};
use crate::link::transfer;
use crate::storage::Storage;

/// For a worker to dial, once its container runs.
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);

const RUN_LABEL: &str = "zeroshot-target.run";
const VERSION_LABEL: &str = "zeroshot-target.link-version";
const TOKEN_LABEL: &str = "zeroshot-target.link-token";

pub struct Containers {
    daemon: Daemon,
    network: Network,
    listener: WorkerListener,
    storage: Storage,
    options: ContainerOptions,
    /// The first that the daemon has is used.
    image_names: Vec<String>,
    is_published_on_loopback: bool,
    sizes: Sizes,
    /// As a worker must have them. An empty `path` leaves that to the image.
    settings: Settings,
    /// The same in every container.
    mounts: Vec<Mount>,
    certificates: Option<PathBuf>,
}

impl Containers {
    /// `open_api` is the server's address, if that needs no credential.
    pub async fn open(
        options: ContainerOptions,
        server: String,
        open_api: Option<SocketAddr>,
        mut settings: Settings,
        storage: Storage,
    ) -> anyhow::Result<Self> {
        let daemon = Daemon::connect(&options.docker_socket, server).await?;
        let home = Home::find(&daemon).await?;
        if let Some(address) = open_api {
            home.check_api_is_out_of_reach(&daemon, address)?;
        }
        // A rootless daemon relays every connection, so none comes past its firewall.
        let is_published_on_loopback = open_api.is_some() && home.publishes_a_port() && !daemon.is_rootless;
        let image_names = options.run_image.clone().map_or_else(|| home.image_names(), |name| vec![name]);
        ensure!(!image_names.is_empty(), "the server is not in a container, so --placement docker needs --run-image");
        if let Err(error) = Image::find(&daemon, &image_names).await {
            tracing::warn!("no run can start yet: {error:#}");
        }

        let listener = WorkerListener::listen_in(&storage.link()).context("cannot listen for workers")?;
        let mut mounts = vec![home.share(&storage.link(), LINK_FOLDER)?];
        if let Some(socket) = settings.docker_host.as_deref().and_then(|host| host.strip_prefix("unix://")) {
            mounts.push(home.share(socket.as_ref(), DOCKER_SOCKET)?);
            settings.docker_host = Some(format!("unix://{DOCKER_SOCKET}"));
        }
        let certificates = common::move_certificates(&mut settings, &storage);

        let network = Network::new(daemon.clone());
        network.ensure().await?;
        let sizes = Sizes::limited(&options.sizes);
        Ok(Self {
            daemon,
            network,
            listener,
            storage,
            options,
            image_names,
            is_published_on_loopback,
            sizes,
            settings,
            mounts,
            certificates,
        })
    }

    fn name_of(&self, folder: &RunFolder) -> String {
        self.daemon.name(&common::name_of(folder))
    }

    async fn launch(&self, order: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let (name, token) = (self.name_of(&order.folder), Uuid::new_v4().simple().to_string());
        let image = Image::find(&self.daemon, &self.image_names).await?;
        let limits = self.sizes.limits(&order.size).context("there are no sizes")?;
        let mut labels = vec![(VERSION_LABEL, link::VERSION.to_string()), (TOKEN_LABEL, token.clone())];
        labels.extend(order.run.map(|run| (RUN_LABEL, run.to_string())));
        let blueprint = Blueprint {
            name: &name,
            image: &image,
            network: self.network.ensure().await?,
            folder: order.folder.path(),
            mounts: self.mounts.clone(),
            labels,
            token: &token,
            limits,
            max_processes: self.options.max_processes,
            certificates: self.certificates.clone(),
        };
        let mut calls = self.listener.expect(&token);
        blueprint.start(&self.daemon).await?;
        let (stream, _) = self.wait_for_link(&name, &mut calls).await?;
        if !self.options.allow_link_local {
            image.close_link_local_in(&self.daemon, &name).await?;
        }

        let (path, layers) = (image.path_unless(&self.settings.path), Layers::new(order.layers.clone()));
        let settings = Settings { path, variables: image.variables, ..self.settings.clone() };
        let link = Link::open(stream, &common::assignment(order, limits, settings), stop.child_token())?;
        Ok(self.worker(name, link, calls, layers))
    }

    /// Also returns whether the worker has an assignment.
    async fn wait_for_link(&self, name: &str, calls: &mut mpsc::Receiver<Incoming>) -> anyhow::Result<(Stream, bool)> {
        let dialing = async {
            loop {
                if let Incoming { purpose: ConnectionKind::Link { has_assignment }, stream } = calls.recv().await? {
                    return Some((stream.into_inner(), has_assignment));
                }
            }
        };
        tokio::select! {
            dialed = tokio::time::timeout(DIAL_TIMEOUT, dialing) => {
                dialed.ok().flatten().with_context(|| format!("The run's worker did not dial within {DIAL_TIMEOUT:?}"))
            }
            ending = self.daemon.ending_of(name) => Err(ending.err().unwrap_or(anyhow!("The run's container has ended"))),
        }
    }

    fn worker(&self, name: String, link: Link, calls: mpsc::Receiver<Incoming>, layers: Layers) -> Worker {
        link.while_open(transfer::serve(calls, layers, link.seed.clone(), link.requester.clone()));
        let daemon = self.daemon.clone();
        let end = move |has_hung_up: bool| async move {
            let ending = match has_hung_up {
                true => tokio::time::timeout(Duration::from_secs(10), daemon.ending_of(&name)).await.unwrap_or(Err(
                    anyhow!("The run's worker has gone though its container runs, as after `docker restart`"),
                )),
                false => Ok(()),
            };
            ending.and(daemon.remove_container(&name).await)
        };
        Worker { link, end: Box::new(|has_hung_up| end(has_hung_up).boxed()) }
    }
}

#[async_trait]
impl Placement for Containers {
    fn isolation(&self) -> Isolation {
        Isolation::Container
    }

    fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    fn runs_that_fit(&self) -> Option<u16> {
        self.sizes.runs_that_fit(self.daemon.memory_bytes?)
    }

    async fn start(&self, order: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let folder = order.folder.clone();
        let launched = self.launch(order, stop).await;
        if launched.is_err() {
            // If this fails too, the next worker for the folder, or the next start, sees to it.
            let _ = self.clear(&folder).await;
        }
        launched
    }

    async fn rejoin(&self, order: LaunchSpec, last_report: u64, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let name = self.name_of(&order.folder);
        let mut labels = self.daemon.labels_of(&name).await?.unwrap_or_default();
        if labels.remove(RUN_LABEL) != order.run.map(String::from) {
            bail!("The server ended while the run was unfinished, and the run's container, if it had one, is gone");
        }
        let theirs = labels.remove(VERSION_LABEL).unwrap_or_default();
        ensure!(
            theirs == link::VERSION.to_string(),
            "The server was replaced by a release that speaks version {} of the link, and the run's worker speaks {theirs}",
            link::VERSION
        );
        let mut calls = self.listener.expect(labels.get(TOKEN_LABEL).context("The run's container has no token")?);
        let (stream, has_assignment) = self.wait_for_link(&name, &mut calls).await?;
        ensure!(has_assignment, "The server ended before the run had started");
        let link = Link::open(stream, &Handshake::Rejoin { last_report }, stop.child_token())?;
        Ok(self.worker(name, link, calls, Layers::new(order.layers)))
    }

    async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()> {
        self.daemon.remove_container(&self.name_of(folder)).await
    }

    async fn has_workspace(&self, folder: &RunFolder) -> anyhow::Result<bool> {
        self.daemon.has_volume(&self.name_of(folder)).await
    }

    async fn export(&self, folder: &RunFolder, format: ArchiveFormat, out: BodyWriter) -> anyhow::Result<()> {
        let (image, command) = (Image::find(&self.daemon, &self.image_names).await?, tar(&folder.workspace(), format));
        ensure!(self.has_workspace(folder).await?, "it was taken away meanwhile");
        image.run(self.daemon.clone(), command, Some(volume_at(&self.name_of(folder), folder.path())), out).await
    }

    fn location(&self, folder: &RunFolder) -> String {
        format!("the Docker volume {}", self.name_of(folder))
    }

    async fn remove(&self, folder: &RunFolder) -> anyhow::Result<()> {
        self.clear(folder).await?;
        self.daemon.remove_volume(&self.name_of(folder)).await
    }

    async fn list_remote(&self) -> anyhow::Result<Vec<RunFolder>> {
        Ok(self.daemon.own_names().await?.iter().map(|name| self.storage.run_folder(name)).collect())
    }

    async fn agents(&self) -> anyhow::Result<Vec<(&'static str, Option<PathBuf>)>> {
        let image = Image::find(&self.daemon, &self.image_names).await?;
        let command = common::search_for_agents(&image.path_unless(&self.settings.path));
        let ((out, mut printed), mut found) = (BodyWriter::new(), Vec::new());
        // To its end even if the asker leaves, or the container would stay.
        let searching = tokio::spawn(image.run(self.daemon.clone(), command, None, out));
        while let Some(bytes) = printed.recv().await {
            found.extend(bytes);
        }
        searching.await??;
        Ok(common::agents_in(&found))
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.network.has_address(address)
    }

    fn is_published_on_loopback(&self) -> bool {
        self.is_published_on_loopback
    }

    async fn close(&self) {
        self.network.remove_if_unused().await;
    }
}
