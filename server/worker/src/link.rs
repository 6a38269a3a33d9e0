//! The worker's end of the link. `zeroshot_protocol::link` has the rules.

use std::collections::VecDeque;
use std::io;
use std::process::Stdio;

use anyhow::Context;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader, WriteHalf};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{Command, Handshake, Report, WorkerConfig};

use crate::dialer::{Dialer, REDIAL_PAUSE, Stream};

/// When this much is unacknowledged, reports wait, and so do the programs whose output they carry.
const MAX_BACKLOG_BYTES: usize = 8 << 20;
const MAX_WRITE_BYTES: usize = 256 << 10;

/// The reports that control has not acknowledged.
#[derive(Clone, Default)]
pub struct Outbox(watch::Sender<Backlog>);

#[derive(Default)]
struct Backlog {
    acknowledged: u64,
    /// The first line has the number `acknowledged + 1`.
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// The numbers of the reports that ended an execution. Control waits for each until its ledger has it.
    endings: Vec<u64>,
    /// Control is gone for good, and the work is being stopped.
    is_closed: bool,
}

impl Backlog {
    fn last(&self) -> u64 {
        self.acknowledged + self.lines.len() as u64
    }

    fn acknowledge(&mut self, number: u64) {
        while self.acknowledged < number
            && let Some(line) = self.lines.pop_front()
        {
            self.acknowledged += 1;
            self.bytes -= line.len();
        }
    }
}

impl Outbox {
    /// Returns the report's number.
    pub async fn send(&self, report: &Report) -> u64 {
        self.wait_until(|backlog| backlog.bytes < MAX_BACKLOG_BYTES || backlog.is_closed).await;
        let number = self.0.borrow().last() + 1;
        let mut line = serde_json::to_vec(&(number, report)).expect("reports have only string keys");
        line.push(b'\n');
        self.0.send_modify(|backlog| {
            if !backlog.is_closed {
                backlog.bytes += line.len();
                backlog.lines.push_back(line);
                if matches!(report, Report::Ended { .. }) {
                    backlog.endings.push(number);
                }
            }
        });
        number
    }

    /// Returns when the ledger has that report.
    pub async fn acknowledged(&self, number: u64) {
        self.wait_until(|backlog| backlog.acknowledged >= number).await;
    }

    pub async fn closed(&self) {
        self.wait_until(|backlog| backlog.is_closed).await;
    }

    async fn wait_until(&self, condition: impl FnMut(&Backlog) -> bool) {
        // The wait fails only if there is no sender, and `self` is a sender.
        let _ = self.0.subscribe().wait_for(condition).await;
    }

    /// Continues with a new control, whose ledger has the reports up to `last_report`.
    fn rejoin(&self, last_report: u64) {
        let lost = last_report + 1..=self.0.borrow().acknowledged;
        if self.0.borrow().endings.iter().any(|ending| lost.contains(ending)) {
            let cause = "The server's history has lost an agent's answer, as after a failover or a restore".to_owned();
            let outbox = self.clone();
            tokio::spawn(async move { outbox.send(&Report::Broken { cause }).await });
        }
        self.0.send_modify(|backlog| backlog.acknowledge(last_report));
    }

    /// Writes what is unacknowledged, and whatever comes after it.
    async fn send_loop(&self, mut link: WriteHalf<Stream>) -> io::Result<()> {
        let mut sent = self.0.borrow().acknowledged;
        loop {
            self.wait_until(|backlog| backlog.last() > sent).await;
            let mut bytes = Vec::new();
            {
                let backlog = self.0.borrow();
                // Control may acknowledge what it had from an earlier connection, before that has been repeated.
                sent = sent.max(backlog.acknowledged);
                let mut unsent = backlog.lines.iter().skip((sent - backlog.acknowledged) as usize);
                while let Some(line) = unsent.next().filter(|_| bytes.len() < MAX_WRITE_BYTES) {
                    bytes.extend_from_slice(line);
                    sent += 1;
                }
            }
            link.write_all(&bytes).await?;
            link.flush().await?;
        }
    }
}

/// Reads control's messages, and passes each to its receiver.
pub struct Link {
    config: Option<oneshot::Sender<Box<WorkerConfig>>>,
    commands: mpsc::Sender<anyhow::Result<Command>>,
    pub outbox: Outbox,
    /// Cancelled when the worker's configuration has come.
    pub assigned: CancellationToken,
    /// The session of [`Handshake::Reconnect`].
    session: Option<u64>,
    /// How many of the session's lines have been handled.
    received_lines: u64,
}

enum CloseReason {
    Dismissed,
    Broken,
}

impl Link {
    pub fn new(config: oneshot::Sender<Box<WorkerConfig>>, commands: mpsc::Sender<anyhow::Result<Command>>) -> Self {
        Self {
            config: Some(config),
            commands,
            outbox: Outbox::default(),
            assigned: CancellationToken::new(),
            session: None,
            received_lines: 0,
        }
    }

    /// For a child of control. The end of this connection ends the commands.
    pub async fn run_as_child(mut self, connection: Stream) {
        let _ = self.serve(connection).await;
        self.outbox.0.send_modify(|backlog| backlog.is_closed = true);
    }

    /// Ends only if the worker is dismissed.
    pub async fn keep_dialing(mut self, control: &Dialer) {
        loop {
            let dialed = control.dial_link(self.config.is_none()).await;
            match async { self.serve(dialed?).await }.await {
                Ok(CloseReason::Dismissed) => return,
                Ok(CloseReason::Broken) => tokio::time::sleep(REDIAL_PAUSE).await,
                Err(_) => control.pause().await,
            }
        }
    }

    /// Serves one connection until it ends. Fails if control has not accepted the connection.
    async fn serve(&mut self, connection: Stream) -> io::Result<CloseReason> {
        let (reader, writer) = tokio::io::split(connection);
        let mut reader = BufReader::new(reader);
        loop {
            match read_line(&mut reader).await? {
                Handshake::Assign(config) => {
                    if let Some(sender) = self.config.take() {
                        let _ = sender.send(config);
                    }
                }
                Handshake::Rejoin { last_report } => self.outbox.rejoin(last_report),
                Handshake::Reconnect { session, .. } if self.received_lines == 0 || self.session != Some(session) => {
                    self.session = Some(session);
                    self.received_lines = 0;
                    continue;
                }
                Handshake::Reconnect { first, .. } => {
                    for _ in first..self.received_lines {
                        read_line::<IgnoredAny>(&mut reader).await?;
                    }
                }
                Handshake::Dismiss => return Ok(CloseReason::Dismissed),
                Handshake::Print { command } => {
                    tokio::spawn(print(command, writer));
                    return Ok(CloseReason::Broken);
                }
            }
            break;
        }
        self.received_lines = self.received_lines.max(1);
        self.assigned.cancel();
        let listening = async {
            loop {
                match read_line(&mut reader).await {
                    Ok(Command::Acknowledge(number)) => {
                        self.outbox.0.send_modify(|backlog| backlog.acknowledge(number))
                    }
                    Err(error) if error.kind() != io::ErrorKind::InvalidData => return,
                    command => {
                        // Without a receiver, the worker is already ending.
                        let _ = self.commands.send(command.context("cannot read a command")).await;
                    }
                }
                self.received_lines += 1;
            }
        };
        tokio::select! {
            () = listening => {}
            _ = self.outbox.send_loop(writer) => {}
        }
        Ok(CloseReason::Broken)
    }
}

async fn print(command: Vec<String>, mut writer: WriteHalf<Stream>) -> anyhow::Result<()> {
    let (program, arguments) = command.split_first().context("there is no command")?;
    let mut command = tokio::process::Command::new(program);
    let mut child = command.args(arguments).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    tokio::io::copy(&mut child.stdout.take().context("it has no output")?, &mut writer).await?;
    if child.wait().await?.success() {
        writer.shutdown().await?;
    }
    Ok(())
}

/// An unfinished last line counts as the end of the stream.
pub async fn read_line<T: DeserializeOwned>(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = Vec::new();
    // TLS has its own use for `InvalidData`.
    reader.read_until(b'\n', &mut line).await.map_err(io::Error::other)?;
    let whole = line.strip_suffix(b"\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    serde_json::from_slice(whole).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn reports_go_out_once_after_an_acknowledgement_has_overtaken_them() {
        let outbox = Outbox::default();
        let (ours, theirs) = tokio::io::duplex(4096);
        for _ in 0..3 {
            outbox.send(&Report::Broken { cause: "x".repeat(MAX_WRITE_BYTES) }).await;
        }
        let ours: Stream = Box::new(ours);
        let (_reader, writer) = tokio::io::split(ours);
        let mut theirs = BufReader::new(theirs);
        let receiving = async {
            theirs.fill_buf().await.unwrap();
            outbox.0.send_modify(|backlog| backlog.acknowledge(3));
            for expected in [1, 4, 5, 6] {
                outbox.send(&Report::Stopped).await;
                let (number, _): (u64, IgnoredAny) = read_line(&mut theirs).await.unwrap();
                assert_eq!(number, expected);
            }
        };
        tokio::select! {
            () = receiving => {}
            outcome = outbox.send_loop(writer) => panic!("{outcome:?}"),
        }
    }
}
