//! The network of this server's runs. They reach the outside, but not each other, and no other network of Docker's.
//!
//! A network for each run would do as much, but a daemon has addresses for only about thirty.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::Context;
use bollard::models::{NetworkCreateRequest, NetworkInspect};
use ipnet::IpNet;
use tokio::sync::{Mutex, watch};

use super::daemon::Daemon;

const BETWEEN_CONTAINERS: &str = "com.docker.network.bridge.enable_icc";
const PACKET_SIZE: &str = "com.docker.network.driver.mtu";

pub struct Network {
    daemon: Daemon,
    name: String,
    /// An old engine lets two networks have one name.
    making: Mutex<()>,
    /// Each subnet with its gateway, which is the host.
    subnets: watch::Sender<Vec<(IpNet, Option<IpAddr>)>>,
}

impl Network {
    pub fn new(daemon: Daemon) -> Self {
        Self { name: daemon.name("runs"), daemon, making: Mutex::default(), subnets: Default::default() }
    }

    /// Returns its name. It is looked for each time, since `docker network prune` takes it when it is idle.
    pub async fn ensure(&self) -> anyhow::Result<String> {
        let _alone = self.making.lock().await;
        let network = match self.inspect(&self.name).await? {
            Some(network) => network,
            None => self.create().await.context("cannot create the runs' network")?,
        };
        let configs = network.ipam.and_then(|ipam| ipam.config).into_iter().flatten();
        let subnets =
            configs.filter_map(|it| Some((it.subnet?.parse().ok()?, it.gateway.and_then(|ip| ip.parse().ok()))));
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
        // A daemon's own setting holds for its default network alone, and large packets would be lost without it.
        let mut options = self.inspect("bridge").await?.and_then(|default| default.options).unwrap_or_default();
        options.retain(|option, _| option == PACKET_SIZE);
        options.extend(HashMap::from([(BETWEEN_CONTAINERS.to_owned(), "false".to_owned())]));
        let request = NetworkCreateRequest {
            name: self.name.clone(),
            driver: Some("bridge".to_owned()),
            enable_ipv6: Some(false),
            options: Some(options),
            labels: self.daemon.labels([]),
            ..Default::default()
        };
        self.daemon.api.create_network(request).await.map_err(|error| self.daemon.explain(error))?;
        self.inspect(&self.name).await?.context("it was removed at once")
    }

    async fn inspect(&self, name: &str) -> anyhow::Result<Option<NetworkInspect>> {
        self.daemon.found(self.daemon.api.inspect_network(name, None).await)
    }
}
