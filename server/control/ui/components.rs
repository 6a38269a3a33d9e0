//! Small components that many pages show.

use askama::Template;
use askama::filters::HtmlSafe;
use zeroshot_protocol::event::Usage;
use zeroshot_protocol::spending::{self, Spending};

use crate::readable;
use crate::store::now;

/// Each status has its own icon as well as a colour.
#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Idle,
    /// Waiting for a slot.
    Queued,
    /// Waiting for the forge, a provider, a person or a time.
    Waiting,
    Running,
    Succeeded,
    /// A node that worked, but gave a negative verdict; or a warning.
    Objected,
    Failed,
    Stopped,
}

impl Status {
    /// Its CSS class.
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Queued => "queued",
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Objected => "objected",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }

    pub fn is_unfinished(self) -> bool {
        matches!(self, Self::Queued | Self::Waiting | Self::Running)
    }

    pub fn badge(self, text: impl ToString) -> Badge {
        Badge { status: self, text: text.to_string() }
    }
}

#[derive(Clone, Template)]
#[template(
    ext = "html",
    source = r##"<span class="badge {{ status.name() }}"><svg class="icon" aria-hidden="true"><use href="#icon-{{ status.name() }}"/></svg>{{ text }}</span>"##
)]
pub struct Badge {
    pub status: Status,
    pub text: String,
}

/// Unix milliseconds. The page's script shows the time in the reader's time zone.
#[derive(Clone, Copy, Template)]
#[template(ext = "html", source = r#"<time datetime="{{ self.utc() }}">{{ self.utc() }}</time>"#)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub fn utc(self) -> String {
        readable::utc(self.0)
    }
}

/// While `to` is `None`, the page's script keeps the shown duration counting up.
#[derive(Clone, Copy, Template)]
#[template(
    ext = "html",
    source = r#"<span{% if to.is_none() %} data-elapsed="{{ self.length() }}"{% endif %}>{{ readable::duration(self.length()) }}</span>"#
)]
pub struct TimeSpan {
    pub from: i64,
    pub to: Option<i64>,
}

impl TimeSpan {
    pub fn end(self) -> i64 {
        self.to.unwrap_or_else(now).max(self.from)
    }

    pub fn length(self) -> i64 {
        self.end() - self.from
    }
}

/// What the proxy has counted or, where it has counted nothing, what the agents' CLIs have reported.
#[derive(Clone, Copy, Default, Template)]
#[template(
    ext = "html",
    source = r#"{% if let Some(usage) = self.usage() %}<span title="{{ self.details() }}">{{ self.summary(usage) }}</span>{% endif %}"#
)]
pub struct Tokens {
    pub spending: Spending,
    pub reported: Option<Usage>,
}

impl Tokens {
    pub fn usage(self) -> Option<Usage> {
        if self.spending.is_empty() {
            return self.reported;
        }
        let spending::Tokens { input, cache_read, cache_write, output } = self.spending.tokens;
        Some(Usage { input, output, cache_read: Some(cache_read), cache_creation: Some(cache_write), complete: true })
    }

    /// Empty if nothing has been charged.
    pub fn cost(self) -> String {
        if self.spending.is_empty() { String::new() } else { cost_of(&self.spending) }
    }

    fn summary(&self, usage: &Usage) -> String {
        let input = if self.spending.is_empty() { usage.input } else { self.spending.tokens.all_input() };
        match input.saturating_add(usage.output) {
            0 if !usage.complete => "uncounted".to_owned(),
            total => readable::count(total) + if usage.complete { "" } else { "+" },
        }
    }

    pub fn details(self) -> String {
        let Usage { input, output, cache_read, cache_creation, complete } = self.usage().unwrap_or_default();
        let counts = [
            (Some(input), "in"),
            (Some(output), "out"),
            (cache_read, "read from the cache"),
            (cache_creation, "written to it"),
        ];
        let known = counts.iter().filter_map(|(count, what)| count.map(|count| format!("{count} {what}")));
        Vec::from_iter(known).join(", ") + if complete { "" } else { "; some went uncounted" }
    }
}

pub fn cost_of(spending: &Spending) -> String {
    spending.cost_in_words().unwrap_or_else(|| "no price".to_owned())
}

impl HtmlSafe for Badge {}
impl HtmlSafe for Timestamp {}
impl HtmlSafe for TimeSpan {}
impl HtmlSafe for Tokens {}

/// A repository without the scheme and the `.git` of its address.
pub fn short_repository(repository: &str) -> &str {
    let rest = repository.split_once("://").map_or(repository, |(_, rest)| rest);
    rest.strip_suffix(".git").unwrap_or(rest)
}

/// `None` unless `url` is safe to link to. A URL that comes from a forge could otherwise run a script.
pub fn safe_link(url: &str) -> Option<&str> {
    url.starts_with("https://").then_some(url)
}
