//! Control's end of the link to a worker.

pub mod listener;
pub mod reconnect;
pub mod transfer;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, bail};
use futures_util::StreamExt;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, warn};
use uuid::Uuid;
use zeroshot_protocol::link::{Command, Handshake, MirrorPack, Report, RequestError, WorkerRequest};
use zeroshot_worker::host::Stream;

const COMMAND_BACKLOG: usize = 16;
/// When this many reports wait for the ledger, the worker waits too.
const REPORT_BACKLOG: usize = 32;
/// Room for the largest answer, with every character escaped.
pub const MAX_REPORT_BYTES: usize = 8 * zeroshot_graph::MAX_VALUE_BYTES;

/// What a worker in a container or a pod may fetch, beside its chain's layers.
#[derive(Clone, Default)]
pub struct Offers {
    pub mirror_pack: Option<MirrorPack>,
    /// The folder of a cache entry.
    pub cache_entry: Option<PathBuf>,
}

/// Dropping it hangs up.
pub struct Link {
    pub requester: Requester,
    pub offers: watch::Sender<Offers>,
    /// Cancelled when the worker says that its pod has been asked to end.
    pub leaving: CancellationToken,
    /// Whether the worker has said that all of the run's processes are gone.
    pub has_stopped: bool,
    reports: mpsc::Receiver<(u64, Report)>,
    acknowledged: watch::Sender<u64>,
    stop: CancellationToken,
    pub close: CancellationToken,
}

impl Link {
    pub fn open(socket: Stream, handshake: &Handshake, stop: CancellationToken) -> anyhow::Result<Self> {
        let (up, mut down) = tokio::io::split(socket);
        let (commands, outgoing) = mpsc::channel(COMMAND_BACKLOG);
        let (incoming, reports) = mpsc::channel(REPORT_BACKLOG);
        let requester = Requester { commands, pending: Arc::default(), worker_gone: CancellationToken::new() };
        let link = Self {
            requester,
            offers: watch::Sender::default(),
            leaving: CancellationToken::new(),
            has_stopped: false,
            reports,
            acknowledged: watch::Sender::new(0),
            stop,
            close: CancellationToken::new(),
        };
        let handshake = serde_json::to_string(handshake)?;
        let acknowledged = link.acknowledged.subscribe();
        let stop = link.stop.clone();
        let close = link.close.clone();
        tokio::spawn(async move {
            close.run_until_cancelled(send_commands(handshake, outgoing, acknowledged, stop, &mut down)).await;
            down.shutdown().await
        });
        let answered = link.requester.clone();
        let leaving = link.leaving.clone();
        let receiving = async move {
            if let Err(error) = receive_reports(up, &incoming, &answered, &leaving).await {
                warn!("the link to the worker broke: {error:#}");
            }
            answered.worker_gone.cancel();
        };
        tokio::spawn(receiving.in_current_span());
        Ok(link)
    }

    /// Runs `task` until this is dropped.
    pub fn while_open(&self, task: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.close.clone().run_until_cancelled_owned(task));
    }

    pub fn has_ended(&self) -> bool {
        self.requester.worker_gone.is_cancelled()
    }

    /// Lets the worker forget the reports up to this number.
    pub fn acknowledge(&self, number: u64) {
        self.acknowledged.send_if_modified(|last| std::mem::replace(last, number) != number);
    }

    /// A worker that has gone is noticed by the end of its reports, not here.
    pub async fn send(&self, commands: Vec<Command>) {
        for command in commands {
            let _ = self.requester.commands.send(command).await;
        }
    }

    /// Sends [`Command::Stop`], unless the run's own stop has done so.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn has_report(&self) -> bool {
        !self.reports.is_empty()
    }

    /// Sends a request and waits for its answer. This is for a helper, whose log goes nowhere.
    pub async fn call(&mut self, request: WorkerRequest) -> anyhow::Result<String> {
        let requester = self.requester.clone();
        tokio::select! {
            Some(outcome) = requester.ask(request) => Ok(outcome?),
            Err(error) = self.next_after_logs() => Err(error),
            else => bail!("the worker gave no answer"),
        }
    }

    pub async fn next_after_logs(&mut self) -> anyhow::Result<Report> {
        loop {
            let (number, report) = self.next_report().await.context("the worker ended unexpectedly")?;
            self.acknowledge(number);
            match report {
                Report::Log(_) => {}
                Report::Broken { cause } | Report::OutOfSpace { cause } => bail!(cause),
                report => return Ok(report),
            }
        }
    }

    /// The next report, with its number. `None` once the worker has gone. Safe to cancel.
    pub async fn next_report(&mut self) -> Option<(u64, Report)> {
        self.reports.recv().await
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close.cancel();
    }
}

type RequestOutcome = Result<String, RequestError>;
type Pending = HashMap<u64, (WorkerRequest, oneshot::Sender<RequestOutcome>)>;

/// Lets anyone send a worker a request. The answer comes only while someone takes the worker's other reports.
#[derive(Clone)]
pub struct Requester {
    commands: mpsc::Sender<Command>,
    pending: Arc<Mutex<Pending>>,
    worker_gone: CancellationToken,
}

impl Requester {
    /// `None` if the worker has gone.
    pub async fn ask(&self, request: WorkerRequest) -> Option<RequestOutcome> {
        // The number is random, since the worker may still be busy with a request from an earlier server.
        let number = Uuid::new_v4().as_u64_pair().1;
        let (answer, outcome) = oneshot::channel();
        self.pending().insert(number, (request.clone(), answer));
        self.commands.send(Command::Request { number, request }).await.ok()?;
        tokio::select! {
            biased;
            outcome = outcome => outcome.ok(),
            () = self.worker_gone.cancelled() => None,
        }
    }

    pub fn awaited(&self, number: u64) -> Option<WorkerRequest> {
        self.pending().get(&number).map(|(request, _)| request.clone())
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn send_commands(
    handshake: String,
    mut commands: mpsc::Receiver<Command>,
    mut acknowledged: watch::Receiver<u64>,
    stop: CancellationToken,
    socket: &mut WriteHalf<Stream>,
) -> anyhow::Result<()> {
    socket.write_all((handshake + "\n").as_bytes()).await?;
    let mut has_stopped = false;
    loop {
        let command = tokio::select! {
            biased;
            () = stop.cancelled(), if !has_stopped => Command::Stop,
            Some(command) = commands.recv() => command,
            Ok(()) = acknowledged.changed() => Command::Acknowledge(*acknowledged.borrow_and_update()),
            else => return Ok(()),
        };
        has_stopped |= matches!(command, Command::Stop);
        socket.write_all((serde_json::to_string(&command)? + "\n").as_bytes()).await?;
    }
}

async fn receive_reports(
    socket: ReadHalf<Stream>,
    reports: &mpsc::Sender<(u64, Report)>,
    requester: &Requester,
    leaving: &CancellationToken,
) -> anyhow::Result<()> {
    let mut lines = FramedRead::new(socket, LinesCodec::new_with_max_length(MAX_REPORT_BYTES));
    while let Some(line) = lines.next().await {
        // A worker that ends with commands unread resets the connection.
        if matches!(&line, Err(LinesCodecError::Io(error)) if error.kind() == ErrorKind::ConnectionReset) {
            break;
        }
        match serde_json::from_str(&line?)? {
            (_, Report::Response { number, outcome }) => {
                if let Some((_, asker)) = requester.pending().remove(&number) {
                    // The asker may have stopped waiting.
                    let _ = asker.send(outcome);
                }
            }
            (_, Report::Leaving) => leaving.cancel(),
            // Once the link is dropped, the worker's last reports are read only so that it can exit.
            report => {
                let _ = reports.send(report).await;
            }
        }
    }
    Ok(())
}
