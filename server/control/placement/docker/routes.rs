//! The subnets to which runs have no route: link-local addresses, and the networks of the server's own container.
//!
//! Docker's firewall is not enough to keep runs from the server. The engine takes its rules out for a moment whenever any
//! network is created, and a run's connection then arrives from the gateway, like one of the host's.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context;
use futures_util::future::try_join_all;
use ipnet::Ipv4Net;
use tokio::sync::{Mutex, RwLock, RwLockReadGuard};
use zeroshot_worker::host::LINK_LOCAL;

use super::daemon::Daemon;
use super::helpers::Helpers;
use super::self_container::SelfContainer;

/// The arguments of the [`ClosedRoutes`] with which a container started.
pub const ROUTES_LABEL: &str = "zeroshot-target.closed-routes";

#[derive(Default, PartialEq)]
pub struct ClosedRoutes {
    subnets: Vec<Ipv4Net>,
    /// The gateways in those subnets. They are the host, which runs may reach.
    gateways: Vec<Ipv4Addr>,
}

impl ClosedRoutes {
    /// For the subcommand `close-routes`.
    pub fn arguments(&self) -> Vec<String> {
        let exceptions = self.gateways.iter().map(|gateway| format!("--except={gateway}"));
        self.subnets.iter().map(Ipv4Net::to_string).chain(exceptions).collect()
    }

    pub fn label(&self) -> String {
        self.arguments().join(" ")
    }
}

pub struct Routes {
    daemon: Daemon,
    runs_network: String,
    helpers: Helpers,
    allows_link_local: bool,
    /// A container starts under the read lock, so that no update misses it.
    closed: RwLock<ClosedRoutes>,
    /// The server's addresses that it had at an update.
    known_addresses: Mutex<HashSet<IpAddr>>,
    late_closures: AtomicU64,
}

impl Routes {
    /// Also closes the routes of the runs that an earlier server left, whose container may have had other networks.
    pub async fn open(
        daemon: Daemon,
        runs_network: String,
        helpers: Helpers,
        allows_link_local: bool,
    ) -> anyhow::Result<Self> {
        let routes = Self {
            daemon,
            runs_network,
            helpers,
            allows_link_local,
            closed: RwLock::default(),
            known_addresses: Mutex::default(),
            late_closures: AtomicU64::new(0),
        };
        routes.update(&mut *routes.known_addresses.lock().await).await?;
        Ok(routes)
    }

    /// The guard must be held until the new container's routes are closed.
    pub async fn for_new_container(&self) -> RwLockReadGuard<'_, ClosedRoutes> {
        self.closed.read().await
    }

    /// See [`crate::placement::Placement::close_routes_to`].
    pub async fn close_to(&self, address: IpAddr) -> anyhow::Result<u64> {
        if !address.is_loopback() {
            let mut known = self.known_addresses.lock().await;
            // A network can be attached to the server's container at any time.
            if !known.contains(&address) {
                self.update(&mut known).await?;
                known.insert(address);
            }
        }
        Ok(self.late_closures.load(SeqCst))
    }

    async fn update(&self, known_addresses: &mut HashSet<IpAddr>) -> anyhow::Result<()> {
        let server = SelfContainer::find(&self.daemon).await?;
        let wanted = self.wanted_for(&server).await?;
        if *self.closed.read().await != wanted {
            let mut closed = self.closed.write().await;
            if server.addresses().next().is_some() {
                self.close_in_existing_containers(&wanted).await?;
            }
            *closed = wanted;
        }
        known_addresses.extend(server.addresses().map(|own| IpAddr::from(own.address.addr())));
        Ok(())
    }

    async fn wanted_for(&self, server: &SelfContainer) -> anyhow::Result<ClosedRoutes> {
        let mut wanted = ClosedRoutes::default();
        if !self.allows_link_local {
            wanted.subnets.push(LINK_LOCAL);
        }
        // On their own network, runs keep their addresses, by which the server refuses them.
        for own in server.addresses().filter(|own| own.network != self.runs_network) {
            let network = self.daemon.if_found(self.daemon.api.inspect_network(own.network, None).await)?;
            if network.and_then(|network| network.driver).as_deref() == Some("bridge") {
                // The next server's container may get any address there.
                wanted.subnets.push(own.address.trunc());
                wanted.gateways.extend(own.gateway);
            } else {
                // The subnet of a macvlan is the operator's own network, which runs may reach.
                wanted.subnets.push(own.address.addr().into());
            }
        }
        wanted.subnets.sort();
        wanted.gateways.sort();
        Ok(wanted)
    }

    async fn close_in_existing_containers(&self, wanted: &ClosedRoutes) -> anyhow::Result<()> {
        let mut containers = self.daemon.own_containers_on(&self.runs_network).await?;
        containers.retain(|(_, labels)| labels.get(ROUTES_LABEL) != Some(&wanted.label()));
        if !containers.is_empty() {
            try_join_all(containers.iter().map(|(id, _)| self.close_or_stop(id, wanted))).await?;
            self.late_closures.fetch_add(1, SeqCst);
        }
        Ok(())
    }

    /// A namespace whose holder is stopped has no network.
    async fn close_or_stop(&self, container: &str, wanted: &ClosedRoutes) -> anyhow::Result<()> {
        if let Err(error) = self.helpers.close_routes(container, wanted).await
            && self.daemon.kill(container).await.context("cannot keep a run from the server's container")?
        {
            tracing::warn!("the container {container} was stopped, since it could reach the server's: {error:#}");
        }
        Ok(())
    }
}
