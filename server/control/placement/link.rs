//! Control's end of the link to a worker.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{Instrument, warn};
use zeroshot_protocol::link::{Assignment, Chore, ChoreError, Command, Report};

/// When this many reports wait for the ledger, the worker waits too.
const REPORT_BACKLOG: usize = 32;
/// Room for the largest answer, with every character escaped.
const MAX_REPORT_BYTES: usize = 8 * zeroshot_graph::MAX_VALUE_BYTES;

/// Dropping it tells the worker to exit.
pub struct Link {
    pub chores: Chores,
    reports: mpsc::Receiver<Report>,
    stop: CancellationToken,
    _close_on_drop: DropGuard,
}

impl Link {
    pub fn open(
        socket: std::os::unix::net::UnixStream,
        assignment: &Assignment,
        stop: CancellationToken,
    ) -> anyhow::Result<Self> {
        socket.set_nonblocking(true)?;
        let (up, down) = UnixStream::from_std(socket)?.into_split();
        let ((commands, outgoing), (incoming, reports)) = (mpsc::channel(16), mpsc::channel(REPORT_BACKLOG));
        let (chores, close) = (
            Chores { commands, waiting: Arc::default(), worker_gone: CancellationToken::new() },
            CancellationToken::new(),
        );
        let sending = send_commands(serde_json::to_string(assignment)?, outgoing, stop.clone(), down);
        tokio::spawn(close.clone().run_until_cancelled_owned(sending));
        let answered = chores.clone();
        let receiving = async move {
            if let Err(error) = receive_reports(up, incoming, &answered).await {
                warn!("the link to the worker broke: {error:#}");
            }
            answered.worker_gone.cancel();
        };
        tokio::spawn(receiving.in_current_span());
        Ok(Self { chores, reports, stop, _close_on_drop: close.drop_guard() })
    }

    /// If the worker has gone, the end of its reports tells.
    pub async fn send(&self, commands: Vec<Command>) {
        for command in commands {
            let _ = self.chores.commands.send(command).await;
        }
    }

    /// Sends [`Command::Stop`], unless the run's own stop has done so.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn has_report(&self) -> bool {
        !self.reports.is_empty()
    }

    /// Nothing, once the worker has gone. Safe to cancel.
    pub async fn next_report(&mut self) -> Option<Report> {
        self.reports.recv().await
    }
}

type ChoreOutcome = Result<String, ChoreError>;

/// Lets anyone ask a worker for a chore. The answer comes only while someone takes the worker's other reports.
#[derive(Clone)]
pub struct Chores {
    commands: mpsc::Sender<Command>,
    waiting: Arc<Mutex<HashMap<u64, oneshot::Sender<ChoreOutcome>>>>,
    worker_gone: CancellationToken,
}

impl Chores {
    /// Nothing, if the worker has gone.
    pub async fn ask(&self, chore: Chore) -> Option<ChoreOutcome> {
        static NUMBERS: AtomicU64 = AtomicU64::new(1);
        let (number, (answer, outcome)) = (NUMBERS.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.waiting().insert(number, answer);
        self.commands.send(Command::Do { number, chore }).await.ok()?;
        tokio::select! {
            biased;
            outcome = outcome => outcome.ok(),
            () = self.worker_gone.cancelled() => None,
        }
    }

    fn waiting(&self) -> MutexGuard<'_, HashMap<u64, oneshot::Sender<ChoreOutcome>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn send_commands(
    assignment: String,
    mut commands: mpsc::Receiver<Command>,
    stop: CancellationToken,
    mut socket: OwnedWriteHalf,
) -> anyhow::Result<()> {
    socket.write_all((assignment + "\n").as_bytes()).await?;
    let mut has_stopped = false;
    loop {
        let command = tokio::select! {
            biased;
            () = stop.cancelled(), if !has_stopped => Command::Stop,
            Some(command) = commands.recv() => command,
            else => return Ok(()),
        };
        has_stopped |= matches!(command, Command::Stop);
        socket.write_all((serde_json::to_string(&command)? + "\n").as_bytes()).await?;
    }
}

async fn receive_reports(socket: OwnedReadHalf, reports: mpsc::Sender<Report>, chores: &Chores) -> anyhow::Result<()> {
    let mut lines = FramedRead::new(socket, LinesCodec::new_with_max_length(MAX_REPORT_BYTES));
    while let Some(line) = lines.next().await {
        match serde_json::from_str(&line?)? {
            Report::Done { number, outcome } => drop(chores.waiting().remove(&number).map(|asker| asker.send(outcome))),
            // Once the link is dropped, the worker's last reports are read only so that it can exit.
            report => drop(reports.send(report).await),
        }
    }
    Ok(())
}
