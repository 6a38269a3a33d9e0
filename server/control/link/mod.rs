//! Control's end of the link to a worker.

pub mod listener;
pub mod reconnect;
pub mod transfer;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Context, bail};
use futures_util::StreamExt;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, warn};
use uuid::Uuid;
use zeroshot_protocol::link::{Command, Handshake, Report, RequestError, MirrorPack, WorkerRequest};
use zeroshot_worker::host::Stream;

/// When this many reports wait for the ledger, the worker waits too.
const REPORT_BACKLOG: usize = 32;
/// Room for the largest answer, with every character escaped.
pub const MAX_REPORT_BYTES: usize = 8 * zeroshot_graph::MAX_VALUE_BYTES;

/// Dropping it hangs up.
pub struct Link {
    pub requester: Requester,
    /// The one seed that the worker may fetch.
    pub seed: Arc<OnceLock<MirrorPack>>,
    /// Cancelled when the worker says that its pod has been asked to end.
    pub leaving: CancellationToken,
    reports: mpsc::Receiver<(u64, Report)>,
    acknowledged: watch::Sender<u64>,
    stop: CancellationToken,
    pub close: CancellationToken,
}

impl Link {
    pub fn open(socket: Stream, opening: &Handshake, stop: CancellationToken) -> anyhow::Result<Self> {
        let (up, mut down) = tokio::io::split(socket);
        let ((commands, outgoing), (incoming, reports)) = (mpsc::channel(16), mpsc::channel(REPORT_BACKLOG));
        let requester = Requester { commands, waiting: Arc::default(), worker_gone: CancellationToken::new() };
        let link = Self {
            requester,
            seed: Arc::default(),
            leaving: CancellationToken::new(),
            reports,
            acknowledged: watch::Sender::new(0),
            stop,
            close: CancellationToken::new(),
        };
        let (opening, acknowledged) = (serde_json::to_string(opening)?, link.acknowledged.subscribe());
        let (stop, close) = (link.stop.clone(), link.close.clone());
        tokio::spawn(async move {
            close.run_until_cancelled(send_commands(opening, outgoing, acknowledged, stop, &mut down)).await;
            down.shutdown().await
        });
        let (answered, leaving) = (link.requester.clone(), link.leaving.clone());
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

    /// If the worker has gone, the end of its reports tells.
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

    /// For a worker that serves no run: its log goes nowhere.
    pub async fn call(&mut self, request: WorkerRequest) -> anyhow::Result<String> {
        let requester = self.requester.clone();
        tokio::select! {
            Some(outcome) = requester.ask(request) => Ok(outcome?),
            Err(error) = self.next_beyond_the_log() => Err(error),
            else => bail!("the worker gave no answer"),
        }
    }

    pub async fn next_beyond_the_log(&mut self) -> anyhow::Result<Report> {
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

    /// With its number. Nothing, once the worker has gone. Safe to cancel.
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
type Waiting = HashMap<u64, (WorkerRequest, oneshot::Sender<RequestOutcome>)>;

/// Lets anyone ask a worker for a chore. The answer comes only while someone takes the worker's other reports.
#[derive(Clone)]
pub struct Requester {
    commands: mpsc::Sender<Command>,
    waiting: Arc<Mutex<Waiting>>,
    worker_gone: CancellationToken,
}

impl Requester {
    /// Nothing, if the worker has gone.
    pub async fn ask(&self, request: WorkerRequest) -> Option<RequestOutcome> {
        // Not counted, since the worker may still be at one that an earlier server asked for.
        let (number, (answer, outcome)) = (Uuid::new_v4().as_u64_pair().1, oneshot::channel());
        self.waiting().insert(number, (request.clone(), answer));
        self.commands.send(Command::Request { number, request }).await.ok()?;
        tokio::select! {
            biased;
            outcome = outcome => outcome.ok(),
            () = self.worker_gone.cancelled() => None,
        }
    }

    pub fn awaited(&self, number: u64) -> Option<WorkerRequest> {
        self.waiting().get(&number).map(|(request, _)| request.clone())
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn send_commands(
    opening: String,
    mut commands: mpsc::Receiver<Command>,
    mut acknowledged: watch::Receiver<u64>,
    stop: CancellationToken,
    socket: &mut WriteHalf<Stream>,
) -> anyhow::Result<()> {
    socket.write_all((opening + "\n").as_bytes()).await?;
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
                drop(requester.waiting().remove(&number).map(|(_, asker)| asker.send(outcome)));
            }
            (_, Report::Leaving) => leaving.cancel(),
            // Once the link is dropped, the worker's last reports are read only so that it can exit.
            report => drop(reports.send(report).await),
        }
    }
    Ok(())
}
