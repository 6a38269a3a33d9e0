//! The network namespaces of runs. Each is held by a small container, which closes its routes and then only waits. The
//! run's container joins it, and so never has those routes, or the capability to put them back.
//!
//! Docker takes longer to make a namespace than for all the rest of a container's start, so a spare one is kept ready.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::daemon::{Daemon, Labels};
use super::helpers::Helpers;
use super::network::Network;
use super::routes::Routes;

/// Follows the name of a run's container, in the name of the container that holds its namespace.
pub const HOLDER_SUFFIX: &str = "-network";
/// A namespace keeps the name servers that the host had when it was made.
const MAX_SPARE_AGE: Duration = Duration::from_hours(1);

pub fn holder_of(container: &str) -> String {
    format!("{container}{HOLDER_SUFFIX}")
}

pub struct Namespaces {
    pub network: Network,
    pub routes: Routes,
    daemon: Daemon,
    helpers: Helpers,
    /// The ID of the spare's container. It is locked while one is made.
    spare: Mutex<Option<String>>,
    spare_wanted: Notify,
    closing: CancellationToken,
}

impl Namespaces {
    pub async fn open(daemon: Daemon, helpers: Helpers, allows_link_local: bool) -> anyhow::Result<Arc<Self>> {
        let network = Network::new(daemon.clone());
        let routes = Routes::open(daemon.clone(), network.ensure().await?, helpers.clone(), allows_link_local).await?;
        let namespaces = Arc::new(Self {
            network,
            routes,
            daemon,
            helpers,
            spare: Mutex::default(),
            spare_wanted: Notify::new(),
            closing: CancellationToken::new(),
        });
        tokio::spawn(namespaces.clone().keep_a_spare());
        Ok(namespaces)
    }

    /// Returns the ID of the container that holds a new namespace for `container`.
    pub async fn take_for(&self, container: &str) -> anyhow::Result<String> {
        let spare = self.spare.lock().await.take();
        if let Some(id) = spare {
            // It has stopped if the daemon was restarted.
            if self.daemon.is_running(&id).await? {
                self.daemon.rename(&id, &holder_of(container)).await?;
                return Ok(id);
            }
            self.daemon.remove_container(&id).await?;
        }
        self.create_for(container, Labels::new()).await
    }

    /// Like [`Self::take_for`], for a holder with labels, which a spare cannot be given.
    pub async fn create_for(&self, container: &str, labels: Labels) -> anyhow::Result<String> {
        self.create(&holder_of(container), labels).await
    }

    /// Has the next spare made. That takes processor time, so a run asks for it once its worker has started.
    pub fn prepare_next(&self) {
        self.spare_wanted.notify_one();
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.discard(&mut *self.spare.lock().await).await;
        self.network.remove_if_unused().await;
    }

    async fn create(&self, name: &str, labels: Labels) -> anyhow::Result<String> {
        let network = self.network.ensure().await?;
        let routes = self.routes.for_new_container().await;
        self.helpers.hold_namespace(name, network, &routes, labels).await
    }

    /// A server that has had no run has no spare.
    async fn keep_a_spare(self: Arc<Self>) {
        self.spare_wanted.notified().await;
        let mut is_old = false;
        loop {
            let mut spare = self.spare.lock().await;
            if self.closing.is_cancelled() {
                return;
            }
            if is_old {
                self.discard(&mut spare).await;
            }
            if spare.is_none() {
                // If the cause lasts, the next run meets it too, and reports it.
                let name = self.daemon.name(&format!("spare-{}", Uuid::now_v7().simple()));
                *spare = self.create(&name, Labels::new()).await.ok();
            }
            drop(spare);
            is_old = timeout(MAX_SPARE_AGE, self.spare_wanted.notified()).await.is_err();
        }
    }

    async fn discard(&self, spare: &mut Option<String>) {
        if let Some(id) = spare.take()
            && let Err(error) = self.daemon.remove_container(&id).await
        {
            tracing::warn!("a spare container stays until the next start: {error:#}");
        }
    }
}
