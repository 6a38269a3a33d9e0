//! The small things that many pages show.

use askama::Template;
use askama::filters::HtmlSafe;
use zeroshot_protocol::event::Usage;

use crate::readable;
use crate::store::now;

/// How something stands. Each has a shape as well as a colour.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Idle,
    Waiting,
    Running,
    Succeeded,
    /// It worked, and its verdict was no.
    Objected,
    Failed,
    Stopped,
}

impl Mark {
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Objected => "objected",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }

    pub fn saying(self, words: impl ToString) -> Badge {
        Badge { mark: self, words: words.to_string() }
    }
}

#[derive(Clone, Template)]
#[template(
    ext = "html",
    source = r##"<span class="badge {{ mark.name() }}"><svg class="icon" aria-hidden="true"><use href="#{{ mark.name() }}"/></svg>{{ words }}</span>"##
)]
pub struct Badge {
    pub mark: Mark,
    pub words: String,
}

/// Unix milliseconds. The page's script puts it in the reader's zone.
#[derive(Clone, Copy, Template)]
#[template(ext = "html", source = r#"<time datetime="{{ self.utc() }}">{{ self.utc() }}</time>"#)]
pub struct Moment(pub i64);

impl Moment {
    pub fn utc(self) -> String {
        readable::utc(self.0)
    }
}

/// While it has no end, the page's script keeps it counting.
#[derive(Clone, Copy, Template)]
#[template(
    ext = "html",
    source = r#"<span{% if to.is_none() %} data-elapsed="{{ self.length() }}"{% endif %}>{{ readable::duration(self.length()) }}</span>"#
)]
pub struct Lapse {
    pub from: i64,
    pub to: Option<i64>,
}

impl Lapse {
    pub fn end(self) -> i64 {
        self.to.unwrap_or_else(now).max(self.from)
    }

    pub fn length(self) -> i64 {
        self.end() - self.from
    }
}

#[derive(Clone, Copy, Template)]
#[template(
    ext = "html",
    source = r#"{% if let Some(usage) = self.0 %}<span title="{{ self.in_full() }}">{{ Self::in_brief(usage) }}</span>{% endif %}"#
)]
pub struct Tokens(pub Option<Usage>);

impl Tokens {
    fn in_brief(usage: &Usage) -> String {
        match usage.input.saturating_add(usage.output) {
            0 if !usage.complete => "uncounted".to_owned(),
            total => readable::count(total) + if usage.complete { "" } else { "+" },
        }
    }

    pub fn in_full(self) -> String {
        let Usage { input, output, cache_read, cache_creation, complete } = self.0.unwrap_or_default();
        let counts = [
            (Some(input), "in"),
            (Some(output), "out"),
            (cache_read, "read from the cache"),
            (cache_creation, "written to it"),
        ];
        let told = counts.iter().filter_map(|(count, what)| count.map(|count| format!("{count} {what}")));
        Vec::from_iter(told).join(", ") + if complete { "" } else { "; some went uncounted" }
    }
}

impl HtmlSafe for Badge {}
impl HtmlSafe for Moment {}
impl HtmlSafe for Lapse {}
impl HtmlSafe for Tokens {}

/// A repository without the scheme and the `.git` of its address.
pub fn short_repository(repository: &str) -> &str {
    let rest = repository.split_once("://").map_or(repository, |(_, rest)| rest);
    rest.strip_suffix(".git").unwrap_or(rest)
}
