//! The worker's end of the link. `zeroshot_protocol::link` has the rules.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{mpsc, oneshot, watch};
use zeroshot_protocol::link::{Assignment, Command, Hello, Opening, Purpose, Report};

/// When this much is unacknowledged, the programs that print it wait too.
const MAX_BACKLOG_BYTES: usize = 8 << 20;
const MAX_WRITE_BYTES: usize = 256 << 10;
pub const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// How a worker that is not control's child reaches it.
pub struct Dialer {
    pub socket: PathBuf,
    pub token: String,
}

impl Dialer {
    pub async fn dial(&self, purpose: Purpose) -> io::Result<UnixStream> {
        let mut stream = loop {
            match UnixStream::connect(&self.socket).await {
                // Control is there, and has too many callers for the moment.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::time::sleep(REDIAL_PAUSE).await,
                connected => break connected?,
            }
        };
        let hello = serde_json::to_string(&Hello { token: self.token.clone(), purpose })?;
        stream.write_all((hello + "\n").as_bytes()).await.map(|()| stream)
    }
}

/// The reports that control has not acknowledged.
#[derive(Clone, Default)]
pub struct Outbox(watch::Sender<Backlog>);

#[derive(Default)]
struct Backlog {
    acknowledged: u64,
    /// Numbered from the next after that.
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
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

    /// Writes what is unacknowledged, and whatever comes after it.
    async fn pour_into(&self, mut link: OwnedWriteHalf) -> io::Result<()> {
        let mut sent = self.0.borrow().acknowledged;
        loop {
            self.wait_until(|backlog| backlog.last() > sent).await;
            let mut bytes = Vec::new();
            {
                let backlog = self.0.borrow();
                let mut unsent = backlog.lines.iter().skip(sent.saturating_sub(backlog.acknowledged) as usize);
                while let Some(line) = unsent.next().filter(|_| bytes.len() < MAX_WRITE_BYTES) {
                    bytes.extend_from_slice(line);
                    sent += 1;
                }
            }
            link.write_all(&bytes).await?;
        }
    }
}

/// Takes what control says to where it belongs.
pub struct Link {
    pub assignment: Option<oneshot::Sender<Box<Assignment>>>,
    pub commands: mpsc::Sender<anyhow::Result<Command>>,
    pub outbox: Outbox,
}

impl Link {
    /// For a child of control. The end of this connection ends the commands.
    pub async fn hold(mut self, connection: UnixStream) {
        let _ = self.converse(connection).await;
        self.outbox.0.send_modify(|backlog| backlog.is_closed = true);
    }

    /// Never ends. Control removes the container of a worker that it is done with.
    pub async fn keep_dialing(mut self, control: &Dialer) {
        loop {
            if let Ok(connection) = control.dial(Purpose::Link { has_assignment: self.assignment.is_none() }).await {
                let _ = self.converse(connection).await;
            }
            tokio::time::sleep(REDIAL_PAUSE).await;
        }
    }

    /// Ends with the connection.
    async fn converse(&mut self, connection: UnixStream) -> io::Result<()> {
        let (down, up) = connection.into_split();
        let mut down = BufReader::new(down);
        match read_line(&mut down).await? {
            Opening::Assign(assignment) => drop(self.assignment.take().map(|worker| worker.send(assignment))),
            Opening::Rejoin { last_report } => self.outbox.0.send_modify(|backlog| backlog.acknowledge(last_report)),
        }
        let listening = async {
            loop {
                match read_line(&mut down).await {
                    Ok(Command::Acknowledge(number)) => {
                        self.outbox.0.send_modify(|backlog| backlog.acknowledge(number))
                    }
                    Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error),
                    command => drop(self.commands.send(command.context("cannot read a command")).await),
                }
            }
        };
        tokio::try_join!(listening, self.outbox.pour_into(up)).map(|((), ())| ())
    }
}

/// A line that its sender did not live to finish counts as the end.
pub async fn read_line<T: DeserializeOwned>(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).await?;
    let whole = line.strip_suffix(b"\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    serde_json::from_slice(whole).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
