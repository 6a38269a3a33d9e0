//! Waits for the workers of one pod to connect, and asks the cluster for the reason when none does.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};
use zeroshot_protocol::link::{ConnectionKind, Handshake};
use zeroshot_worker::host::Stream;

use super::cluster::Cluster;
use super::pod_state::PodState;
use crate::link::listener::Incoming;
use crate::link::reconnect::Session;
use crate::link::transfer::send_line;

/// The API is polled only while a pod is awaited, so a healthy run causes no requests.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A registry's transient error has passed by then, and a wrong image name will never work.
const PULL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the worker of a running pod may take to connect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(45);

/// A link connection from a pod's worker, with what the worker said about itself.
pub struct PodConnection {
    pub stream: Stream,
    pub version: u32,
    pub has_assignment: bool,
    /// How the pod's previous worker ended, if it had one.
    pub predecessor: Option<String>,
}

pub struct PodConnector {
    cluster: Cluster,
    job: String,
    connections: mpsc::Receiver<PodConnection>,
}

impl PodConnector {
    /// Also returns the pod's other connections, which transfer layers and patches.
    pub fn open(cluster: Cluster, job: String, incoming: mpsc::Receiver<Incoming>) -> (Self, mpsc::Receiver<Incoming>) {
        let (link_sender, connections) = mpsc::channel(1);
        let (transfer_sender, transfers) = mpsc::channel(4);
        tokio::spawn(route_by_kind(incoming, link_sender, transfer_sender));
        (Self { cluster, job, connections }, transfers)
    }

    /// The error says what has become of the pod. `delays` receives the reasons for a long wait.
    pub async fn connect(
        &mut self,
        timeout: Duration,
        delays: &watch::Sender<String>,
    ) -> anyhow::Result<PodConnection> {
        tokio::select! {
            connection = next_connection(&mut self.connections) => Ok(connection),
            error = poll_until_failure(&self.cluster, &self.job, timeout, delays) => Err(error),
        }
    }

    /// Carries `session` over `connection` and those that replace it. Ends only when the worker is gone, with the
    /// cause.
    pub async fn keep_connected(
        &mut self,
        mut session: Session,
        mut connection: PodConnection,
        timeout: Duration,
    ) -> anyhow::Result<()> {
        loop {
            let replacement = tokio::select! {
                () = session.relay(connection.stream) => None,
                // The worker has noticed a break first.
                replacement = next_connection(&mut self.connections) => Some(replacement),
            };
            connection = match replacement {
                Some(replacement) => replacement,
                None => self.connect(timeout, &Default::default()).await.context("The run's pod is lost")?,
            };
            if !connection.has_assignment {
                let exit = connection.predecessor.as_deref().unwrap_or("its link, before it began");
                bail!("The run's worker ended with {exit}");
            }
        }
    }

    /// Connects to a worker that has no run, which proves that the run has no process left in the pod. A worker that
    /// has a run is told to exit, and the pod replaces it.
    pub async fn connect_to_idle_worker(&mut self) -> anyhow::Result<PodConnection> {
        loop {
            let mut connection =
                self.connect(CONNECT_TIMEOUT, &Default::default()).await.context("The run's pod is out of reach")?;
            if !connection.has_assignment {
                return Ok(connection);
            }
            let _ = send_line(&mut connection.stream, Handshake::Dismiss).await;
        }
    }

    /// Returns when the run has no process left in the pod.
    pub async fn kill_leftovers(mut self) -> anyhow::Result<()> {
        match self.connect_to_idle_worker().await {
            Err(error) if self.cluster.pod_state(&self.job).await?.may_be_running()? => Err(error),
            _ => Ok(()),
        }
    }
}

/// A connection that finds its channel full is closed, and the worker tries again.
async fn route_by_kind(
    mut incoming: mpsc::Receiver<Incoming>,
    links: mpsc::Sender<PodConnection>,
    transfers: mpsc::Sender<Incoming>,
) {
    loop {
        let connection = tokio::select! {
            Some(connection) = incoming.recv() => connection,
            () = links.closed() => return,
        };
        if let ConnectionKind::PodLink { version, has_assignment, predecessor } = connection.kind {
            let stream = connection.stream.into_inner();
            let _ = links.try_send(PodConnection { stream, version, has_assignment, predecessor });
        } else {
            let _ = transfers.try_send(connection);
        }
    }
}

async fn next_connection(connections: &mut mpsc::Receiver<PodConnection>) -> PodConnection {
    match connections.recv().await {
        Some(connection) => connection,
        None => std::future::pending().await,
    }
}

/// Returns when the pod has ended, its image cannot be pulled, or `timeout` has passed.
async fn poll_until_failure(
    cluster: &Cluster,
    job: &str,
    timeout: Duration,
    delays: &watch::Sender<String>,
) -> anyhow::Error {
    let started = Instant::now();
    let mut first_pull_failure = None;
    loop {
        sleep(POLL_INTERVAL).await;
        let state = cluster.pod_state(job).await;
        let is_normal = matches!(state, Ok(PodState::Starting | PodState::Running));
        let cause = match state {
            Ok(PodState::Ended(cause)) => return anyhow!(cause),
            Ok(PodState::Starting) => format!("it is still starting; see `kubectl describe pod {job}`"),
            Ok(PodState::Running) => "its worker does not reach --link-address".to_owned(),
            Ok(PodState::Waiting(cause) | PodState::Unreachable(cause)) => cause,
            Ok(PodState::PullFailed(cause)) => {
                if first_pull_failure.get_or_insert(Instant::now()).elapsed() >= PULL_TIMEOUT {
                    return anyhow!(cause);
                }
                cause
            }
            Err(error) => format!("{error:#}"),
        };
        if started.elapsed() >= timeout {
            return anyhow!("after {}, {cause}", humantime::format_duration(timeout));
        }
        let notice = format!("Waiting for the run's pod: {cause}");
        if !is_normal && *delays.borrow() != notice {
            delays.send_replace(notice);
        }
    }
}
