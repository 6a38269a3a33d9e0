//! The Docker daemon, and the things on it that belong to this server: those with its label.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, VolumeCreateRequest};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, ListContainersOptions, ListVolumesOptions, LogsOptions,
    RemoveContainerOptions, RemoveVolumeOptions, RenameContainerOptions, WaitContainerOptions,
};
use bollard::{API_DEFAULT_VERSION, Docker};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::net::UnixStream;
use zeroshot_protocol::text::plain;

use crate::placement::common::SERVER_LABEL;

const API_TIMEOUT: Duration = Duration::from_secs(60);
/// The daemon answers only when it has deleted every file.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(600);

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone)]
pub struct Daemon {
    pub api: Docker,
    socket: Arc<str>,
    server: Arc<str>,
    /// The host's processors. `None` if the daemon cannot limit them.
    cpus: Option<f64>,
    /// The host's memory.
    pub memory_bytes: Option<u64>,
    pub is_desktop: bool,
    pub is_rootless: bool,
}

impl Daemon {
    pub async fn connect(socket: &Path, server: String) -> anyhow::Result<Self> {
        let socket: Arc<str> = socket.to_string_lossy().into();
        let connecting = async {
            // The client library would hide the cause.
            match UnixStream::connect(&*socket).await {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(error).context("the server's user must be in the socket's group, usually `docker`");
                }
                connected => connected?,
            };
            let api = Docker::connect_with_unix(&socket, API_TIMEOUT.as_secs(), API_DEFAULT_VERSION)?;
            let api = api.negotiate_version().await?;
            anyhow::Ok((api.info().await?, api))
        };
        let (info, api) = connecting.await.with_context(|| unreachable_message(&socket))?;
        if info.memory_limit == Some(false) {
            tracing::warn!("this Docker daemon cannot limit memory, so --sizes does not");
        }
        let can_limit_cpus = info.cpu_cfs_quota != Some(false) && info.cpu_cfs_period != Some(false);
        if !can_limit_cpus {
            tracing::warn!("this Docker daemon cannot limit processors, so --sizes does not");
        }
        let cpus = can_limit_cpus.then_some(info.ncpu.unwrap_or(1) as f64);
        let memory_bytes = info.mem_total.and_then(|bytes| u64::try_from(bytes).ok());
        let is_desktop = info.operating_system.is_some_and(|name| name.contains("Docker Desktop"));
        let is_rootless = info.security_options.iter().flatten().any(|option| option == "name=rootless");
        Ok(Self { api, socket, server: server.into(), cpus, memory_bytes, is_desktop, is_rootless })
    }

    /// The daemon refuses a container with more processors than it has, and any limit that it cannot apply.
    pub fn nano_cpus(&self, wanted: f64) -> Option<i64> {
        self.cpus.map(|available| (wanted.min(available) * 1e9) as i64)
    }

    pub fn name(&self, suffix: &str) -> String {
        format!("zeroshot-{}-{suffix}", self.server)
    }

    pub fn labels<'a>(&self, more: impl IntoIterator<Item = (&'a str, String)>) -> Option<HashMap<String, String>> {
        let all = more.into_iter().chain([(SERVER_LABEL, self.server.to_string())]);
        Some(all.map(|(label, value)| (label.to_owned(), value)).collect())
    }

    /// Describes an API error, as either the daemon's refusal or a failure to reach it.
    pub fn describe_error(&self, error: Error) -> anyhow::Error {
        match error {
            Error::DockerResponseServerError { message, .. } => anyhow!("Docker says: {}", message.trim()),
            Error::RequestTimeoutError => {
                anyhow!("it did not answer in time").context(unreachable_message(&self.socket))
            }
            other => anyhow!(other).context(unreachable_message(&self.socket)),
        }
    }

    /// Turns "not found" into `None`.
    pub fn if_found<T>(&self, answer: Result<T, Error>) -> anyhow::Result<Option<T>> {
        match answer {
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            other => other.map(Some).map_err(|error| self.describe_error(error)),
        }
    }

    pub async fn labels_of(&self, container: &str) -> anyhow::Result<Option<HashMap<String, String>>> {
        Ok(self.if_found(self.api.inspect_container(container, None).await)?.and_then(|found| found.config?.labels))
    }

    pub async fn has_volume(&self, name: &str) -> anyhow::Result<bool> {
        Ok(self.if_found(self.api.inspect_volume(name).await)?.is_some())
    }

    /// What [`Self::name`] was given for each of this server's containers and volumes.
    pub async fn own_names(&self) -> anyhow::Result<BTreeSet<String>> {
        let filters = Some(self.own_filter());
        let containers = ListContainersOptions { all: true, filters: filters.clone(), ..Default::default() };
        let listing = tokio::try_join!(
            self.api.list_containers(Some(containers)),
            self.api.list_volumes(Some(ListVolumesOptions { filters }))
        );
        let (containers, volumes) = listing.map_err(|error| self.describe_error(error))?;
        let names = containers.into_iter().flat_map(|container| container.names.unwrap_or_default());
        let names = names.chain(volumes.volumes.into_iter().flatten().map(|volume| volume.name));
        Ok(names
            .filter_map(|name| Some(name.trim_start_matches('/').strip_prefix(&self.name(""))?.to_owned()))
            .collect())
    }

    /// The ID and the labels of each of this server's containers on a network, stopped ones too.
    pub async fn own_containers_on(&self, network: &str) -> anyhow::Result<Vec<(String, HashMap<String, String>)>> {
        let mut filters = self.own_filter();
        filters.insert("network".to_owned(), vec![network.to_owned()]);
        let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let containers = self.api.list_containers(Some(options)).await.map_err(|error| self.describe_error(error))?;
        Ok(containers.into_iter().filter_map(|container| Some((container.id?, container.labels?))).collect())
    }

    pub fn own_filter(&self) -> HashMap<String, Vec<String>> {
        HashMap::from([("label".to_owned(), vec![format!("{SERVER_LABEL}={}", self.server)])])
    }

    pub async fn create_volume(&self, name: &str) -> anyhow::Result<()> {
        let volume = VolumeCreateRequest { name: Some(name.into()), labels: self.labels([]), ..Default::default() };
        self.api.create_volume(volume).await.map_err(|error| self.describe_error(error))?;
        Ok(())
    }

    /// Returns its ID.
    pub async fn create_container(&self, name: &str, body: ContainerCreateBody) -> anyhow::Result<String> {
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        Ok(self.api.create_container(Some(options), body).await.map_err(|error| self.describe_error(error))?.id)
    }

    pub async fn start_container(&self, container: &str) -> anyhow::Result<()> {
        self.api.start_container(container, None).await.map_err(|error| self.describe_error(error))?;
        Ok(())
    }

    /// Starts the container, and returns its standard output.
    pub async fn start_attached(
        &self,
        container: &str,
    ) -> anyhow::Result<BoxStream<'static, Result<LogOutput, Error>>> {
        let streams = AttachContainerOptions { stream: true, stdout: true, ..Default::default() };
        let attached = self.api.attach_container(container, Some(streams)).await;
        let output = attached.map_err(|error| self.describe_error(error))?.output;
        self.start_container(container).await?;
        Ok(output)
    }

    pub async fn is_running(&self, container: &str) -> anyhow::Result<bool> {
        let found = self.if_found(self.api.inspect_container(container, None).await)?;
        Ok(found.and_then(|found| found.state?.running) == Some(true))
    }

    pub async fn rename(&self, container: &str, name: &str) -> anyhow::Result<()> {
        let options = RenameContainerOptions { name: name.to_owned() };
        self.api.rename_container(container, options).await.map_err(|error| self.describe_error(error))
    }

    /// Returns whether the container was running.
    pub async fn kill(&self, container: &str) -> anyhow::Result<bool> {
        match self.api.kill_container(container, None).await {
            Err(Error::DockerResponseServerError { status_code: 409, .. }) => Ok(false),
            answer => Ok(self.if_found(answer)?.is_some()),
        }
    }

    /// Waits until the container is not running. Fails if it did not exit cleanly.
    pub async fn wait_for_exit(&self, container: &str) -> anyhow::Result<()> {
        let (state, memory) = loop {
            // This also returns when the daemon is slow or away, so only the container's state counts.
            let _ = self.api.wait_container(container, None::<WaitContainerOptions>).next().await;
            let found = self.if_found(self.api.inspect_container(container, None).await);
            let found = found.context("The run's worker has gone")?.context("The run's container was removed")?;
            let state = found.state.unwrap_or_default();
            if state.running != Some(true) {
                break (state, found.host_config.and_then(|host| host.memory));
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        };
        let status = state.exit_code.unwrap_or(0);
        if state.oom_killed == Some(true) && status == 137 {
            let limit = crate::readable::size(memory.unwrap_or(0).unsigned_abs());
            bail!("The run was out of memory, and the kernel killed its container. It has {limit} (--sizes)");
        }
        let output = self.last_output(container).await.unwrap_or_default();
        match (status, output.trim()) {
            (0, _) => Ok(()),
            (137, "") => bail!("The run's container was killed"),
            (_, output) => bail!("The run's container ended with status {status}: {}", plain(output, 2000)),
        }
    }

    /// The last lines of the container's output.
    async fn last_output(&self, container: &str) -> anyhow::Result<String> {
        let options = LogsOptions { stdout: true, stderr: true, tail: "10".to_owned(), ..Default::default() };
        let chunks = self.api.logs(container, Some(options)).take(100).map_ok(|chunk| chunk.to_string());
        chunks.try_collect().await.map_err(|error| self.describe_error(error))
    }

    /// Also removes the container's anonymous volumes. Named volumes stay.
    pub async fn remove_container(&self, name: &str) -> anyhow::Result<()> {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        match self.api.remove_container(name, Some(options)).await {
            // The container is already being removed.
            Err(Error::DockerResponseServerError { status_code: 409, .. }) => {
                let removal = WaitContainerOptions { condition: "removed".to_owned() };
                let mut waiting = self.api.wait_container(name, Some(removal));
                tokio::time::timeout(API_TIMEOUT, waiting.next()).await?;
                Ok(())
            }
            answer => {
                self.if_found(answer).with_context(|| format!("Cannot remove the container {name}"))?;
                Ok(())
            }
        }
    }

    pub async fn remove_volume(&self, name: &str) -> anyhow::Result<()> {
        let api = self.api.clone().with_timeout(REMOVAL_TIMEOUT);
        let answer = api.remove_volume(name, None::<RemoveVolumeOptions>).await;
        self.if_found(answer).with_context(|| format!("Cannot remove the volume {name}"))?;
        Ok(())
    }
}

fn unreachable_message(socket: &str) -> String {
    format!("cannot reach the Docker daemon at {socket} (--docker-socket)")
}
