//! Where the server itself lives: on the daemon's host, or in one of its containers.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use bollard::models::{ContainerInspectResponse, Mount, MountPoint, MountType, PortBinding};

use super::daemon::Daemon;

pub struct Home(pub(super) Option<ContainerInspectResponse>);

impl Home {
    pub async fn find(daemon: &Daemon) -> anyhow::Result<Self> {
        match own_container(&tokio::fs::read_to_string("/proc/self/mountinfo").await?) {
            Some(id) => daemon.found(daemon.api.inspect_container(id, None).await).map(Self),
            None => Ok(Self(None)),
        }
    }

    /// Its ID, and then the name by which it was started. With containerd's image store, a rebuild under that name
    /// drops the ID though a container uses it.
    pub fn image_names(&self) -> Vec<String> {
        let Some(own) = &self.0 else { return Vec::new() };
        let name = own.config.as_ref().and_then(|config| config.image.clone());
        own.image.clone().into_iter().chain(name).collect()
    }

    pub fn publishes_a_port(&self) -> bool {
        self.bindings().next().is_some()
    }

    fn bindings(&self) -> impl Iterator<Item = &PortBinding> {
        let ports = self.0.iter().filter_map(|own| own.network_settings.as_ref()?.ports.as_ref()).flatten();
        ports.filter_map(|(_, bindings)| bindings.as_ref()).flatten()
    }

    /// A run that came in through a relay of Docker's would look like the host's own user, and the API is root there.
    pub fn check_api_is_out_of_reach(&self, daemon: &Daemon, api: SocketAddr) -> anyhow::Result<()> {
        ensure!(
            !daemon.is_rootless || self.0.is_some() || api.ip().is_loopback(),
            "a rootless daemon's containers come from this machine's own address, so --listen must be on loopback"
        );
        ensure!(
            !daemon.is_desktop,
            "Docker Desktop lets containers reach the host's loopback, and so this server's API. Use Docker Engine"
        );
        for binding in self.bindings() {
            let [address, port] =
                [&binding.host_ip, &binding.host_port].map(|part| part.as_deref().unwrap_or_default());
            if !address.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
                bail!(
                    "runs could reach the server at {address}:{port}. Publish it on loopback: -p 127.0.0.1:{port}:8080"
                );
            }
        }
        Ok(())
    }

    /// How a run's container gets what the server has at `path`, and nothing beside it.
    pub fn share(&self, path: &Path, target: &str) -> anyhow::Result<Mount> {
        let (kind, source) = match &self.0 {
            None => (MountType::BIND, path.display().to_string()),
            Some(own) => {
                let around = own.mounts.iter().flatten().filter_map(|mount| Some((mount, rest_of(path, mount)?)));
                let nearest = around.min_by_key(|(_, rest)| rest.as_os_str().len());
                match nearest.with_context(|| format!("runs need {}, so it must be in a volume", path.display()))? {
                    (MountPoint { name: Some(volume), .. }, rest) if rest == "" => (MountType::VOLUME, volume.clone()),
                    // Engines before 26 cannot mount a part of a volume, but its folder is on the host too.
                    (MountPoint { source, .. }, rest) => {
                        let whole = Path::new(source.as_deref().unwrap_or_default()).join(rest);
                        (MountType::BIND, whole.components().as_path().display().to_string())
                    }
                }
            }
        };
        let (source, target) = (Some(source), Some(target.to_owned()));
        Ok(Mount { typ: Some(kind), source, target, read_only: Some(true), ..Default::default() })
    }
}

/// Whether this process is in a container to which its host's connections come from the gateway. That is not so under
/// Podman, a rootless daemon or a desktop's virtual machine, which relay them from addresses of their own.
pub fn is_behind_docker_engine() -> bool {
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let (mounts, kernel) = (read("/proc/self/mountinfo"), read("/proc/sys/kernel/osrelease").to_lowercase());
    let is_dockers = own_container(&mounts).is_some_and(|id| mounts.contains(&format!("/{id}/hostname ")));
    let has_the_hosts_users = read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    let is_desktop = ["linuxkit", "microsoft", "orbstack"].iter().any(|name| kernel.contains(name));
    is_dockers && has_the_hosts_users && !is_desktop
}

fn rest_of<'a>(path: &'a Path, mount: &MountPoint) -> Option<&'a Path> {
    path.strip_prefix(mount.destination.as_deref()?).ok()
}

/// An engine mounts `/etc/hostname` from a folder that has the container's ID in its path.
fn own_container(mounts: &str) -> Option<&str> {
    let mut fields = mounts.lines().map(|line| line.split(' ').skip(3));
    let source = fields.find_map(|mut fields| fields.next().filter(|_| fields.next() == Some("/etc/hostname")))?;
    source.split('/').rfind(|part| part.len() == 64 && part.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
