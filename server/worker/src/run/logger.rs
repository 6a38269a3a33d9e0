//! The log of one hook or execution. Past the operator's cap it keeps the tail and says what was cut.

use std::collections::VecDeque;

use zeroshot_protocol::event::{Level, Log, Origin};
use zeroshot_protocol::ids::ExecutionRef;
use zeroshot_protocol::link::Report;

use super::Run;
use crate::output::MAX_LINE_BYTES;

const TAIL_BYTES: u64 = 1 << 20;
/// A report becomes one row of the ledger, and followers read whole rows.
const MAX_REPORT_BYTES: u64 = 32 << 10;

/// Short lines are charged for more than their bytes, or the cap would let a hundred million through.
fn cost(line: &str) -> u64 {
    line.len().max(32) as u64
}

pub struct Logger<'a> {
    run: &'a Run,
    origin: Origin,
    execution: Option<ExecutionRef>,
    /// The bytes that are left under the cap. `None` once the cap has been passed.
    room: Option<u64>,
    tail: VecDeque<(Level, String)>,
    tail_cost: u64,
    cut_lines: u64,
    cut_bytes: u64,
}

impl<'a> Logger<'a> {
    pub fn new(run: &'a Run, origin: Origin, execution: Option<ExecutionRef>) -> Self {
        let room = Some(run.settings.max_log_bytes);
        Self { run, origin, execution, room, tail: VecDeque::new(), tail_cost: 0, cut_lines: 0, cut_bytes: 0 }
    }

    /// Logs lines that are already masked.
    pub async fn lines(&mut self, level: Level, mut lines: Vec<String>) {
        let had_room = self.room.is_some();
        let fitting = lines.iter().take_while(|line| {
            self.room = self.room.and_then(|room| room.checked_sub(cost(line)));
            self.room.is_some()
        });
        let fitting = fitting.count();
        for line in lines.split_off(fitting) {
            self.keep_for_tail(level, line);
        }
        self.send(self.origin, lines.into_iter().map(|line| (level, line))).await;
        if had_room && self.room.is_none() {
            let cap = self.run.settings.max_log_bytes >> 20;
            let notice = format!("This output has passed {cap} MiB (--max-log-mib). Its last MiB follows when it ends");
            self.send(Origin::Server, [(Level::Warn, notice)]).await;
        }
    }

    /// Masks and logs messages of any length.
    pub async fn messages(&mut self, messages: Vec<(Level, String)>) {
        for alike in messages.chunk_by(|(a, _), (b, _)| a == b) {
            let lines = alike.iter().flat_map(|(_, text)| self.pieces(text)).collect();
            self.lines(alike[0].0, lines).await;
        }
    }

    /// Masks and logs a message of our own, after all output so far and regardless of the cap.
    pub async fn note(&mut self, level: Level, text: &str) {
        self.flush().await;
        self.send(Origin::Server, self.pieces(text).into_iter().map(|piece| (level, piece))).await;
    }

    /// Logs the tail, if the cap has been passed.
    pub async fn flush(&mut self) {
        if self.cut_lines > 0 {
            let notice = format!("{} lines ({} bytes) were cut here", self.cut_lines, self.cut_bytes);
            self.send(Origin::Server, [(Level::Warn, notice)]).await;
        }
        let tail = std::mem::take(&mut self.tail);
        self.tail_cost = 0;
        self.cut_lines = 0;
        self.cut_bytes = 0;
        self.send(self.origin, tail).await;
    }

    fn pieces(&self, text: &str) -> Vec<String> {
        let masked = self.run.redactor.mask(text);
        let mut pieces = Vec::new();
        let mut rest = masked.as_str();
        while !rest.is_empty() {
            let (piece, later) = rest.split_at(rest.floor_char_boundary(MAX_LINE_BYTES));
            pieces.push(piece.to_owned());
            rest = later;
        }
        pieces
    }

    fn keep_for_tail(&mut self, level: Level, line: String) {
        self.tail_cost += cost(&line);
        self.tail.push_back((level, line));
        while self.tail_cost > TAIL_BYTES
            && let Some((_, cut)) = self.tail.pop_front()
        {
            self.tail_cost -= cost(&cut);
            self.cut_lines += 1;
            self.cut_bytes += cut.len() as u64;
        }
    }

    async fn send(&self, origin: Origin, lines: impl IntoIterator<Item = (Level, String)>) {
        let mut lines = lines.into_iter().peekable();
        while let Some(&(level, _)) = lines.peek() {
            let mut batch = Vec::new();
            let mut size = 0;
            while let Some((_, line)) = lines.next_if(|(next, _)| *next == level && size < MAX_REPORT_BYTES) {
                size += cost(&line);
                batch.push(line);
            }
            self.run.report(Report::Log(Log { execution: self.execution.clone(), origin, level, lines: batch })).await;
        }
    }
}
