//! The network of this server's runs. They reach the outside, but not each other, and no other network of Docker's.
//!
//! A network for each run would do as much, but a daemon has addresses for only about thirty.

use std::net::IpAddr;

use anyhow::Context;
use bollard::models::{NetworkCreateRequest, NetworkInspect};
use ipnet::IpNet;
use tokio::sync::{Mutex, watch};

use super::daemon::Daemon;

const ICC_OPTION: &str = "com.docker.network.bridge.enable_icc";
const MTU_OPTION: &str = "com.docker.network.driver.mtu";

pub struct Network {
    daemon: Daemon,
    name: String,
    /// Serializes creation, since an old engine lets two networks have the same name.
    creation_lock: Mutex<()>,
    /// Each subnet with its gateway, which is the host.
    subnets: watch::Sender<Vec<(IpNet, Option<IpAddr>)>>,
}

impl Network {
    pub fn new(daemon: Daemon) -> Self {
        Self { name: daemon.name("runs"), daemon, creation_lock: Mutex::default(), subnets: Default::default() }
    }

    /// Creates the network if it is missing, as after `docker network prune`. Returns its name.
    pub async fn ensure(&self) -> anyhow::Result<String> {
        let _guard = self.creation_lock.lock().await;
        let network = match self.inspect(&self.name).await? {
            Some(network) => network,
            None => self.create().await.context("cannot create the runs' network")?,
        };
        let configs = network.ipam.and_then(|ipam| ipam.config).into_iter().flatten();
        let subnets = configs
            .filter_map(|config| Some((config.subnet?.parse().ok()?, config.gateway.and_then(|ip| ip.parse().ok()))));
        self.subnets.send_replace(subnets.collect());
        Ok(self.name.clone())
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.subnets.borrow().iter().any(|(subnet, gateway)| subnet.contains(&address) && Some(address) != *gateway)
    }

    /// The daemon refuses while a container is on it.
    pub async fn remove_if_unused(&self) {
        let _ = self.daemon.api.remove_network(&self.name).await;
    }

    async fn create(&self) -> anyhow::Result<NetworkInspect> {
        // The daemon's MTU applies only to its default network, and large packets would be lost without it.
        let mut options = self.inspect("bridge").await?.and_then(|default| default.options).unwrap_or_default();
        options.retain(|option, _| option == MTU_OPTION);
        options.insert(ICC_OPTION.to_owned(), "false".to_owned());
        let request = NetworkCreateRequest {
            name: self.name.clone(),
            driver: Some("bridge".to_owned()),
            enable_ipv6: Some(false),
            options: Some(options),
            labels: self.daemon.labels([]),
            ..Default::default()
        };
        self.daemon.api.create_network(request).await.map_err(|error| self.daemon.describe_error(error))?;
        self.inspect(&self.name).await?.context("it was removed at once")
    }

    async fn inspect(&self, name: &str) -> anyhow::Result<Option<NetworkInspect>> {
        self.daemon.if_found(self.daemon.api.inspect_network(name, None).await)
    }
}
