//! What stands at the top of each of a run's pages, and in its row of a list.

use zeroshot_protocol::event::{Failure, Publication, Reason, RunResult};
use zeroshot_protocol::ids::RunId;

use crate::store::{Ledger, StoredRun};
use crate::ui::log::{Filter, Window, latest};
use crate::ui::parts::{Badge, Lapse, Mark, Moment, Tokens, short_repository};
use crate::web::{ApiError, AppState};

const LAST_LINES: usize = 10;

pub struct Heading {
    pub run: StoredRun,
    pub id: RunId,
    /// The whole chain, oldest first.
    pub attempts: Vec<StoredRun>,
    /// Without one, the workspace may be all that there is of the run's changes.
    pub has_stored_patch: bool,
}

/// Something that was delivered, and the page on which it can be seen.
pub struct Delivered {
    pub what: String,
    pub link: Option<String>,
}

impl Heading {
    pub async fn read(app: &AppState, id: &str) -> Result<Self, ApiError> {
        let run = app.runs.find(id).await?;
        let (id, attempts) = (run.attempt.id(), app.runs.ledger.chain(run.attempt.chain).await?);
        let has_stored_patch = tokio::fs::try_exists(app.runs.services.storage.patch(id)).await.unwrap_or(false);
        Ok(Self { run, id, attempts, has_stored_patch })
    }

    pub fn failure(&self) -> Option<&Failure> {
        match self.run.state.result.as_ref().or(self.run.state.ending.as_ref())? {
            RunResult::Failed(failure) => Some(failure),
            RunResult::Succeeded { .. } => None,
        }
    }

    /// Without the last lines that a hook's cause quotes, for a page that shows those as they were printed.
    pub fn bare_cause(&self) -> &str {
        self.failure().and_then(|failure| failure.cause.split(Failure::LAST_LINES).next()).unwrap_or_default()
    }

    /// What a live run has just printed, or what came before a failure: from the node that failed, if one did.
    pub async fn last_lines(&self, ledger: &Ledger) -> anyhow::Result<Option<Window>> {
        let filter = match self.failure() {
            Some(failure) => {
                let blamed = self.run.state.failures.iter().rfind(|node| failure.cause.contains(&node.to_string()));
                Filter { execution: blamed.map(|node| node.execution.number), output_only: true, ..Filter::default() }
            }
            None if self.run.state.result.is_none() => Filter::default(),
            None => return Ok(None),
        };
        Ok(Some(latest(ledger, &self.run, &filter, 0, LAST_LINES).await?).filter(|window| !window.lines.is_empty()))
    }

    /// Attempts share their branch and their pull request, so this has what earlier ones delivered too.
    pub fn delivered(&self) -> Vec<Delivered> {
        let so_far = self.attempts.iter().filter(|attempt| attempt.number <= self.run.number);
        let mut published = Vec::new();
        for publication in so_far.flat_map(|attempt| &attempt.state.published) {
            if !published.contains(&publication) {
                published.push(publication);
            }
        }
        // The address is the forge's word, and must not be one that runs a script.
        let page = |url: &String| Some(url.clone()).filter(|url| url.starts_with("https://"));
        let project = self.run.attempt.meta.source.project();
        let describe = |publication: &Publication| match publication {
            Publication::Branch { name } => {
                Delivered { what: format!("Branch {name}"), link: project.as_ref().map(|at| at.page("tree", name)) }
            }
            Publication::PullRequest { number, url } => {
                Delivered { what: format!("Pull request #{number}"), link: page(url) }
            }
            Publication::Comment { url } => Delivered { what: "Comment".to_owned(), link: page(url) },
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

pub fn mark_of(failure: &Failure) -> Mark {
    if failure.reason == Reason::ForceStopped.word() { Mark::Stopped } else { Mark::Failed }
}

impl StoredRun {
    pub(in crate::ui) fn badge(&self) -> Badge {
        let state = &self.state;
        match &state.result {
            Some(RunResult::Succeeded { .. }) => Mark::Succeeded.saying("Succeeded"),
            Some(RunResult::Failed(failure)) if mark_of(failure) == Mark::Stopped => Mark::Stopped.saying("Stopped"),
            Some(RunResult::Failed(_)) => Mark::Failed.saying("Failed"),
            None if state.stop_requested => Mark::Running.saying("Stopping"),
            None if state.ending.is_some() => Mark::Running.saying("Saving"),
            None if state.graph_started => Mark::Running.saying("Running"),
            None if state.stage.is_some() => Mark::Running.saying("Preparing"),
            None => Mark::Waiting.saying("Queued"),
        }
    }

    /// The nodes at work, or the reason for a failure.
    pub(in crate::ui) fn detail(&self) -> String {
        let mut nodes = Vec::from_iter(self.state.active.iter().map(|execution| execution.node.as_str()));
        nodes.dedup();
        match &self.state.result {
            Some(RunResult::Failed(failure)) if mark_of(failure) == Mark::Failed => failure.reason.clone(),
            _ => nodes[..nodes.len().min(3)].join(", "),
        }
    }

    pub(in crate::ui) fn repository(&self) -> &str {
        short_repository(&self.attempt.meta.source.repository)
    }

    pub(in crate::ui) fn start(&self) -> Moment {
        Moment(self.started_at.unwrap_or(self.submitted_at))
    }

    pub(in crate::ui) fn duration(&self) -> Option<Lapse> {
        Some(Lapse { from: self.started_at?, to: self.finished_at })
    }

    pub(in crate::ui) fn tokens(&self) -> Tokens {
        Tokens(self.state.usage)
    }
}
