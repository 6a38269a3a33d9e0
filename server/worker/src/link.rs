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

/// When this much is unacknowledged, the programs that print it wait too.
const MAX_BACKLOG_BYTES: usize = 8 << 20;
const MAX_WRITE_BYTES: usize = 256 << 10;

/// The reports that control has not acknowledged.
#[derive(Clone, Default)]
pub struct Outbox(watch::Sender<Backlog>);

#[derive(Default)]
struct Backlog {
    acknowledged: u64,
    /// Numbered from the next after that.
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
                backlog.endings.extend(matches!(report, Report::Ended { .. }).then_some(number));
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
        // It fails only without a sender, and this is one.
        let _ = self.0.subscribe().wait_for(condition).await;
    }

    /// A new control's ledger has the reports up to this number.
    fn go_on_from(&self, last_report: u64) {
        let (forgotten, outbox) = (last_report + 1..=self.0.borrow().acknowledged, self.clone());
        if self.0.borrow().endings.iter().any(|ending| forgotten.contains(ending)) {
            let cause = "The server's history has lost an agent's answer, as after a failover or a restore".to_owned();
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

/// Takes what control says to where it belongs.
pub struct Link {
    assignment: Option<oneshot::Sender<Box<WorkerConfig>>>,
    commands: mpsc::Sender<anyhow::Result<Command>>,
    pub outbox: Outbox,
    /// Cancelled when the assignment has come.
    pub assigned: CancellationToken,
    /// Of [`Handshake::Tether`], with the number of its lines that have been taken up.
    session: Option<u64>,
    heard: u64,
}

enum CloseReason {
    Dismissed,
    Broken,
}

impl Link {
    pub fn new(
        assignment: oneshot::Sender<Box<WorkerConfig>>,
        commands: mpsc::Sender<anyhow::Result<Command>>,
    ) -> Self {
        let (outbox, assigned) = Default::default();
        Self { assignment: Some(assignment), commands, outbox, assigned, session: None, heard: 0 }
    }

    /// For a child of control. The end of this connection ends the commands.
    pub async fn hold(mut self, connection: Stream) {
        let _ = self.converse(connection).await;
        self.outbox.0.send_modify(|backlog| backlog.is_closed = true);
    }

    /// Ends only if the worker is dismissed.
    pub async fn keep_dialing(mut self, control: &Dialer) {
        loop {
            let dialed = control.dial_link(self.assignment.is_none()).await;
            match async { self.converse(dialed?).await }.await {
                Ok(CloseReason::Dismissed) => return,
                Ok(CloseReason::Broken) => tokio::time::sleep(REDIAL_PAUSE).await,
                Err(_) => control.pause().await,
            }
        }
    }

    /// Ends with the connection. It fails if control has not taken the call.
    async fn converse(&mut self, connection: Stream) -> io::Result<CloseReason> {
        let (down, up) = tokio::io::split(connection);
        let mut down = BufReader::new(down);
        loop {
            match read_line(&mut down).await? {
                Handshake::Assign(assignment) => drop(self.assignment.take().map(|worker| worker.send(assignment))),
                Handshake::Rejoin { last_report } => self.outbox.go_on_from(last_report),
                Handshake::Tether { session, .. } if self.heard == 0 || self.session != Some(session) => {
                    (self.session, self.heard) = (Some(session), 0);
                    continue;
                }
                Handshake::Tether { first, .. } => {
                    for _ in first..self.heard {
                        read_line::<IgnoredAny>(&mut down).await?;
                    }
                }
                Handshake::Dismiss => return Ok(CloseReason::Dismissed),
                Handshake::Print { command } => {
                    tokio::spawn(print(command, up));
                    return Ok(CloseReason::Broken);
                }
            }
            break;
        }
        self.heard = self.heard.max(1);
        self.assigned.cancel();
        let listening = async {
            loop {
                match read_line(&mut down).await {
                    Ok(Command::Acknowledge(number)) => {
                        self.outbox.0.send_modify(|backlog| backlog.acknowledge(number))
                    }
                    Err(error) if error.kind() != io::ErrorKind::InvalidData => return,
                    command => drop(self.commands.send(command.context("cannot read a command")).await),
                }
                self.heard += 1;
            }
        };
        tokio::select! {
            () = listening => {}
            _ = self.outbox.send_loop(up) => {}
        }
        Ok(CloseReason::Broken)
    }
}

async fn print(command: Vec<String>, mut up: WriteHalf<Stream>) -> anyhow::Result<()> {
    let (program, arguments) = command.split_first().context("there is no command")?;
    let mut command = tokio::process::Command::new(program);
    let mut child = command.args(arguments).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    tokio::io::copy(&mut child.stdout.take().context("it has no output")?, &mut up).await?;
    if child.wait().await?.success() {
        up.shutdown().await?;
    }
    Ok(())
}

/// A line that its sender did not live to finish counts as the end.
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
        let (outbox, (ours, theirs)) = (Outbox::default(), tokio::io::duplex(4096));
        for _ in 0..3 {
            outbox.send(&Report::Broken { cause: "x".repeat(MAX_WRITE_BYTES) }).await;
        }
        let ours: Stream = Box::new(ours);
        let ((_down, up), mut theirs) = (tokio::io::split(ours), BufReader::new(theirs));
        let hearing = async {
            theirs.fill_buf().await.unwrap();
            outbox.0.send_modify(|backlog| backlog.acknowledge(3));
            for expected in [1, 4, 5, 6] {
                outbox.send(&Report::Stopped).await;
                let (number, _): (u64, IgnoredAny) = read_line(&mut theirs).await.unwrap();
                assert_eq!(number, expected);
            }
        };
        tokio::select! {
            () = hearing => {}
            outcome = outbox.send_loop(up) => panic!("{outcome:?}"),
        }
    }
}
