//! Where the server itself runs: on the daemon's host, or in one of its containers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use bollard::models::{ContainerInspectResponse, Mount, MountPoint, MountType, PortBinding};
use ipnet::Ipv4Net;

use super::daemon::Daemon;

/// The server's own container. It holds `None` if the server runs on the daemon's host.
pub struct SelfContainer(pub(super) Option<ContainerInspectResponse>);

/// The container's IPv4 address on one of its networks.
pub struct NetworkAddress<'a> {
    pub network: &'a str,
    pub address: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
}

impl SelfContainer {
    pub async fn find(daemon: &Daemon) -> anyhow::Result<Self> {
        match own_container_id(&tokio::fs::read_to_string("/proc/self/mountinfo").await?) {
            Some(id) => daemon.if_found(daemon.api.inspect_container(id, None).await).map(Self),
            None => Ok(Self(None)),
        }
    }

    /// The image's ID, and then the name that it was started by. With containerd's image store, a rebuild under that
    /// name drops the ID though a container uses it.
    pub fn image_names(&self) -> Vec<String> {
        let Some(own) = &self.0 else { return Vec::new() };
        let name = own.config.as_ref().and_then(|config| config.image.clone());
        own.image.clone().into_iter().chain(name).collect()
    }

    pub fn addresses(&self) -> impl Iterator<Item = NetworkAddress<'_>> {
        let networks = self.0.iter().filter_map(|own| own.network_settings.as_ref()?.networks.as_ref()).flatten();
        networks.filter_map(|(network, endpoint)| {
            let prefix_length = u8::try_from(endpoint.ip_prefix_len?).ok()?;
            let address = Ipv4Net::new(endpoint.ip_address.as_ref()?.parse().ok()?, prefix_length).ok()?;
            let gateway = endpoint.gateway.as_ref().and_then(|gateway| gateway.parse().ok());
            Some(NetworkAddress { network, address, gateway })
        })
    }

    pub fn publishes_a_port(&self) -> bool {
        self.bindings().next().is_some()
    }

    fn bindings(&self) -> impl Iterator<Item = &PortBinding> {
        let ports = self.0.iter().filter_map(|own| own.network_settings.as_ref()?.ports.as_ref()).flatten();
        ports.filter_map(|(_, bindings)| bindings.as_ref()).flatten()
    }

    /// A run that came in through a relay of Docker's would look like the host's own user, and the API gives root
    /// there.
    pub fn check_runs_cannot_reach_api(&self, daemon: &Daemon, api: SocketAddr) -> anyhow::Result<()> {
        ensure!(
            !daemon.is_rootless || self.0.is_some() || api.ip().is_loopback(),
            "a rootless daemon's containers come from this machine's own address, so --listen must be on loopback"
        );
        ensure!(
            !daemon.is_desktop,
            "Docker Desktop lets containers reach the host's loopback, and so this server's API. Use Docker Engine"
        );
        for binding in self.bindings() {
            let address = binding.host_ip.as_deref().unwrap_or_default();
            let port = binding.host_port.as_deref().unwrap_or_default();
            if !address.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
                bail!(
                    "runs could reach the server at {address}:{port}. Publish it on loopback: -p 127.0.0.1:{port}:8080"
                );
            }
        }
        Ok(())
    }

    /// A read-only mount that gives a run's container the server's `path`, and nothing else.
    pub fn mount_for(&self, path: &Path, target: &str) -> anyhow::Result<Mount> {
        let (kind, source) = match &self.0 {
            None => (MountType::BIND, path.display().to_string()),
            Some(own) => {
                let enclosing =
                    own.mounts.iter().flatten().filter_map(|mount| Some((mount, path_within(path, mount)?)));
                let nearest = enclosing.min_by_key(|(_, rest)| rest.as_os_str().len());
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
        Ok(Mount {
            typ: Some(kind),
            source: Some(source),
            target: Some(target.to_owned()),
            read_only: Some(true),
            ..Default::default()
        })
    }
}

/// Whether this process is in a container to which its host's connections come from the gateway. That is not so under
/// Podman, a rootless daemon or a desktop's virtual machine, which relay them from addresses of their own.
pub fn is_behind_docker_engine() -> bool {
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let mounts = read("/proc/self/mountinfo");
    let kernel = read("/proc/sys/kernel/osrelease").to_lowercase();
    let is_docker_container = own_container_id(&mounts).is_some_and(|id| mounts.contains(&format!("/{id}/hostname ")));
    let uses_host_user_ids = read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    let is_desktop = ["linuxkit", "microsoft", "orbstack"].iter().any(|name| kernel.contains(name));
    is_docker_container && uses_host_user_ids && !is_desktop
}

fn path_within<'a>(path: &'a Path, mount: &MountPoint) -> Option<&'a Path> {
    path.strip_prefix(mount.destination.as_deref()?).ok()
}

/// An engine mounts `/etc/hostname` from a folder that has the container's ID in its path.
fn own_container_id(mounts: &str) -> Option<&str> {
    let source = mounts.lines().find_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let source = fields.next()?;
        let mount_point = fields.next()?;
        (mount_point == "/etc/hostname").then_some(source)
    })?;
    source.split('/').rfind(|part| part.len() == 64 && part.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
