//! Reads a stretch of a log, in either direction, as the lines that a terminal would have been left with.
//!
//! The ledger has *pieces*, each with a cursor: every drawing of a progress bar is one, and so is what a hook had
//! printed of a line when it paused. A line is numbered by its first piece.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Arc;

use askama::Template;
use askama::filters::HtmlSafe;
use serde::Deserialize;
use zeroshot_protocol::event::{Event, Level, Log, Origin};
use zeroshot_protocol::ids::Cursor;
use zeroshot_protocol::text::abridge;

use super::paint::{Span, Style, all_drawings, bare, folded, last_drawings};
use crate::store::{Ledger, Selection, StoredEvent, StoredRun};
use crate::ui::parts::Moment;

/// A search that finds little gives back what it has after this much, and the page asks it to go on.
const MAX_SCANNED_BYTES: usize = 8 << 20;
/// A window of long lines has fewer.
const BYTES_FOR_A_LINE: usize = 1000;
/// A piece this long was cut from a longer line, which is better left in pieces.
const CUT_PIECE_BYTES: usize = 4000;
const MAX_LINE_BYTES: usize = 16 << 10;
/// How far above a window its first colour is looked for.
const LOOK_BACK_LINES: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// A node's name, or `@setup`, `@startup` or `@server`.
    pub source: String,
    /// The lowest.
    pub level: Option<Level>,
    pub q: String,
    pub execution: Option<u64>,
    /// Leaves out the server's own account of how the run or an execution ended.
    #[serde(skip)]
    pub output_only: bool,
}

impl Filter {
    fn admits(&self, log: &Log) -> bool {
        let is_account = log.origin == Origin::Server && (log.execution.is_none() || log.level == Level::Error);
        Some(log.level) >= self.level
            && (self.source.is_empty() || self.source == source_of(log))
            && !(self.output_only && is_account)
    }
}

fn source_of(log: &Log) -> &str {
    match (&log.execution, log.origin) {
        (Some(execution), _) => execution.node.as_str(),
        (None, Origin::Setup) => "@setup",
        (None, Origin::Startup) => "@startup",
        (None, _) => "@server",
    }
}

/// All matching lines whose numbers are greater than `from` and at most `to`.
#[derive(Template)]
#[template(path = "run/lines.html")]
pub struct Window {
    run: String,
    pub lines: Vec<Line>,
    from: u64,
    /// It is short of a line that is still being printed, so that the next window has that line again.
    pub to: u64,
    pub has_later: bool,
    is_live: bool,
    needle: String,
    /// As the lines above have left it.
    brush: Brush,
}

impl HtmlSafe for Window {}

pub struct Line {
    first: Piece,
    text: String,
}

impl Line {
    fn source(&self) -> &str {
        source_of(&self.first.log).trim_start_matches('@')
    }

    fn level(&self) -> &'static str {
        match self.first.log.level {
            Level::Debug => "debug",
            Level::Info => "info",
            Level::Warn => "warn",
            Level::Error => "error",
        }
    }
}

/// Carries a hook's colour from one of its lines to the next. Every other message starts plain.
#[derive(Clone, Copy, Default)]
struct Brush {
    hook: Option<Origin>,
    style: Style,
}

impl Brush {
    fn paint(&mut self, line: &Line) -> Vec<Span> {
        if !line.first.is_of_hook() {
            return Style::default().paint(&last_drawings(&line.text), "");
        }
        let hook = Some(line.first.log.origin);
        if self.hook != hook {
            *self = Self { hook, style: Style::default() };
        }
        self.style.paint(&line.text, "")
    }

    /// As it is before the first of `lines` that a hook printed.
    async fn before(lines: &[Line], ledger: &Ledger, run: &StoredRun) -> anyhow::Result<Self> {
        let mut brush = Self::default();
        let Some(line) = lines.iter().find(|line| line.first.is_of_hook()) else { return Ok(brush) };
        let above = Reading { after: 0, up_to: line.first.number - 1, is_forward: false, lines: LOOK_BACK_LINES };
        for line in above.gather(ledger, run, &Filter::default()).await?.0.lines {
            brush.paint(&line);
        }
        Ok(brush)
    }
}

impl Window {
    /// What a search finds starts plain, since the line that ends a colour may be left out.
    fn painted(&self) -> impl Iterator<Item = (&Line, Vec<Span>)> {
        let mut brush = self.brush;
        self.lines.iter().map(move |line| match self.needle.as_str() {
            "" => (line, brush.paint(line)),
            needle => (line, Style::default().paint(&all_drawings(&line.text), needle)),
        })
    }

    pub fn as_text(&self) -> String {
        let mut text = String::new();
        for line in &self.lines {
            let (time, level, source) = (line.first.time.utc(), line.level(), line.source());
            // Indented, so that no output can pass for a line of its own.
            let words = bare(&all_drawings(&line.text)).replace('\n', "\n    ");
            let _ = writeln!(text, "{time} {level:5} [{source}] {words}");
        }
        text
    }
}

#[derive(Clone)]
struct Piece {
    number: u64,
    time: Moment,
    log: Arc<Log>,
    index: usize,
}

impl Piece {
    fn all_of(stored: StoredEvent) -> Vec<Self> {
        let Event::Log(log) = stored.event else { return Vec::new() };
        let (first, time, log) =
            (stored.cursor.0 + 1 - log.lines.len() as u64, Moment(stored.recorded_at), Arc::new(log));
        (first..)
            .zip(0..log.lines.len())
            .map(|(number, index)| Self { number, time, log: log.clone(), index })
            .collect()
    }

    fn text(&self) -> &str {
        &self.log.lines[self.index]
    }

    fn is_of_hook(&self) -> bool {
        matches!(self.log.origin, Origin::Setup | Origin::Startup)
    }

    /// Whether its line may go on. Only a hook's pieces are not whole messages.
    fn is_open(&self) -> bool {
        self.is_of_hook() && !self.text().ends_with('\n') && self.text().len() < CUT_PIECE_BYTES
    }

    fn leads_into(&self, next: &Self) -> bool {
        self.is_open() && self.log.origin == next.log.origin
    }
}

/// Up to `lines` lines from those after `after` and up to `up_to`: the first if `is_forward`, or else the last.
pub struct Reading {
    pub after: u64,
    pub up_to: u64,
    pub is_forward: bool,
    pub lines: usize,
}

impl Reading {
    pub async fn read(mut self, ledger: &Ledger, run: &StoredRun, filter: &Filter) -> anyhow::Result<Window> {
        self.up_to = self.up_to.min(run.head.0);
        self.after = self.after.min(self.up_to);
        let (Gathering { lines, last_line, needle, .. }, reached) = self.gather(ledger, run, filter).await?;
        let brush = Brush::before(&lines, ledger, run).await?;

        let (from, mut to) = if self.is_forward { (self.after, reached) } else { (reached, self.up_to) };
        let (has_later, is_live) = (to < run.head.0, run.state.result.is_none());
        if let (Some((first, true)), true) = (last_line, is_live && !has_later) {
            to = first - 1;
        }
        Ok(Window { run: run.attempt.id().to_string(), lines, from, to, has_later, is_live, needle, brush })
    }

    /// Also returns the cursor that it got to.
    async fn gather<'a>(
        &self,
        ledger: &Ledger,
        run: &StoredRun,
        filter: &'a Filter,
    ) -> anyhow::Result<(Gathering<'a>, u64)> {
        let mut found = Gathering::new(filter);
        let reached = self.scan(ledger, run, &mut found).await?;
        found.end_line();
        found.lines.sort_by_key(|line| line.first.number);
        Ok((found, reached))
    }

    async fn scan(&self, ledger: &Ledger, run: &StoredRun, found: &mut Gathering<'_>) -> anyhow::Result<u64> {
        let selection = found.filter.execution.map_or(Selection::Logs, Selection::Execution);
        let (mut at, end) = if self.is_forward { (self.after, self.up_to) } else { (self.up_to, self.after) };
        let mut scanned = 0;
        while at != end && scanned < MAX_SCANNED_BYTES {
            let page = match self.is_forward {
                true => ledger.events(run.number, selection, Cursor(at)).await?,
                false => ledger.events_up_to(run.number, selection, Cursor(at)).await?,
            };
            let Some(last) = page.last() else { return Ok(end) };
            let passed = if self.is_forward { last.cursor.0 } else { last.cursor.0 - last.event.length() };
            at = passed.clamp(self.after, self.up_to);
            for mut pieces in page.into_iter().map(Piece::all_of) {
                pieces.retain(|piece| self.after < piece.number && piece.number <= self.up_to);
                if !self.is_forward {
                    pieces.reverse();
                }
                for piece in pieces {
                    scanned += piece.text().len() + 32;
                    if !found.is_of_this_line(&piece) {
                        found.end_line();
                        if found.lines.len() >= self.lines || found.bytes >= self.lines * BYTES_FOR_A_LINE {
                            return Ok(piece.number - u64::from(self.is_forward));
                        }
                    }
                    if self.is_forward { found.pieces.push_back(piece) } else { found.pieces.push_front(piece) }
                }
            }
        }
        Ok(at)
    }
}

struct Gathering<'a> {
    filter: &'a Filter,
    needle: String,
    /// Of the line that is being put together, in the order of the log.
    pieces: VecDeque<Piece>,
    lines: Vec<Line>,
    bytes: usize,
    /// The number of the latest line that was seen, matching or not, and whether it may go on.
    last_line: Option<(u64, bool)>,
}

impl<'a> Gathering<'a> {
    fn new(filter: &'a Filter) -> Self {
        let needle = folded(filter.q.trim());
        Self { filter, needle, pieces: VecDeque::new(), lines: Vec::new(), bytes: 0, last_line: None }
    }

    fn is_of_this_line(&self, piece: &Piece) -> bool {
        match (self.pieces.front(), self.pieces.back()) {
            (Some(first), _) if piece.number < first.number => piece.leads_into(first),
            (_, last) => last.is_some_and(|last| last.leads_into(piece)),
        }
    }

    fn end_line(&mut self) {
        let (Some(first), Some(last)) = (self.pieces.front(), self.pieces.back()) else { return };
        self.last_line = self.last_line.max(Some((first.number, last.is_open())));
        if self.filter.admits(&first.log) {
            // An agent's message stays whole for the search and the download: a CR in it could hide a command.
            let text = String::from_iter(self.pieces.iter().map(Piece::text));
            let text = if first.is_of_hook() { last_drawings(&text) } else { text };
            if self.needle.is_empty() || folded(&bare(&text)).contains(&self.needle) {
                self.bytes += text.len();
                self.lines.push(Line { first: first.clone(), text: abridge(&text, MAX_LINE_BYTES).into_owned() });
            }
        }
        self.pieces.clear();
    }
}
