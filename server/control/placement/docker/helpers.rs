//! The only containers with `NET_ADMIN`. They run the server's program from a read-only mount, in the operator's image,
//! so nothing that a run has written runs in them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bollard::models::{ContainerCreateBody, HostConfig};
use futures_util::StreamExt;
use tokio::time::timeout;
use uuid::Uuid;

use super::container::Image;
use super::daemon::{Daemon, Labels};
use super::routes::{ClosedRoutes, ROUTES_LABEL};
use super::worker_files::{PROGRAM, WorkerFiles};

const READY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Helpers {
    pub daemon: Daemon,
    pub image_names: Vec<String>,
    pub files: Arc<WorkerFiles>,
}

impl Helpers {
    /// Starts a container that holds a new namespace on `network`. Returns its ID once the routes are closed.
    pub async fn hold_namespace(
        &self,
        name: &str,
        network: String,
        routes: &ClosedRoutes,
        labels: Labels,
    ) -> anyhow::Result<String> {
        let mut body = self.body(network, [routes.arguments(), vec!["--hold".to_owned()]].concat()).await?;
        // A container that joins a namespace gets its holder's host name.
        body.hostname = Some("zeroshot-run".to_owned());
        body.labels = self.daemon.labels(labels.into_iter().chain([(ROUTES_LABEL, routes.label())]));
        let starting = async {
            let id = self.daemon.create_container(name, body).await?;
            let mut output = self.daemon.start_attached(&id).await?;
            // It prints a line when it is ready.
            if let Some(Ok(_)) =
                timeout(READY_TIMEOUT, output.next()).await.context("its routes were not closed in time")?
            {
                return Ok(id);
            }
            timeout(READY_TIMEOUT, self.daemon.wait_for_exit(&id)).await.context("its output has broken off")??;
            bail!("its container has ended")
        };
        let started = starting.await;
        if started.is_err() {
            // If this fails too, the next server removes the container.
            let _ = self.daemon.remove_container(name).await;
        }
        started.context("cannot set up its network")
    }

    /// Closes more routes in the namespace of a running container.
    pub async fn close_routes(&self, container: &str, routes: &ClosedRoutes) -> anyhow::Result<()> {
        let name = self.daemon.name(&Uuid::now_v7().simple().to_string());
        let body = self.body(format!("container:{container}"), routes.arguments()).await?;
        let closing = async {
            self.daemon.create_container(&name, body).await?;
            self.daemon.start_container(&name).await?;
            self.daemon.wait_for_exit(&name).await
        };
        closing.await.and(self.daemon.remove_container(&name).await)
    }

    async fn body(&self, network: String, arguments: Vec<String>) -> anyhow::Result<ContainerCreateBody> {
        let image = Image::find(&self.daemon, &self.image_names).await?;
        let command = [vec![PROGRAM.to_owned(), "close-routes".to_owned()], arguments].concat();
        let mut body = image.restricted_body(&self.daemon, command);
        body.host_config = Some(HostConfig {
            network_mode: Some(network),
            mounts: Some(self.files.mounts().await?),
            // A holder gives up both by changing its user.
            cap_add: Some(vec!["NET_ADMIN".to_owned(), "SETUID".to_owned()]),
            // So that an init process does not keep them.
            init: Some(false),
            ..body.host_config.unwrap_or_default()
        });
        Ok(body)
    }
}
