//! Each folder is the pod of a Job, and lasts as long as the pod. The pod's init process restarts its worker.
//!
//! Nothing is shared with the pod: its worker comes from the server's image, and everything else over the link.

mod cluster;
mod connector;
mod identity;
mod job;
mod pod_state;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use futures_util::{FutureExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::sync::{OnceCell, mpsc, watch};
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::link::{self, Handshake, Settings};
use zeroshot_snapshot::Layers;
use zeroshot_worker::host::RunFolder;

use self::cluster::{Cluster, FOLDER_LABEL};
use self::connector::{PodConnection, PodConnector};
use self::identity::Identity;
use self::job::{DOCKER_SOCKET, JobSpec, read_template};
use self::pod_state::{PodState, disruption};
use super::common::SERVER_LABEL;
use super::{Isolation, LaunchSpec, Link, NoPod, Placement, Sizes, Worker, common};
use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::config::{ContainerOptions, Limits, PodOptions};
use crate::link::listener::{Incoming, WorkerListener};
use crate::link::reconnect::Session;
use crate::link::transfer::{self, send_line};
use crate::storage::Storage;

/// For a pod that runs only a command of ours.
const HELPER_LIMITS: Limits = Limits { cpus: 0.1, memory_bytes: 128 << 20 };

type Agents = Vec<(&'static str, Option<PathBuf>)>;

const IMAGE_TRIES: u32 = 100;
const IMAGE_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Pods {
    cluster: Cluster,
    listener: WorkerListener,
    identity: Identity,
    job_spec: Arc<JobSpec>,
    storage: Storage,
    sizes: Sizes,
    settings: Settings,
    pod_timeout: Duration,
    /// Cached, since finding the agent CLIs takes a pod.
    agents: Arc<OnceCell<Agents>>,
}

/// A worker that has connected, with the source of its pod's further connections.
struct ConnectedWorker {
    connection: PodConnection,
    connector: PodConnector,
    transfers: mpsc::Receiver<Incoming>,
}

impl Pods {
    pub async fn open(
        options: PodOptions,
        containers: ContainerOptions,
        server: String,
        mut settings: Settings,
        storage: Storage,
    ) -> anyhow::Result<Self> {
        let (Some(worker_image), Some(link_address)) = (options.worker_image, options.link_address) else {
            bail!("--placement kubernetes needs --worker-image and --link-address");
        };
        let template = match options.pod_template {
            Some(file) => {
                read_template(&file).with_context(|| format!("cannot use {} (--pod-template)", file.display()))?
            }
            None => json!({}),
        };
        let docker_socket =
            settings.docker_host.as_deref().and_then(|host| Some(host.strip_prefix("unix://")?.to_owned()));
        if docker_socket.is_some() {
            settings.docker_host = Some(format!("unix://{DOCKER_SOCKET}"));
        }
        let identity = Identity::of(&storage)?;
        let trusted = common::move_certificates(&mut settings, &storage);
        let job_spec = JobSpec {
            fixed_path: storage.fixed_path(),
            template,
            run_image: containers.run_image.unwrap_or(worker_image.clone()),
            worker_image,
            link_address,
            link_certificate: identity.certificate.clone(),
            trusted_certificates: trusted.map(std::fs::read_to_string).transpose()?,
            docker_socket,
        };

        let cluster = Cluster::connect(options.pod_namespace, server).await?;
        let trial_job = job_spec.job("zeroshot-trial", &json!({}), storage.path(), HELPER_LIMITS);
        cluster.dry_run_job(&trial_job).await.context("no run could have a Job")?;
        cluster.dry_run_pod(&trial_job).await.context("no run could have a pod, in which setup must be root")?;
        let listener = TcpListener::bind(options.link_listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {} (--link-listen)", options.link_listen))?;
        Ok(Self {
            cluster,
            listener: WorkerListener::listen_with_tls(listener, identity.tls.clone()),
            identity,
            job_spec: job_spec.into(),
            storage,
            sizes: Sizes::limited(&containers.sizes),
            settings,
            pod_timeout: options.pod_timeout,
            agents: Arc::default(),
        })
    }

    fn connector_for(&self, job: String) -> (PodConnector, mpsc::Receiver<Incoming>) {
        let incoming = self.listener.register(&self.identity.token_of(&job));
        PodConnector::open(self.cluster.clone(), job, incoming)
    }

    /// The folder's Job, if its pod may hold files.
    async fn live_job(&self, folder: &RunFolder) -> anyhow::Result<Option<String>> {
        let Some(job) = self.cluster.job_of(&folder.name()).await? else { return Ok(None) };
        let Some(pod) = self.cluster.pod_of(&job).await? else { return Ok(None) };
        Ok(PodState::of(&pod).may_be_running()?.then_some(job))
    }

    /// After a failure, the caller must remove the Job.
    async fn launch(
        &self,
        folder: &RunFolder,
        limits: Limits,
        delays: &watch::Sender<String>,
    ) -> anyhow::Result<ConnectedWorker> {
        // A name is never reused, since the pod and the secret of a removed Job take a while to go.
        let name = format!("zeroshot-{}-{:08x}", folder.name(), Uuid::new_v4().as_fields().0);
        let labels: Value = json!({SERVER_LABEL: self.cluster.server, FOLDER_LABEL: folder.name()});
        let (mut connector, transfers) = self.connector_for(name.clone());
        let secret = self.job_spec.secret(&name, &labels, &self.identity.token_of(&name));
        self.remove(folder).await?;
        self.cluster.create(&self.job_spec.job(&name, &labels, folder.path(), limits), secret).await?;
        let connection = connector.connect(self.pod_timeout, delays).await?;
        Ok(ConnectedWorker { connection, connector, transfers })
    }

    async fn idle_worker_in(&self, job: String) -> anyhow::Result<ConnectedWorker> {
        let (mut connector, transfers) = self.connector_for(job);
        let connection = connector.connect_to_idle_worker().await?;
        Ok(ConnectedWorker { connection, connector, transfers })
    }

    fn worker(
        &self,
        connected: ConnectedWorker,
        handshake: &Handshake,
        layers: Layers,
        stop: &CancellationToken,
    ) -> anyhow::Result<Worker> {
        let ConnectedWorker { connection, mut connector, transfers } = connected;
        ensure!(
            connection.version == link::VERSION,
            "The server speaks version {} of the link, and the run's worker speaks {} (--worker-image)",
            link::VERSION,
            connection.version
        );
        let (session, stream) = Session::new();
        let link = Link::open(stream, handshake, stop.child_token())?;
        link.while_open(transfer::serve(transfers, layers, link.offers.clone(), link.requester.clone()));
        let close = link.close.clone();
        let timeout = self.pod_timeout;
        let relaying = tokio::spawn(async move {
            if let Some(outcome) =
                close.run_until_cancelled(connector.keep_connected(session, connection, timeout)).await
            {
                outcome?;
            }
            anyhow::Ok(connector)
        });
        let end = async move || {
            let connector = relaying.await??;
            connector.kill_leftovers().await
        };
        Ok(Worker::new(link, Box::new(|_| end().boxed())))
    }

    async fn find_agents(&self) -> anyhow::Result<Agents> {
        let folder = RunFolder::new(self.storage.temporary());
        let searching = async {
            let mut worker =
                self.launch(&folder, HELPER_LIMITS, &Default::default()).await.context(NoPod)?.connection.stream;
            let command = common::find_agents_command(&self.settings.path);
            send_line(&mut worker, Handshake::Print { command }).await?;
            let mut output = Vec::new();
            worker.take(1 << 20).read_to_end(&mut output).await?;
            anyhow::Ok(output)
        };
        let output = searching.await;
        let removal = self.remove(&folder).await;
        let output = output?;
        removal?;
        Ok(common::parse_agents(&output))
    }
}

#[async_trait]
impl Placement for Pods {
    fn isolation(&self) -> Isolation {
        Isolation::Container
    }

    fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    async fn start(&self, launch: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let mut limits = self.sizes.limits(&launch.size).context("there are no sizes")?;
        if self.storage.is_temporary(launch.folder.path()) {
            // This worker only makes a patch, and should fit into a full cluster.
            limits = Limits { cpus: limits.cpus.min(0.5), memory_bytes: limits.memory_bytes.min(1 << 30) };
        }
        let connected = if launch.run.is_none()
            && let Some(job) = self.live_job(&launch.folder).await?
        {
            self.idle_worker_in(job).await?
        } else {
            // An empty pod must not be mistaken for the workspace that was to be saved.
            let is_new = launch.run.is_some() || self.storage.is_temporary(launch.folder.path());
            ensure!(is_new, "the run's pod is gone");
            let launching = stop.run_until_cancelled(self.launch(&launch.folder, limits, &launch.delays));
            launching.await.context("it was stopped")?.context(NoPod)?
        };
        let layers = launch.layers.clone();
        self.worker(connected, &common::handshake(launch, limits, self.settings.clone(), &self.storage), layers, stop)
    }

    async fn rejoin(&self, launch: LaunchSpec, last_report: u64, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let job = self.cluster.job_of(&launch.folder.name()).await?;
        let job = job.context("The run's Job went while the server was away")?;
        let (mut connector, transfers) = self.connector_for(job);
        let connection = connector.connect(self.pod_timeout, &launch.delays).await.context("The run's pod is lost")?;
        if let Some(exit) = connection.predecessor {
            bail!("The run's worker ended with {exit} while the server was away");
        }
        ensure!(connection.has_assignment, "The server ended before the run had started");
        self.worker(
            ConnectedWorker { connection, connector, transfers },
            &Handshake::Rejoin { last_report },
            launch.layers,
            stop,
        )
    }

    async fn why_leaving(&self, folder: &RunFolder) -> String {
        let lookup = async {
            let job = self.cluster.job_of(&folder.name()).await.ok()??;
            self.cluster.pod_of(&job).await.ok()?
        };
        // The timeout is short, because the workspace is waiting to be saved.
        let pod = tokio::time::timeout(Duration::from_secs(2), lookup).await.ok().flatten();
        let cause = pod.as_ref().and_then(disruption).unwrap_or("its node has evicted it, or is shutting down".into());
        format!("The run's pod was asked to end: {cause}")
    }

    async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()> {
        let Some(job) = self.live_job(folder).await? else { return Ok(()) };
        // A pod that has not started would never connect. If its status only lags, the next worker clears it.
        if self.cluster.pod_state(&job).await? != PodState::Running {
            return Ok(());
        }
        let (connector, _) = self.connector_for(job);
        connector.kill_leftovers().await
    }

    async fn has_workspace(&self, folder: &RunFolder) -> anyhow::Result<bool> {
        Ok(self.live_job(folder).await?.is_some())
    }

    async fn image_of(&self, folder: &RunFolder) -> anyhow::Result<String> {
        let job = self.cluster.job_of(&folder.name()).await?.context("the run's Job is gone")?;
        // The pod's status may lag behind its worker's connection.
        for _ in 0..IMAGE_TRIES {
            let pod = self.cluster.pod_of(&job).await?.context("the run's pod is gone")?;
            let mut containers = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
            let image = containers.find(|status| status["name"] == "run").and_then(|status| status["imageID"].as_str());
            if let Some(image) = image.filter(|image| !image.is_empty()) {
                return Ok(format!("{image} {} {}", self.settings.path, self.job_spec.template));
            }
            tokio::time::sleep(IMAGE_POLL_INTERVAL).await;
        }
        bail!("the pod's status does not name its image")
    }

    async fn export(&self, folder: &RunFolder, format: ArchiveFormat, out: BodyWriter) -> anyhow::Result<()> {
        let job = self.live_job(folder).await?.context("it was taken away meanwhile")?;
        let mut worker = self.idle_worker_in(job).await?.connection.stream;
        send_line(&mut worker, Handshake::Print { command: common::tar_command(&folder.workspace(), format) }).await?;
        let copying = ReaderStream::with_capacity(worker, 128 << 10).try_for_each(|bytes| out.send(bytes));
        copying.await.context("tar failed in the pod, or the connection broke")
    }

    fn location(&self, folder: &RunFolder) -> String {
        format!("the pod labelled {FOLDER_LABEL}={} in the namespace {}", folder.name(), self.cluster.namespace)
    }

    async fn remove(&self, folder: &RunFolder) -> anyhow::Result<()> {
        self.cluster.remove(&folder.name()).await
    }

    async fn list_remote(&self) -> anyhow::Result<Vec<RunFolder>> {
        Ok(self.cluster.folders().await?.iter().map(|name| self.storage.run_folder(name)).collect())
    }

    async fn agents(&self) -> anyhow::Result<Agents> {
        let pods = self.clone();
        // The task finishes even if the caller is cancelled. Otherwise the pod would not be removed.
        tokio::spawn(async move { pods.agents.get_or_try_init(|| pods.find_agents()).await.cloned() }).await?
    }

    /// Pods need not be recognized: the API either needs a credential, or is on loopback.
    fn has_address(&self, _: IpAddr) -> bool {
        false
    }

    async fn close(&self) {}
}
