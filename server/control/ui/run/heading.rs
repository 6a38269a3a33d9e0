//! The heading of each of a run's pages.

use zeroshot_protocol::event::{Failure, Publication, RunResult};
use zeroshot_protocol::ids::RunId;

use crate::store::{Ledger, StoredRun};
use crate::ui::components::safe_link;
use crate::ui::log::{Filter, Window, latest};
use crate::web::{ApiError, AppState};

const LAST_LINES: usize = 10;

pub struct Heading {
    pub run: StoredRun,
    pub id: RunId,
    /// The whole chain, oldest first.
    pub attempts: Vec<StoredRun>,
    /// Without a stored patch, the workspace may be the only copy of the run's changes.
    pub has_stored_patch: bool,
}

/// Something that was delivered, and the page on which it can be seen.
pub struct Delivered {
    pub label: String,
    pub link: Option<String>,
}

impl Heading {
    pub async fn read(app: &AppState, id: &str) -> Result<Self, ApiError> {
        let run = app.runs.find(id).await?;
        let id = run.attempt.id();
        let attempts = app.runs.ledger.chain(run.attempt.chain).await?;
        let has_stored_patch = tokio::fs::try_exists(app.runs.services.storage.patch(id)).await.unwrap_or(false);
        Ok(Self { run, id, attempts, has_stored_patch })
    }

    pub fn failure(&self) -> Option<&Failure> {
        match self.run.state.result.as_ref().or(self.run.state.ending.as_ref())? {
            RunResult::Failed(failure) => Some(failure),
            RunResult::Succeeded { .. } => None,
        }
    }

    /// The failure's cause without the last lines of a hook's output, for a page that shows those lines separately.
    pub fn cause_without_output(&self) -> &str {
        self.failure().and_then(|failure| failure.cause.split(Failure::LAST_LINES).next()).unwrap_or_default()
    }

    /// A live run's latest output, or the output before a failure. If a node failed, only that node's output.
    pub async fn last_lines(&self, ledger: &Ledger) -> anyhow::Result<Option<Window>> {
        let filter = match self.failure() {
            Some(failure) => {
                let blamed = self.run.state.failures.iter().rfind(|node| failure.cause.contains(&node.to_string()));
                Filter { execution: blamed.map(|node| node.execution.number), output_only: true, ..Filter::default() }
            }
            None if self.run.state.result.is_none() => Filter::default(),
            None => return Ok(None),
        };
        let window = latest(ledger, &self.run, &filter, 0, LAST_LINES).await?;
        Ok((!window.lines.is_empty()).then_some(window))
    }

    /// Attempts share their branch and their pull request, so this includes what earlier attempts delivered.
    pub fn delivered(&self) -> Vec<Delivered> {
        let so_far = self.attempts.iter().filter(|attempt| attempt.number <= self.run.number);
        let mut published = Vec::new();
        for publication in so_far.flat_map(|attempt| &attempt.state.published) {
            if !published.contains(&publication) {
                published.push(publication);
            }
        }
        let project = self.run.attempt.meta.source.project();
        let describe = |publication: &Publication| match publication {
            Publication::Branch { name } => Delivered {
                label: format!("Branch {name}"),
                link: project.as_ref().map(|project| project.page("tree", name)),
            },
            Publication::PullRequest { number, url } => {
                Delivered { label: format!("Pull request #{number}"), link: safe_link(url).map(String::from) }
            }
            Publication::Comment { url } => {
                Delivered { label: "Comment".to_owned(), link: safe_link(url).map(String::from) }
            }
        };
        published.into_iter().rev().map(describe).collect()
    }

    pub fn commit_page(&self) -> Option<String> {
        let source = &self.run.attempt.meta.source;
        Some(source.project()?.page("commit", &source.revision))
    }

    /// The attempt that a resume must name, if this chain can be resumed.
    pub fn resumable(&self) -> Option<RunId> {
        self.attempts.last().filter(|last| last.is_recoverable()).map(|last| last.attempt.id())
    }
}
