//! The image, the specification and the restrictions of a run's container.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::bail;
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigCgroupnsModeEnum, HostConfigLogConfig, ImageInspect,
    Mount, MountType,
};
use bollard::query_parameters::{InspectImageOptions, UploadToContainerOptions};
use futures_util::StreamExt;
use uuid::Uuid;
use zeroshot_protocol::link::{SetupImageUse, TOKEN_VARIABLE};
use zeroshot_worker::host::SETUP_FILES;

use super::daemon::{Daemon, Labels};
use super::worker_files::{LINK_FOLDER, PROGRAM, WORKER_FOLDER};
use crate::body_writer::BodyWriter;
use crate::config::{Limits, SYSTEM_PATH};
use crate::link::listener::SOCKET_NAME;
use crate::placement::common::CAPABILITIES;

/// Where a container that will become an image finds its token. An image would keep its variables.
const TOKEN_FILE: &str = "/.zeroshot/token";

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
            daemon.create_container(&name, body).await?;
            let mut output = daemon.start_attached(&name).await?;
            while let Some(chunk) = output.next().await {
                out.send(chunk.map_err(|error| daemon.describe_error(error))?.into_bytes()).await?;
            }
            daemon.wait_for_exit(&name).await
        };
        running.await.and(daemon.remove_container(&name).await)
    }

    pub fn restricted_body(&self, daemon: &Daemon, command: Vec<String>) -> ContainerCreateBody {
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
    /// The container whose network namespace this one joins.
    pub holder: String,
    /// Where the run's volume is mounted.
    pub folders: [&'a Path; 2],
    pub mounts: Vec<Mount>,
    pub labels: Labels,
    pub setup_image: Option<SetupImageUse>,
    pub token: &'a str,
    pub limits: Limits,
    pub max_processes: u32,
}

impl ContainerSpec<'_> {
    pub async fn start(self, daemon: &Daemon) -> anyhow::Result<()> {
        let name = self.name;
        let token_file =
            (self.setup_image == Some(SetupImageUse::Store)).then(|| token_archive(self.token)).transpose()?;
        daemon.create_container(name, self.body(daemon)).await?;
        if let Some(archive) = token_file {
            let root = UploadToContainerOptions { path: "/".to_owned(), ..Default::default() };
            let uploading = daemon.api.upload_to_container(name, Some(root), bollard::body_full(archive.into()));
            uploading.await.map_err(|error| daemon.describe_error(error))?;
        }
        daemon.start_container(name).await
    }

    fn body(self, daemon: &Daemon) -> ContainerCreateBody {
        let mut body = self.image.restricted_body(daemon, worker_command(self.setup_image));
        let memory = i64::try_from(self.limits.memory_bytes).ok();
        if self.setup_image != Some(SetupImageUse::Store) {
            body.env = Some(vec![format!("{TOKEN_VARIABLE}={}", self.token)]);
        }
        body.labels = daemon.labels(self.labels);
        body.host_config = Some(HostConfig {
            network_mode: Some(format!("container:{}", self.holder)),
            mounts: Some([self.mounts, self.folders.map(|folder| volume_at(self.name, folder)).into()].concat()),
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

fn worker_command(setup_image: Option<SetupImageUse>) -> Vec<String> {
    let socket = format!("{LINK_FOLDER}/{SOCKET_NAME}");
    let worker = [PROGRAM, "work", "--dial", &socket, "--private-folder", WORKER_FOLDER];
    let prelude = match setup_image {
        None => return worker.map(String::from).into(),
        Some(SetupImageUse::Store) => format!("export {TOKEN_VARIABLE}=$(<{TOKEN_FILE}); rm {TOKEN_FILE}"),
        // A damaged image is to fail now, while the run can still start from another.
        Some(SetupImageUse::Restore) => format!("ls {SETUP_FILES}/scratch/setup >/dev/null"),
    };
    // With -p, Bash reads no file that the image's variables name.
    let script = format!(r#"{prelude}; exec "$0" "$@""#);
    ["/bin/bash", "-p", "-e", "-c", &script].into_iter().chain(worker).map(String::from).collect()
}

fn token_archive(token: &str) -> std::io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o600);
    header.set_size(token.len() as u64);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, TOKEN_FILE.trim_start_matches('/'), token.as_bytes())?;
    archive.into_inner()
}

pub fn volume_at(name: &str, folder: &Path) -> Mount {
    let source = Some(name.to_owned());
    let target = Some(folder.display().to_string());
    Mount { typ: Some(MountType::VOLUME), source, target, ..Default::default() }
}
