//! Reads a range of a log, in either direction, as the lines that a terminal would show.
//!
//! The ledger stores *fragments*, each with a cursor. Every frame of a progress bar is a fragment, and so is the part
//! of a line that a hook had printed when it paused. A line has the number of its first fragment.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Arc;

use askama::Template;
use askama::filters::HtmlSafe;
use serde::Deserialize;
use zeroshot_protocol::event::{Event, Level, Log, Origin};
use zeroshot_protocol::ids::Cursor;
use zeroshot_protocol::text::abridge;

use super::ansi::{Span, Style, all_frames, fold_case, last_frames, strip_ansi};
use crate::store::{Ledger, Selection, StoredEvent, StoredRun};
use crate::ui::components::Timestamp;

/// A search returns what it has found after scanning this much, and the page then asks for more.
const MAX_SCANNED_BYTES: usize = 8 << 20;
/// A window has fewer lines if their average length is greater than this.
const BYTES_PER_LINE: usize = 1000;
/// A fragment of this length was split from a longer line, which is not joined again.
const SPLIT_FRAGMENT_BYTES: usize = 4000;
const MAX_LINE_BYTES: usize = 16 << 10;
/// How many lines before a window are read to find the colour in which it starts.
const LOOK_BACK_LINES: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// A node's name, or `@setup`, `@install`, `@startup`, `@check` or `@server`.
    pub source: String,
    /// The lowest level to show.
    pub level: Option<Level>,
    pub q: String,
    pub execution: Option<u64>,
    /// Leaves out the server's own messages about how the run or an execution ended.
    #[serde(skip)]
    pub output_only: bool,
}

impl Filter {
    fn matches(&self, log: &Log) -> bool {
        let is_summary = log.origin == Origin::Server && (log.execution.is_none() || log.level == Level::Error);
        Some(log.level) >= self.level
            && (self.source.is_empty() || self.source == source_of(log))
            && !(self.output_only && is_summary)
    }
}

fn source_of(log: &Log) -> &str {
    match (&log.execution, log.origin) {
        (Some(execution), _) => execution.node.as_str(),
        (None, Origin::Setup) => "@setup",
        (None, Origin::Install) => "@install",
        (None, Origin::Startup) => "@startup",
        (None, Origin::Check) => "@check",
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
    /// Stops before a line that is still being printed, so that the next window has that line again.
    pub to: u64,
    pub has_later: bool,
    is_live: bool,
    needle: String,
    /// The state at the window's first line.
    ansi_state: AnsiState,
}

impl HtmlSafe for Window {}

pub struct Line {
    first: Fragment,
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
struct AnsiState {
    hook: Option<Origin>,
    style: Style,
}

impl AnsiState {
    fn render(&mut self, line: &Line) -> Vec<Span> {
        if !line.first.is_from_script() {
            return Style::default().render(&last_frames(&line.text), "");
        }
        let hook = Some(line.first.log.origin);
        if self.hook != hook {
            *self = Self { hook, style: Style::default() };
        }
        self.style.render(&line.text, "")
    }

    /// The state before the first of `lines` that a hook printed.
    async fn before(lines: &[Line], ledger: &Ledger, run: &StoredRun) -> anyhow::Result<Self> {
        let mut ansi_state = Self::default();
        let Some(line) = lines.iter().find(|line| line.first.is_from_script()) else { return Ok(ansi_state) };
        let above = WindowQuery { after: 0, up_to: line.first.number - 1, is_forward: false, lines: LOOK_BACK_LINES };
        for line in above.collect_lines(ledger, run, &Filter::default()).await?.0.lines {
            ansi_state.render(&line);
        }
        Ok(ansi_state)
    }
}

impl Window {
    /// In search results each line starts unstyled, since the line that resets a colour may be filtered out.
    fn rendered_lines(&self) -> impl Iterator<Item = (&Line, Vec<Span>)> {
        let mut ansi_state = self.ansi_state;
        self.lines.iter().map(move |line| match self.needle.as_str() {
            "" => (line, ansi_state.render(line)),
            needle => (line, Style::default().render(&all_frames(&line.text), needle)),
        })
    }

    pub fn as_text(&self) -> String {
        let mut text = String::new();
        for line in &self.lines {
            // Indented, so that no output can pass for a line of its own.
            let message = strip_ansi(&all_frames(&line.text)).replace('\n', "\n    ");
            let _ = writeln!(text, "{} {:5} [{}] {message}", line.first.time.utc(), line.level(), line.source());
        }
        text
    }
}

#[derive(Clone)]
struct Fragment {
    number: u64,
    time: Timestamp,
    log: Arc<Log>,
    index: usize,
}

impl Fragment {
    fn split(stored: StoredEvent) -> Vec<Self> {
        let Event::Log(log) = stored.event else { return Vec::new() };
        let first = stored.cursor.0 + 1 - log.lines.len() as u64;
        let time = Timestamp(stored.recorded_at);
        let log = Arc::new(log);
        (0..log.lines.len()).map(|index| Self { number: first + index as u64, time, log: log.clone(), index }).collect()
    }

    fn text(&self) -> &str {
        &self.log.lines[self.index]
    }

    fn is_from_script(&self) -> bool {
        matches!(self.log.origin, Origin::Setup | Origin::Install | Origin::Startup | Origin::Check)
    }

    /// Whether the next fragment may continue this line. Only a script's fragments can be partial lines.
    fn is_incomplete(&self) -> bool {
        self.is_from_script() && !self.text().ends_with('\n') && self.text().len() < SPLIT_FRAGMENT_BYTES
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.is_incomplete() && self.log.origin == next.log.origin
    }
}

/// Selects at most `lines` lines with numbers in `after + 1..=up_to`: the first ones if `is_forward`, or else the last.
pub struct WindowQuery {
    pub after: u64,
    pub up_to: u64,
    pub is_forward: bool,
    pub lines: usize,
}

impl WindowQuery {
    pub async fn read(mut self, ledger: &Ledger, run: &StoredRun, filter: &Filter) -> anyhow::Result<Window> {
        self.up_to = self.up_to.min(run.head.0);
        self.after = self.after.min(self.up_to);
        let (PageBuilder { lines, last_line, needle, .. }, reached) = self.collect_lines(ledger, run, filter).await?;
        let ansi_state = AnsiState::before(&lines, ledger, run).await?;

        let (from, mut to) = if self.is_forward { (self.after, reached) } else { (reached, self.up_to) };
        let has_later = to < run.head.0;
        let is_live = run.state.result.is_none();
        if is_live
            && !has_later
            && let Some((first, true)) = last_line
        {
            to = first - 1;
        }
        Ok(Window { run: run.attempt.id().to_string(), lines, from, to, has_later, is_live, needle, ansi_state })
    }

    /// Also returns the cursor at which the scan stopped.
    async fn collect_lines<'a>(
        &self,
        ledger: &Ledger,
        run: &StoredRun,
        filter: &'a Filter,
    ) -> anyhow::Result<(PageBuilder<'a>, u64)> {
        let mut builder = PageBuilder::new(filter);
        let reached = self.scan(ledger, run, &mut builder).await?;
        builder.end_line();
        builder.lines.sort_by_key(|line| line.first.number);
        Ok((builder, reached))
    }

    async fn scan(&self, ledger: &Ledger, run: &StoredRun, builder: &mut PageBuilder<'_>) -> anyhow::Result<u64> {
        let selection = builder.filter.execution.map_or(Selection::Logs, Selection::Execution);
        let (mut at, end) = if self.is_forward { (self.after, self.up_to) } else { (self.up_to, self.after) };
        let mut scanned = 0;
        while at != end && scanned < MAX_SCANNED_BYTES {
            let page = if self.is_forward {
                ledger.events(run.number, selection, Cursor(at)).await?
            } else {
                ledger.events_up_to(run.number, selection, Cursor(at)).await?
            };
            let Some(last) = page.last() else { return Ok(end) };
            let passed = if self.is_forward { last.cursor.0 } else { last.cursor.0 - last.event.length() };
            at = passed.clamp(self.after, self.up_to);
            for mut fragments in page.into_iter().map(Fragment::split) {
                fragments.retain(|fragment| self.after < fragment.number && fragment.number <= self.up_to);
                if !self.is_forward {
                    fragments.reverse();
                }
                for fragment in fragments {
                    scanned += fragment.text().len() + 32;
                    if !builder.belongs_to_current_line(&fragment) {
                        builder.end_line();
                        if builder.lines.len() >= self.lines || builder.bytes >= self.lines * BYTES_PER_LINE {
                            return Ok(fragment.number - u64::from(self.is_forward));
                        }
                    }
                    if self.is_forward {
                        builder.fragments.push_back(fragment)
                    } else {
                        builder.fragments.push_front(fragment)
                    }
                }
            }
        }
        Ok(at)
    }
}

struct PageBuilder<'a> {
    filter: &'a Filter,
    needle: String,
    /// The fragments of the current line, in the order of the log.
    fragments: VecDeque<Fragment>,
    lines: Vec<Line>,
    bytes: usize,
    /// The number of the latest line that was seen, matching or not, and whether it is incomplete.
    last_line: Option<(u64, bool)>,
}

impl<'a> PageBuilder<'a> {
    fn new(filter: &'a Filter) -> Self {
        let needle = fold_case(filter.q.trim());
        Self { filter, needle, fragments: VecDeque::new(), lines: Vec::new(), bytes: 0, last_line: None }
    }

    fn belongs_to_current_line(&self, fragment: &Fragment) -> bool {
        match (self.fragments.front(), self.fragments.back()) {
            (Some(first), _) if fragment.number < first.number => fragment.is_continued_by(first),
            (_, last) => last.is_some_and(|last| last.is_continued_by(fragment)),
        }
    }

    fn end_line(&mut self) {
        let (Some(first), Some(last)) = (self.fragments.front(), self.fragments.back()) else { return };
        self.last_line = self.last_line.max(Some((first.number, last.is_incomplete())));
        if self.filter.matches(&first.log) {
            // An agent's message stays whole for the search and the download: a CR in it could hide a command.
            let text = String::from_iter(self.fragments.iter().map(Fragment::text));
            let text = if first.is_from_script() { last_frames(&text) } else { text };
            if self.needle.is_empty() || fold_case(&strip_ansi(&text)).contains(&self.needle) {
                self.bytes += text.len();
                self.lines.push(Line { first: first.clone(), text: abridge(&text, MAX_LINE_BYTES).into_owned() });
            }
        }
        self.fragments.clear();
    }
}
