//! The image, the specification and the restrictions of a run's container.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigCgroupnsModeEnum, HostConfigLogConfig, ImageInspect,
    Mount, MountType, VolumeCreateRequest,
};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, InspectImageOptions, UploadToContainerOptions,
};
use futures_util::StreamExt;
use tokio::task::spawn_blocking;
use uuid::Uuid;
use zeroshot_protocol::link::TOKEN_VARIABLE;

use super::daemon::Daemon;
use super::routes::ClosedRoutes;
use crate::body_writer::BodyWriter;
use crate::config::{Limits, SYSTEM_PATH};
use crate::link::listener::SOCKET_NAME;
use crate::placement::common::{CAPABILITIES, PROGRAM, TRUSTED_CERTIFICATES};

pub const LINK_FOLDER: &str = "/.zeroshot/worker/link";
pub const DOCKER_SOCKET: &str = "/.zeroshot/worker/docker.sock";

pub struct Image {
    pub id: String,
    path: Option<String>,
    /// The image's `ENV`, which a toolchain in it may need.
    pub variables: BTreeMap<String, String>,
}

impl Image {
    /// The first of `names` that the daemon has. The server never pulls: only the operator chooses and fetches what
    /// runs beside a team's keys.
    pub async fn find(daemon: &Daemon, names: &[String]) -> anyhow::Result<Self> {
        for name in names {
            if let Some(found) = daemon.if_found(daemon.api.inspect_image(name, None::<InspectImageOptions>).await)? {
                return Ok(Self::of(name, found));
            }
        }
        bail!("Docker has no image {} (--run-image); pull or build it", names.join(" or "))
    }

    fn of(name: &str, found: ImageInspect) -> Self {
        let assignments = found.config.and_then(|config| config.env).unwrap_or_default();
        let pairs = assignments.iter().filter_map(|text| text.split_once('='));
        let for_runs = pairs.filter(|(name, _)| !name.starts_with("ZEROSHOT_TARGET_"));
        let mut variables: BTreeMap<_, _> = for_runs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Self { id: found.id.unwrap_or(name.to_owned()), path: variables.remove("PATH"), variables }
    }

    /// Where a run finds programs. `chosen` is the operator's `PATH`, or empty for the image's.
    pub fn search_path(&self, chosen: &str) -> String {
        if chosen.is_empty() { self.path.as_deref().unwrap_or(SYSTEM_PATH).to_owned() } else { chosen.to_owned() }
    }

    /// Runs a command of our own to its end, in a container with no network, and passes on what it prints.
    pub async fn run(
        self,
        daemon: Daemon,
        command: Vec<String>,
        volume: Option<Mount>,
        out: BodyWriter,
    ) -> anyhow::Result<()> {
        let name = daemon.name(&Uuid::now_v7().simple().to_string());
        let mut body = self.restricted_body(&daemon, command);
        body.network_disabled = Some(true);
        body.host_config = Some(HostConfig {
            mounts: volume.map(|volume| vec![Mount { read_only: Some(true), ..volume }]),
            // Otherwise the daemon would keep a copy of the command's output.
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            ..body.host_config.unwrap_or_default()
        });
        let running = async {
            create(&daemon, &name, body).await?;
            let streams = AttachContainerOptions { stream: true, stdout: true, ..Default::default() };
            let attached = daemon.api.attach_container(&name, Some(streams)).await;
            let mut output = attached.map_err(|error| daemon.describe_error(error))?.output;
            daemon.api.start_container(&name, None).await.map_err(|error| daemon.describe_error(error))?;
            while let Some(chunk) = output.next().await {
                out.send(chunk.map_err(|error| daemon.describe_error(error))?.into_bytes()).await?;
            }
            daemon.wait_for_exit(&name).await
        };
        running.await.and(daemon.remove_container(&name).await)
    }

    /// A helper container in the same network namespace does this, so that the run's container never has the capability
    /// to put the routes back.
    pub async fn close_routes(&self, daemon: &Daemon, container: &str, routes: &ClosedRoutes) -> anyhow::Result<()> {
        let name = daemon.name(&Uuid::now_v7().simple().to_string());
        let command = [vec![PROGRAM.to_owned(), "close-routes".to_owned()], routes.arguments()].concat();
        let mut body = self.restricted_body(daemon, command);
        body.host_config = Some(HostConfig {
            network_mode: Some(format!("container:{container}")),
            cap_add: Some(vec!["NET_ADMIN".to_owned()]),
            ..body.host_config.unwrap_or_default()
        });
        let closing = async {
            start_with_worker_files(daemon, &name, body, None).await?;
            daemon.wait_for_exit(&name).await
        };
        let outcome = closing.await.and(daemon.remove_container(&name).await);
        outcome.context("Cannot close the run's routes to the server and to link-local addresses")
    }

    fn restricted_body(&self, daemon: &Daemon, command: Vec<String>) -> ContainerCreateBody {
        ContainerCreateBody {
            image: Some(self.id.clone()),
            entrypoint: Some(command),
            user: Some("0:0".to_owned()),
            working_dir: Some("/".to_owned()),
            healthcheck: Some(HealthConfig { test: Some(vec!["NONE".to_owned()]), ..Default::default() }),
            stop_signal: Some("SIGTERM".to_owned()),
            labels: daemon.labels([]),
            host_config: Some(HostConfig {
                cap_drop: Some(vec!["ALL".to_owned()]),
                cap_add: Some(CAPABILITIES.map(String::from).into()),
                security_opt: Some(vec!["no-new-privileges".to_owned()]),
                ..Default::default()
            }),
            ..Default::default()
        }
    }
}

pub struct ContainerSpec<'a> {
    pub name: &'a str,
    pub image: &'a Image,
    pub network: String,
    /// Where the run's volume is mounted.
    pub folder: &'a Path,
    pub mounts: Vec<Mount>,
    pub labels: Vec<(&'static str, String)>,
    pub token: &'a str,
    pub limits: Limits,
    pub max_processes: u32,
    pub certificates: Option<PathBuf>,
}

impl ContainerSpec<'_> {
    pub async fn start(self, daemon: &Daemon) -> anyhow::Result<()> {
        let name = self.name;
        let certificates = self.certificates.clone();
        let starting = async {
            let volume =
                VolumeCreateRequest { name: Some(name.into()), labels: daemon.labels([]), ..Default::default() };
            daemon.api.create_volume(volume).await.map_err(|error| daemon.describe_error(error))?;
            daemon.remove_container(name).await?;
            start_with_worker_files(daemon, name, self.body(daemon), certificates).await
        };
        starting.await.context("The run's container cannot start")
    }

    fn body(self, daemon: &Daemon) -> ContainerCreateBody {
        let command = [PROGRAM, "work", "--dial", &format!("{LINK_FOLDER}/{SOCKET_NAME}")].map(String::from);
        let mut body = self.image.restricted_body(daemon, command.into());
        let memory = i64::try_from(self.limits.memory_bytes).ok();
        body.hostname = Some("zeroshot-run".to_owned());
        body.env = Some(vec![format!("{TOKEN_VARIABLE}={}", self.token)]);
        body.labels = daemon.labels(self.labels);
        body.host_config = Some(HostConfig {
            network_mode: Some(self.network),
            mounts: Some([self.mounts, vec![volume_at(self.name, self.folder)]].concat()),
            nano_cpus: daemon.nano_cpus(self.limits.cpus),
            memory,
            memory_swap: memory,
            // Docker's own 64 MiB is too little for browsers and databases. It counts as memory all the same.
            shm_size: memory.map(|bytes| bytes / 2),
            pids_limit: Some(self.max_processes.into()),
            // As the first process, the worker cannot be killed from inside.
            init: Some(false),
            // So that the worker finds its own counter of kills for memory.
            cgroupns_mode: Some(HostConfigCgroupnsModeEnum::PRIVATE),
            ..body.host_config.unwrap_or_default()
        });
        body
    }
}

pub fn volume_at(name: &str, folder: &Path) -> Mount {
    let source = Some(name.to_owned());
    let target = Some(folder.display().to_string());
    Mount { typ: Some(MountType::VOLUME), source, target, ..Default::default() }
}

async fn start_with_worker_files(
    daemon: &Daemon,
    name: &str,
    body: ContainerCreateBody,
    certificates: Option<PathBuf>,
) -> anyhow::Result<()> {
    let files = spawn_blocking(move || worker_files(certificates));
    create(daemon, name, body).await?;
    let root = UploadToContainerOptions { path: "/".to_owned(), ..Default::default() };
    let files = bollard::body_full(files.await?.context("cannot read the server's own program")?.into());
    daemon.api.upload_to_container(name, Some(root), files).await.map_err(|error| daemon.describe_error(error))?;
    daemon.api.start_container(name, None).await.map_err(|error| daemon.describe_error(error))?;
    Ok(())
}

async fn create(daemon: &Daemon, name: &str, body: ContainerCreateBody) -> anyhow::Result<()> {
    let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
    daemon.api.create_container(Some(options), body).await.map_err(|error| daemon.describe_error(error))?;
    Ok(())
}

/// A tar archive of the server's program and the certificates. The worker's folder is closed to the run's user, and
/// with it the sockets that are mounted there.
fn worker_files(certificates: Option<PathBuf>) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |path: &str, mode: u32, contents: Option<Vec<u8>>| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(if contents.is_some() { tar::EntryType::Regular } else { tar::EntryType::Directory });
        let contents = contents.unwrap_or_default();
        header.set_mode(mode);
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, &path[1..], &*contents)
    };
    add("/.zeroshot", 0o755, None)?;
    add("/.zeroshot/worker", 0o700, None)?;
    add(PROGRAM, 0o755, Some(std::fs::read("/proc/self/exe")?))?;
    if let Some(file) = certificates {
        add(TRUSTED_CERTIFICATES, 0o644, Some(std::fs::read(file)?))?;
    }
    archive.into_inner()
}
