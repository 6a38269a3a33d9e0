//! Carries one link over as many connections as it takes, so that a break in the network is nothing to a run.
//!
//! After a break, each side repeats what the other may have missed, and skips what it has had.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, split};
use tokio_util::codec::{FramedRead, FramedWrite, LinesCodec};
use uuid::Uuid;
use zeroshot_protocol::link::Handshake;
use zeroshot_worker::host::Stream;

use super::line::{Dial, Line};
use crate::link::MAX_REPORT_BYTES;
use crate::link::transfer::send_line;

/// More than the buffers of both kernels hold, which is all that a break can swallow.
const KEPT_BYTES: usize = 16 << 20;

/// Ends only when the worker is gone, with the cause. `near` is the far end of a [`crate::placement::Link`].
pub async fn hold(near: DuplexStream, mut dial: Dial, line: &mut Line, time_limit: Duration) -> anyhow::Result<()> {
    let (commands, reports) = split(near);
    let (commands, session) = (FramedRead::new(commands, LinesCodec::new()), Uuid::new_v4().as_u64_pair().1);
    let mut down = Down { commands, session, first: 0, kept: VecDeque::new(), bytes: 0 };
    let mut up = Up { reports: FramedWrite::new(reports, LinesCodec::new()), last: 0 };
    loop {
        let (from_worker, to_worker) = split(dial.stream);
        let redialed = tokio::select! {
            _ = down.pour_into(to_worker) => None,
            _ = up.draw_from(from_worker) => None,
            // The worker has noticed a break first.
            dial = line.next_dial() => Some(dial),
        };
        dial = match redialed {
            Some(dial) => dial,
            None => line.wait(time_limit, &Default::default()).await.context("The run's pod is lost")?,
        };
        if !dial.has_assignment {
            bail!("The run's worker ended with {}", dial.predecessor.as_deref().unwrap_or("its link, before it began"));
        }
    }
}

struct Down {
    commands: FramedRead<ReadHalf<DuplexStream>, LinesCodec>,
    session: u64,
    /// The number of the first line that is kept.
    first: u64,
    kept: VecDeque<String>,
    bytes: usize,
}

impl Down {
    async fn pour_into(&mut self, mut worker: WriteHalf<Stream>) -> anyhow::Result<()> {
        send_line(&mut worker, Handshake::Reconnect { session: self.session, first: self.first }).await?;
        let mut unsent = 0;
        loop {
            for line in self.kept.range(unsent..) {
                worker.write_all(line.as_bytes()).await?;
            }
            worker.flush().await?;
            while let Some(old) = self.kept.pop_front_if(|old| self.bytes - old.len() >= KEPT_BYTES) {
                (self.first, self.bytes) = (self.first + 1, self.bytes - old.len());
            }
            let line = self.commands.next().await.context("the link is closed")?? + "\n";
            (unsent, self.bytes) = (self.kept.len(), self.bytes + line.len());
            self.kept.push_back(line);
        }
    }
}

struct Up {
    reports: FramedWrite<WriteHalf<DuplexStream>, LinesCodec>,
    /// The number of the last report that has been passed on.
    last: u64,
}

impl Up {
    async fn draw_from(&mut self, worker: ReadHalf<Stream>) -> anyhow::Result<()> {
        let mut lines = FramedRead::new(worker, LinesCodec::new_with_max_length(MAX_REPORT_BYTES));
        loop {
            SinkExt::<String>::flush(&mut self.reports).await?;
            let line = lines.next().await.context("the connection is closed")??;
            let number = line.strip_prefix('[').and_then(|rest| rest.split_once(',')?.0.parse().ok());
            // What has no number is for the link to refuse.
            if number.is_none_or(|number: u64| number > self.last) {
                self.reports.feed(line).await?;
                self.last = number.unwrap_or(self.last);
            }
        }
    }
}
