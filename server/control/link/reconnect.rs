//! Carries one link over a series of connections, so that a break in the network does not affect a run.
//!
//! After a break, each side resends what the other may have missed, and skips what it has already received.

use std::collections::VecDeque;

use anyhow::Context;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, split};
use tokio_util::codec::{FramedRead, FramedWrite, LinesCodec};
use uuid::Uuid;
use zeroshot_protocol::link::Handshake;
use zeroshot_worker::host::Stream;

use super::MAX_REPORT_BYTES;
use super::transfer::send_line;

/// More than the socket buffers of both kernels hold, which is the most that a break can lose.
const RESEND_BUFFER_BYTES: usize = 16 << 20;
const PIPE_BYTES: usize = 256 << 10;

/// The state of a link that outlives its connections.
pub struct Session {
    sender: CommandSender,
    receiver: ReportReceiver,
}

impl Session {
    /// Also returns the stream on which to open the [`super::Link`].
    pub fn new() -> (Self, Stream) {
        let (link_end, session_end) = tokio::io::duplex(PIPE_BYTES);
        let (commands, reports) = split(session_end);
        let sender = CommandSender {
            commands: FramedRead::new(commands, LinesCodec::new()),
            session_id: Uuid::new_v4().as_u64_pair().1,
            first_buffered: 0,
            buffer: VecDeque::new(),
            buffered_bytes: 0,
        };
        let receiver = ReportReceiver { reports: FramedWrite::new(reports, LinesCodec::new()), last_report: 0 };
        (Self { sender, receiver }, Box::new(link_end))
    }

    /// Relays commands and reports until the connection breaks. Safe to cancel.
    pub async fn relay(&mut self, connection: Stream) {
        let (from_worker, to_worker) = split(connection);
        tokio::select! {
            _ = self.sender.send_loop(to_worker) => {}
            _ = self.receiver.receive_loop(from_worker) => {}
        }
    }
}

struct CommandSender {
    commands: FramedRead<ReadHalf<DuplexStream>, LinesCodec>,
    session_id: u64,
    /// The number of the first line in `buffer`.
    first_buffered: u64,
    buffer: VecDeque<String>,
    buffered_bytes: usize,
}

impl CommandSender {
    async fn send_loop(&mut self, mut worker: WriteHalf<Stream>) -> anyhow::Result<()> {
        send_line(&mut worker, Handshake::Reconnect { session: self.session_id, first: self.first_buffered }).await?;
        let mut first_unsent = 0;
        loop {
            for line in self.buffer.range(first_unsent..) {
                worker.write_all(line.as_bytes()).await?;
            }
            worker.flush().await?;
            self.trim_buffer();
            let line = self.commands.next().await.context("the link is closed")?? + "\n";
            first_unsent = self.buffer.len();
            self.buffered_bytes += line.len();
            self.buffer.push_back(line);
        }
    }

    fn trim_buffer(&mut self) {
        while let Some(old) = self.buffer.pop_front_if(|old| self.buffered_bytes - old.len() >= RESEND_BUFFER_BYTES) {
            self.first_buffered += 1;
            self.buffered_bytes -= old.len();
        }
    }
}

struct ReportReceiver {
    reports: FramedWrite<WriteHalf<DuplexStream>, LinesCodec>,
    /// The number of the last report that was passed to the link.
    last_report: u64,
}

impl ReportReceiver {
    async fn receive_loop(&mut self, worker: ReadHalf<Stream>) -> anyhow::Result<()> {
        let mut lines = FramedRead::new(worker, LinesCodec::new_with_max_length(MAX_REPORT_BYTES));
        loop {
            SinkExt::<String>::flush(&mut self.reports).await?;
            let line = lines.next().await.context("the connection is closed")??;
            let number = report_number(&line);
            // A line without a number is passed on too, so that the link rejects it.
            if number.is_none_or(|number| number > self.last_report) {
                self.reports.feed(line).await?;
                self.last_report = number.unwrap_or(self.last_report);
            }
        }
    }
}

/// A report's line is the JSON array `[NUMBER,REPORT]`. Parsing all of it here would double the work.
fn report_number(line: &str) -> Option<u64> {
    let (number, _) = line.strip_prefix('[')?.split_once(',')?;
    number.parse().ok()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

    use super::*;

    #[tokio::test]
    async fn after_a_break_commands_are_resent_and_repeated_reports_are_skipped() {
        let (mut session, mut link) = Session::new();
        link.write_all(b"command\n").await.unwrap();

        for reports in ["[1,\"a\"]\n", "[1,\"a\"]\n[2,\"b\"]\n"] {
            let (control_end, worker_end) = tokio::io::duplex(4096);
            let worker = async move {
                let mut lines = BufReader::new(worker_end).lines();
                let handshake: Handshake = serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap();
                assert!(matches!(handshake, Handshake::Reconnect { first: 0, .. }));
                assert_eq!(lines.next_line().await.unwrap().unwrap(), "command");
                lines.get_mut().write_all(reports.as_bytes()).await.unwrap();
            };
            tokio::join!(session.relay(Box::new(control_end)), worker);
        }

        drop(session);
        let mut received = String::new();
        link.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "[1,\"a\"]\n[2,\"b\"]\n");
    }
}
