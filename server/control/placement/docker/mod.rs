//! Each worker is the first process of a fresh container, and its folder is a volume. Both have the folder's name.
//!
//! The server mounts its own program in the container, so the image need not have it, and both are of one version.

mod container;
mod daemon;
mod helpers;
mod namespaces;
mod network;
mod routes;
mod self_container;
mod setup_images;
#[cfg(test)]
mod tests;
mod worker_files;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use async_trait::async_trait;
use bollard::models::Mount;
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::link::{self, ConnectionKind, Handshake, Settings, SetupImageUse};
use zeroshot_snapshot::Layers;
use zeroshot_worker::host::{RunFolder, Stream};

use self::container::{ContainerSpec, Image, volume_at};
use self::daemon::Daemon;
use self::helpers::Helpers;
use self::namespaces::{HOLDER_SUFFIX, Namespaces, holder_of};
use self::self_container::SelfContainer;
pub use self::self_container::is_behind_docker_engine;
use self::setup_images::BASE_LABEL;
pub use self::setup_images::{SetupImage, SetupImages};
use self::worker_files::{DOCKER_SOCKET, WorkerFiles};
use super::{Isolation, LaunchSpec, Link, Placement, Sizes, Worker, common};
use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::config::ContainerOptions;
use crate::link::listener::{Incoming, WorkerListener};
use crate::link::transfer;
use crate::storage::Storage;

/// How long a worker may take to connect, once its container runs.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a container may go on running after its worker has disconnected.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

const RUN_LABEL: &str = "zeroshot-target.run";
const VERSION_LABEL: &str = "zeroshot-target.link-version";
const TOKEN_LABEL: &str = "zeroshot-target.link-token";

pub struct Containers {
    daemon: Daemon,
    namespaces: Arc<Namespaces>,
    listener: WorkerListener,
    storage: Storage,
    options: ContainerOptions,
    /// The first of these images that the daemon has is used.
    image_names: Vec<String>,
    is_published_on_loopback: bool,
    sizes: Sizes,
    /// With paths as they are inside a container. An empty `path` stands for the image's.
    settings: Settings,
    files: Arc<WorkerFiles>,
    setup_images: Arc<SetupImages>,
    /// For `--run-docker-host`.
    docker_socket: Option<Mount>,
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
        let self_container = SelfContainer::find(&daemon).await?;
        if let Some(address) = open_api {
            self_container.check_runs_cannot_reach_api(&daemon, address)?;
        }
        // A rootless daemon relays every connection, so its firewall filters none.
        let is_published_on_loopback = open_api.is_some() && self_container.publishes_a_port() && !daemon.is_rootless;
        let image_names = match &options.run_image {
            Some(name) => vec![name.clone()],
            None => self_container.image_names(),
        };
        ensure!(!image_names.is_empty(), "the server is not in a container, so --placement docker needs --run-image");
        if let Err(error) = Image::find(&daemon, &image_names).await {
            tracing::warn!("no run can start yet: {error:#}");
        }

        let listener = WorkerListener::listen_in(&storage.link()).context("cannot listen for workers")?;
        let mut docker_socket = None;
        if let Some(socket) = settings.docker_host.as_deref().and_then(|host| host.strip_prefix("unix://")) {
            docker_socket = Some(self_container.mount_for(socket.as_ref(), DOCKER_SOCKET)?);
            settings.docker_host = Some(format!("unix://{DOCKER_SOCKET}"));
        }
        let certificates = common::move_certificates(&mut settings, &storage);
        let trusted = match &certificates {
            Some(file) => {
                tokio::fs::read_to_string(file).await.with_context(|| format!("cannot read {}", file.display()))?
            }
            None => String::new(),
        };
        let for_setups = serde_json::to_string(&(
            &settings.path,
            &settings.network,
            &settings.docker_host,
            trusted,
            storage.fixed_path(),
        ))?;
        let setup_images = Arc::new(SetupImages::new(daemon.clone(), image_names.clone(), for_setups));
        let files = Arc::new(WorkerFiles::new(&self_container, storage.link(), certificates)?);

        let helpers = Helpers { daemon: daemon.clone(), image_names: image_names.clone(), files: files.clone() };
        let namespaces = Namespaces::open(daemon.clone(), helpers, options.allow_link_local).await?;
        let sizes = Sizes::limited(&options.sizes);
        Ok(Self {
            daemon,
            namespaces,
            listener,
            storage,
            options,
            image_names,
            is_published_on_loopback,
            sizes,
            settings,
            files,
            setup_images,
            docker_socket,
        })
    }

    fn name_of(&self, folder: &RunFolder) -> String {
        self.daemon.name(&folder.name())
    }

    async fn launch(&self, launch: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let name = self.name_of(&launch.folder);
        let token = Uuid::new_v4().simple().to_string();
        let image_names = launch.image.as_ref().map_or(&*self.image_names, |image| std::slice::from_ref(&image.id));
        let image = Image::find(&self.daemon, image_names).await?;
        let setup_image = launch.image.as_ref().map(|image| image.purpose);
        let limits = self.sizes.limits(&launch.size).context("there are no sizes")?;
        let mut labels = vec![(VERSION_LABEL, link::VERSION.to_string()), (TOKEN_LABEL, token.clone())];
        if let Some(run) = launch.run {
            labels.push((RUN_LABEL, run.to_string()));
        }
        let mut incoming = self.listener.register(&token);
        let starting = async {
            let mut mounts = self.files.mounts().await?;
            mounts.extend(self.docker_socket.clone());
            self.clear(&launch.folder).await?;
            let holding = async {
                if setup_image == Some(SetupImageUse::Store) {
                    // The image would keep the container's labels, so the holder has them instead.
                    self.namespaces.create_for(&name, std::mem::take(&mut labels)).await
                } else {
                    self.namespaces.take_for(&name).await
                }
            };
            let (volume, holder) = tokio::join!(self.daemon.create_volume(&name), holding);
            let container = ContainerSpec {
                name: &name,
                image: &image,
                holder: volume.and(holder)?,
                folders: [launch.folder.path(), &self.storage.fixed_path()],
                mounts,
                labels,
                setup_image,
                token: &token,
                limits,
                max_processes: self.options.max_processes,
            };
            container.start(&self.daemon).await
        };
        starting.await.context("The run's container cannot start")?;
        let (stream, _) = self.wait_for_link(&name, &mut incoming).await?;
        self.namespaces.prepare_next();

        let path = image.search_path(&self.settings.path);
        let layers = launch.layers.clone();
        let settings = Settings { path, variables: image.variables, setup_image, ..self.settings.clone() };
        let link = Link::open(stream, &common::handshake(launch, limits, settings, &self.storage), stop.child_token())?;
        Ok(self.worker(name, link, incoming, layers))
    }

    /// Also returns whether the worker has an assignment.
    async fn wait_for_link(
        &self,
        name: &str,
        incoming: &mut mpsc::Receiver<Incoming>,
    ) -> anyhow::Result<(Stream, bool)> {
        let connecting = async {
            loop {
                if let Incoming { kind: ConnectionKind::Link { has_assignment }, stream } = incoming.recv().await? {
                    return Some((stream.into_inner(), has_assignment));
                }
            }
        };
        tokio::select! {
            connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting) => {
                connected.ok().flatten().with_context(|| format!("The run's worker did not dial within {CONNECT_TIMEOUT:?}"))
            }
            exit = self.daemon.wait_for_exit(name) => Err(exit.err().unwrap_or(anyhow!("The run's container has ended"))),
        }
    }

    fn worker(&self, name: String, link: Link, incoming: mpsc::Receiver<Incoming>, layers: Layers) -> Worker {
        link.while_open(transfer::serve(incoming, layers, link.offers.clone(), link.requester.clone()));
        let daemon = self.daemon.clone();
        Worker::new(link, Box::new(|has_disconnected| end_container(daemon, name, has_disconnected).boxed()))
    }
}

/// Removes a worker's container. If the worker had disconnected by itself, the error says why.
async fn end_container(daemon: Daemon, name: String, has_disconnected: bool) -> anyhow::Result<()> {
    let exit = if has_disconnected {
        match tokio::time::timeout(EXIT_TIMEOUT, daemon.wait_for_exit(&name)).await {
            Ok(exit) => exit,
            Err(_) => Err(anyhow!("The run's worker has gone though its container runs, as after `docker restart`")),
        }
    } else {
        Ok(())
    };
    let removal = remove_with_holder(&daemon, &name).await;
    exit.and(removal)
}

async fn remove_with_holder(daemon: &Daemon, container: &str) -> anyhow::Result<()> {
    let holder = holder_of(container);
    let (of_container, of_holder) = tokio::join!(daemon.remove_container(container), daemon.remove_container(&holder));
    of_container.and(of_holder)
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

    async fn start(&self, launch: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let folder = launch.folder.clone();
        let launched = self.launch(launch, stop).await;
        if launched.is_err() {
            // If this fails too, the next worker for the folder, or the next server, removes the container.
            let _ = self.clear(&folder).await;
        }
        launched
    }

    async fn rejoin(&self, launch: LaunchSpec, last_report: u64, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let name = self.name_of(&launch.folder);
        let mut labels = self.daemon.labels_of(&name).await?.unwrap_or_default();
        if !labels.is_empty() {
            labels.extend(self.daemon.labels_of(&holder_of(&name)).await?.unwrap_or_default());
        }
        if labels.remove(RUN_LABEL) != launch.run.map(String::from) {
            bail!("The server ended while the run was unfinished, and the run's container, if it had one, is gone");
        }
        let worker_version = labels.remove(VERSION_LABEL).unwrap_or_default();
        ensure!(
            worker_version == link::VERSION.to_string(),
            "The server was replaced by a release that speaks version {} of the link, and the run's worker speaks {worker_version}",
            link::VERSION
        );
        let mut incoming = self.listener.register(labels.get(TOKEN_LABEL).context("The run's container has no token")?);
        let (stream, has_assignment) = self.wait_for_link(&name, &mut incoming).await?;
        ensure!(has_assignment, "The server ended before the run had started");
        let link = Link::open(stream, &Handshake::Rejoin { last_report }, stop.child_token())?;
        Ok(self.worker(name, link, incoming, launch.layers))
    }

    async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()> {
        remove_with_holder(&self.daemon, &self.name_of(folder)).await
    }

    async fn has_workspace(&self, folder: &RunFolder) -> anyhow::Result<bool> {
        self.daemon.has_volume(&self.name_of(folder)).await
    }

    async fn image_of(&self, folder: &RunFolder) -> anyhow::Result<String> {
        let found = self.daemon.api.inspect_container(&self.name_of(folder), None).await;
        let found = found.map_err(|error| self.daemon.describe_error(error))?;
        // A run is the same whether it has run its setup or started from the image of that.
        let image = found.config.and_then(|config| config.labels?.remove(BASE_LABEL)).or(found.image);
        Ok(format!("{} {}", image.context("the run's container has no image")?, self.settings.path))
    }

    fn setup_images(&self) -> Option<Arc<SetupImages>> {
        Some(self.setup_images.clone())
    }

    async fn export(&self, folder: &RunFolder, format: ArchiveFormat, out: BodyWriter) -> anyhow::Result<()> {
        let image = Image::find(&self.daemon, &self.image_names).await?;
        let command = common::tar_command(&folder.workspace(), format);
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
        let names = self.daemon.own_names().await?;
        let folders = BTreeSet::from_iter(names.iter().map(|name| name.trim_end_matches(HOLDER_SUFFIX)));
        Ok(folders.into_iter().map(|name| self.storage.run_folder(name)).collect())
    }

    async fn agents(&self) -> anyhow::Result<Vec<(&'static str, Option<PathBuf>)>> {
        let image = Image::find(&self.daemon, &self.image_names).await?;
        let command = common::find_agents_command(&image.search_path(&self.settings.path));
        let (out, mut printed) = BodyWriter::new();
        let mut found = Vec::new();
        // The task finishes even if the caller is cancelled. Otherwise the container would not be removed.
        let searching = tokio::spawn(image.run(self.daemon.clone(), command, None, out));
        while let Some(bytes) = printed.recv().await {
            found.extend(bytes);
        }
        searching.await??;
        Ok(common::parse_agents(&found))
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.namespaces.network.has_address(address)
    }

    async fn close_routes_to(&self, address: IpAddr) -> anyhow::Result<u64> {
        self.namespaces.routes.close_to(address).await
    }

    fn is_published_on_loopback(&self) -> bool {
        self.is_published_on_loopback
    }

    async fn close(&self) {
        self.namespaces.close().await;
    }
}
