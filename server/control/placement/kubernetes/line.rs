//! The way to one pod: the calls of its workers, and the cluster's word on why there are none.

use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};
use zeroshot_protocol::link::{ConnectionKind, Handshake};
use zeroshot_worker::host::Stream;

use super::cluster::Cluster;
use super::standing::Standing;
use crate::link::listener::Incoming;
use crate::link::transfer::send_line;

/// The API is asked only while a pod is awaited, so a healthy run costs it nothing.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A registry's hiccup has passed by then, and a wrong name never will.
const PULL_TIMEOUT: Duration = Duration::from_secs(60);
/// For a pod that is known to run.
const DIAL_TIMEOUT: Duration = Duration::from_secs(45);

pub struct Dial {
    pub stream: Stream,
    pub version: u32,
    pub has_assignment: bool,
    pub predecessor: Option<String>,
}

pub struct Line {
    cluster: Cluster,
    job: String,
    dials: mpsc::Receiver<Dial>,
}

impl Line {
    /// Also returns the calls that are for layers and patches.
    pub fn open(
        cluster: Cluster,
        job: String,
        mut calls: mpsc::Receiver<Incoming>,
    ) -> (Self, mpsc::Receiver<Incoming>) {
        let ((dialed, dials), (other, others)) = (mpsc::channel(1), mpsc::channel(4));
        // A caller for whom there is no room tries again.
        tokio::spawn(async move {
            loop {
                match tokio::select! { Some(call) = calls.recv() => call, () = dialed.closed() => return } {
                    Incoming { purpose: ConnectionKind::PodLink { version, has_assignment, predecessor }, stream } => {
                        drop(dialed.try_send(Dial {
                            stream: stream.into_inner(),
                            version,
                            has_assignment,
                            predecessor,
                        }));
                    }
                    call => drop(other.try_send(call)),
                }
            }
        });
        (Self { cluster, job, dials }, others)
    }

    pub async fn next_dial(&mut self) -> Dial {
        let Some(dial) = self.dials.recv().await else { return std::future::pending().await };
        dial
    }

    /// The error tells what has become of the pod. `delays` hears why it takes so long.
    pub async fn wait(&mut self, time_limit: Duration, delays: &watch::Sender<String>) -> anyhow::Result<Dial> {
        let (cluster, job, began) = (self.cluster.clone(), self.job.clone(), Instant::now());
        let looking = async {
            let mut unpullable_since = None;
            loop {
                sleep(LOOK_INTERVAL).await;
                let (cause, is_news) = match cluster.standing(&job).await {
                    Ok(Standing::Ended(cause)) => return anyhow!(cause),
                    Ok(Standing::Starting) => {
                        (format!("it is still starting; see `kubectl describe pod {job}`"), false)
                    }
                    Ok(Standing::Running) => ("its worker does not reach --link-address".to_owned(), false),
                    Ok(Standing::Waiting(cause) | Standing::Unreachable(cause)) => (cause, true),
                    Ok(Standing::Unpullable(cause)) => match unpullable_since.get_or_insert(Instant::now()).elapsed() {
                        time if time >= PULL_TIMEOUT => return anyhow!(cause),
                        _ => (cause, true),
                    },
                    Err(error) => (format!("{error:#}"), true),
                };
                if began.elapsed() >= time_limit {
                    return anyhow!("after {}, {cause}", humantime::format_duration(time_limit));
                }
                let notice = format!("Waiting for the run's pod: {cause}");
                delays.send_if_modified(|last| is_news && std::mem::replace(last, notice.clone()) != notice);
            }
        };
        tokio::select! {
            dial = self.next_dial() => Ok(dial),
            error = looking => Err(error),
        }
    }

    /// One that has no assignment, and so shows that the pod has no process of the run. Any other is dismissed.
    pub async fn fresh_worker(&mut self) -> anyhow::Result<Dial> {
        loop {
            let mut dial =
                self.wait(DIAL_TIMEOUT, &Default::default()).await.context("The run's pod is out of reach")?;
            if !dial.has_assignment {
                return Ok(dial);
            }
            let _ = send_line(&mut dial.stream, Handshake::Dismiss).await;
        }
    }

    /// Returns when the pod has no process of the run.
    pub async fn vacate(mut self) -> anyhow::Result<()> {
        match self.fresh_worker().await {
            Err(error) if self.cluster.standing(&self.job).await?.may_be_running()? => Err(error),
            _ => Ok(()),
        }
    }
}
