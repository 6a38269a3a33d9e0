//! Each folder is the pod of a Job, and lasts as long as that. The pod's first process keeps a worker in it.
//!
//! Nothing is shared with the pod: its worker comes from the server's image, and all else over the link.

mod cluster;
mod identity;
mod job;
mod line;
mod standing;
mod tether;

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
use self::identity::Identity;
use self::job::{Blueprint, DOCKER_SOCKET, read_template};
use self::line::{Dial, Line};
use self::standing::{Standing, disruption};
use super::common::{SERVER_LABEL, name_of};
use super::{Isolation, LaunchSpec, Link, NoPod, Placement, Sizes, Worker, common, tar};
use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::config::{ContainerOptions, Limits, PodOptions};
use crate::link::listener::{Incoming, WorkerListener};
use crate::link::transfer;
use crate::link::transfer::send_line;
use crate::storage::Storage;

/// For a pod that runs only a command of ours.
const SLIGHT: Limits = Limits { cpus: 0.1, memory_bytes: 128 << 20 };

type Agents = Vec<(&'static str, Option<PathBuf>)>;

#[derive(Clone)]
pub struct Pods {
    cluster: Cluster,
    listener: WorkerListener,
    identity: Identity,
    blueprint: Arc<Blueprint>,
    storage: Storage,
    sizes: Sizes,
    settings: Settings,
    time_limit: Duration,
    /// It takes a pod to find them.
    agents: Arc<OnceCell<Agents>>,
}

/// A worker that has dialed, and the way to its pod.
struct Contact {
    dial: Dial,
    line: Line,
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
        let needed = options.worker_image.zip(options.link_address);
        let (worker_image, link_address) =
            needed.context("--placement kubernetes needs --worker-image and --link-address")?;
        let template = options.pod_template.map_or(Ok(json!({})), |file| {
            read_template(&file).with_context(|| format!("cannot use {} (--pod-template)", file.display()))
        })?;
        let docker_socket =
            settings.docker_host.as_deref().and_then(|host| Some(host.strip_prefix("unix://")?.to_owned()));
        if docker_socket.is_some() {
            settings.docker_host = Some(format!("unix://{DOCKER_SOCKET}"));
        }
        let identity = Identity::of(&storage)?;
        let trusted = common::move_certificates(&mut settings, &storage);
        let blueprint = Blueprint {
            template,
            run_image: containers.run_image.unwrap_or(worker_image.clone()),
            worker_image,
            link_address,
            link_certificate: identity.certificate.clone(),
            trusted_certificates: trusted.map(std::fs::read_to_string).transpose()?,
            docker_socket,
        };

        let cluster = Cluster::connect(options.pod_namespace, server).await?;
        let trial = blueprint.job("zeroshot-trial", &json!({}), storage.path(), SLIGHT);
        cluster.try_job(&trial).await.context("no run could have a Job")?;
        cluster.try_pod_of(&trial).await.context("no run could have a pod, in which setup must be root")?;
        let listener = TcpListener::bind(options.link_listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {} (--link-listen)", options.link_listen))?;
        Ok(Self {
            cluster,
            listener: WorkerListener::listen_with_tls(listener, identity.tls.clone()),
            identity,
            blueprint: blueprint.into(),
            storage,
            sizes: Sizes::limited(&containers.sizes),
            settings,
            time_limit: options.pod_timeout,
            agents: Arc::default(),
        })
    }

    fn line_to(&self, job: String) -> (Line, mpsc::Receiver<Incoming>) {
        let calls = self.listener.expect(&self.identity.token_of(&job));
        Line::open(self.cluster.clone(), job, calls)
    }

    /// The folder's Job, if its pod may hold files.
    async fn live_job(&self, folder: &RunFolder) -> anyhow::Result<Option<String>> {
        let Some(job) = self.cluster.job_of(&name_of(folder)).await? else { return Ok(None) };
        let Some(pod) = self.cluster.pod_of(&job).await? else { return Ok(None) };
        Ok(Standing::of(&pod).may_be_running()?.then_some(job))
    }

    /// A failure leaves the Job to the caller.
    async fn launch(
        &self,
        folder: &RunFolder,
        limits: Limits,
        delays: &watch::Sender<String>,
    ) -> anyhow::Result<Contact> {
        // Never used again, since the pod and the secret of a Job that has been removed take a while to go.
        let name = format!("zeroshot-{}-{:08x}", name_of(folder), Uuid::new_v4().as_fields().0);
        let labels: Value = json!({SERVER_LABEL: self.cluster.server, FOLDER_LABEL: name_of(folder)});
        let (mut line, transfers) = self.line_to(name.clone());
        let secret = self.blueprint.secret(&name, &labels, &self.identity.token_of(&name));
        self.remove(folder).await?;
        self.cluster.create(&self.blueprint.job(&name, &labels, folder.path(), limits), secret).await?;
        Ok(Contact { dial: line.wait(self.time_limit, delays).await?, line, transfers })
    }

    async fn fresh_worker_in(&self, job: String) -> anyhow::Result<Contact> {
        let (mut line, transfers) = self.line_to(job);
        Ok(Contact { dial: line.fresh_worker().await?, line, transfers })
    }

    fn worker(
        &self,
        contact: Contact,
        opening: &Handshake,
        layers: PathBuf,
        stop: &CancellationToken,
    ) -> anyhow::Result<Worker> {
        let (Contact { dial, mut line, transfers }, (ours, near)) = (contact, tokio::io::duplex(256 << 10));
        ensure!(
            dial.version == link::VERSION,
            "The server speaks version {} of the link, and the run's worker speaks {} (--worker-image)",
            link::VERSION,
            dial.version
        );
        let link = Link::open(Box::new(ours), opening, stop.child_token())?;
        link.while_open(transfer::serve(transfers, Layers::new(layers), link.seed.clone(), link.requester.clone()));
        let (close, time_limit) = (link.close.clone(), self.time_limit);
        let holding = tokio::spawn(async move {
            let ending = close.run_until_cancelled(tether::hold(near, dial, &mut line, time_limit)).await;
            ending.unwrap_or(Ok(())).map(|()| line)
        });
        Ok(Worker { link, end: Box::new(|_| async { holding.await??.vacate().await }.boxed()) })
    }

    async fn search_for_agents(&self) -> anyhow::Result<Agents> {
        let (folder, mut printed) = (RunFolder::new(self.storage.temporary()), Vec::new());
        let searching = async {
            let mut worker = self.launch(&folder, SLIGHT, &Default::default()).await.context(NoPod)?.dial.stream;
            send_line(&mut worker, Handshake::Print { command: common::search_for_agents(&self.settings.path) })
                .await?;
            anyhow::Ok(worker.take(1 << 20).read_to_end(&mut printed).await?)
        };
        searching.await.and(self.remove(&folder).await).map(|()| common::agents_in(&printed))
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

    async fn start(&self, order: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let mut limits = self.sizes.limits(&order.size).context("there are no sizes")?;
        if self.storage.is_temporary(order.folder.path()) {
            // It only makes a patch, and should fit into a full cluster.
            limits = Limits { cpus: limits.cpus.min(0.5), memory_bytes: limits.memory_bytes.min(1 << 30) };
        }
        let contact = if order.run.is_none()
            && let Some(job) = self.live_job(&order.folder).await?
        {
            self.fresh_worker_in(job).await?
        } else {
            // An empty pod must not be taken for the workspace that was to be saved.
            let is_new = order.run.is_some() || self.storage.is_temporary(order.folder.path());
            ensure!(is_new, "the run's pod is gone");
            let launching = stop.run_until_cancelled(self.launch(&order.folder, limits, &order.delays));
            launching.await.context("it was stopped")?.context(NoPod)?
        };
        let layers = order.layers.clone();
        self.worker(contact, &common::assignment(order, limits, self.settings.clone()), layers, stop)
    }

    async fn rejoin(&self, order: LaunchSpec, last_report: u64, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let job = self.cluster.job_of(&name_of(&order.folder)).await?;
        let (mut line, transfers) = self.line_to(job.context("The run's Job went while the server was away")?);
        let dial = line.wait(self.time_limit, &order.delays).await.context("The run's pod is lost")?;
        if let Some(ending) = dial.predecessor {
            bail!("The run's worker ended with {ending} while the server was away");
        }
        ensure!(dial.has_assignment, "The server ended before the run had started");
        self.worker(Contact { dial, line, transfers }, &Handshake::Rejoin { last_report }, order.layers, stop)
    }

    async fn why_leaving(&self, folder: &RunFolder) -> String {
        let asking = async { self.cluster.pod_of(&self.cluster.job_of(&name_of(folder)).await.ok()??).await.ok()? };
        // The workspace is waiting to be saved.
        let pod = tokio::time::timeout(Duration::from_secs(2), asking).await.ok().flatten();
        let cause = pod.as_ref().and_then(disruption).unwrap_or("its node has evicted it, or is shutting down".into());
        format!("The run's pod was asked to end: {cause}")
    }

    async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()> {
        let Some(job) = self.live_job(folder).await? else { return Ok(()) };
        // One that has yet to start would be awaited in vain. If its status only lags, the next worker clears it.
        if self.cluster.standing(&job).await? != Standing::Running {
            return Ok(());
        }
        self.line_to(job).0.vacate().await
    }

    async fn has_workspace(&self, folder: &RunFolder) -> anyhow::Result<bool> {
        Ok(self.live_job(folder).await?.is_some())
    }

    async fn export(&self, folder: &RunFolder, format: ArchiveFormat, out: BodyWriter) -> anyhow::Result<()> {
        let job = self.live_job(folder).await?.context("it was taken away meanwhile")?;
        let mut worker = self.fresh_worker_in(job).await?.dial.stream;
        send_line(&mut worker, Handshake::Print { command: tar(&folder.workspace(), format) }).await?;
        let copying = ReaderStream::with_capacity(worker, 128 << 10).try_for_each(|bytes| out.send(bytes));
        copying.await.context("tar failed in the pod, or the connection broke")
    }

    fn location(&self, folder: &RunFolder) -> String {
        format!("the pod labelled {FOLDER_LABEL}={} in the namespace {}", name_of(folder), self.cluster.namespace)
    }

    async fn remove(&self, folder: &RunFolder) -> anyhow::Result<()> {
        self.cluster.remove(&name_of(folder)).await
    }

    async fn list_remote(&self) -> anyhow::Result<Vec<RunFolder>> {
        Ok(self.cluster.folders().await?.iter().map(|name| self.storage.run_folder(name)).collect())
    }

    async fn agents(&self) -> anyhow::Result<Agents> {
        let pods = self.clone();
        // To its end even if the asker leaves, or the pod would stay.
        tokio::spawn(async move { pods.agents.get_or_try_init(|| pods.search_for_agents()).await.cloned() }).await?
    }

    /// The API needs a credential, or is on loopback.
    fn has_address(&self, _: IpAddr) -> bool {
        false
    }

    async fn close(&self) {}
}
