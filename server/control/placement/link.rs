//! Control's end of the link to a worker.

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{Instrument, warn};
use zeroshot_protocol::link::{Assignment, Command, Report};

/// When this many reports wait for the ledger, the worker waits too.
const REPORT_BACKLOG: usize = 32;
/// Room for the largest answer, with every character escaped.
const MAX_REPORT_BYTES: usize = 8 * zeroshot_graph::MAX_VALUE_BYTES;

pub struct Link {
    commands: mpsc::Sender<Command>,
    reports: mpsc::Receiver<Report>,
    end_of_commands: DropGuard,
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
        let sending = send_commands(serde_json::to_string(assignment)?, outgoing, down);
        tokio::spawn(stop.clone().run_until_cancelled_owned(sending));
        let receiving = async {
            if let Err(error) = receive_reports(up, incoming).await {
                warn!("the link to the worker broke: {error:#}");
            }
        };
        tokio::spawn(receiving.in_current_span());
        Ok(Self { commands, reports, end_of_commands: stop.drop_guard() })
    }

    /// If the worker has gone, the end of its reports tells.
    pub async fn send(&self, commands: Vec<Command>) {
        for command in commands {
            let _ = self.commands.send(command).await;
        }
    }

    pub fn end_commands(&self) {
        self.end_of_commands.token().cancel();
    }

    pub fn has_report(&self) -> bool {
        !self.reports.is_empty()
    }

    pub async fn next_report(&mut self) -> Option<Report> {
        self.reports.recv().await
    }
}

async fn send_commands(
    assignment: String,
    mut commands: mpsc::Receiver<Command>,
    mut socket: OwnedWriteHalf,
) -> anyhow::Result<()> {
    socket.write_all((assignment + "\n").as_bytes()).await?;
    while let Some(command) = commands.recv().await {
        socket.write_all((serde_json::to_string(&command)? + "\n").as_bytes()).await?;
    }
    Ok(())
}

async fn receive_reports(socket: OwnedReadHalf, reports: mpsc::Sender<Report>) -> anyhow::Result<()> {
    let mut lines = FramedRead::new(socket, LinesCodec::new_with_max_length(MAX_REPORT_BYTES));
    while let Some(line) = lines.next().await {
        if reports.send(serde_json::from_str(&line?)?).await.is_err() {
            break;
        }
    }
    Ok(())
}
