//! Answers an agent that asks for a check. Unlike at the gate, agents may change the files while it runs.

use std::time::{Instant, SystemTime};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::{CheckPlan, CheckResult};
use zeroshot_protocol::project::Check;

use super::Checks;
use super::attribution::Unattributed;
use super::execution::{CheckRun, undo_notice};
use super::results::Subject;
use crate::differ::{Action, Change, ChangedFile, listed};
use crate::file_times::ChangeTime;

pub(super) struct Request<'a> {
    pub plan: &'a CheckPlan,
    /// Whether the agent's shell goes on with other commands meanwhile.
    pub is_in_background: bool,
    pub cancel: &'a CancellationToken,
}

#[derive(Clone)]
pub(super) struct Answer {
    pub has_passed: bool,
    pub text: String,
}

impl Answer {
    fn stored(pass: &CheckResult) -> Self {
        let text = format!("The check {} passed on these very files before, in {}.", pass.name, pass.time());
        Self { has_passed: true, text }
    }

    fn of(check_run: &CheckRun, notice: &str) -> Self {
        let text = format!("{}\n\n{notice}", check_run.report()).trim_end().to_owned();
        Self { has_passed: check_run.result.has_passed(), text }
    }
}

/// The latest answer. Those who asked for its check while that ran share it, and whoever asks later has a failure tried again.
pub(super) struct SharedAnswer {
    check: String,
    answer: Answer,
    given_at: Instant,
}

/// What has become of the files while a check ran.
struct Writes {
    tree: String,
    /// What differs now.
    differences: Vec<ChangedFile>,
    /// The files from before that were written or removed, even if they were then put back.
    touched: Vec<String>,
}

impl Checks<'_> {
    pub(super) async fn answer(&self, check: &Check, request: &Request<'_>) -> anyhow::Result<Answer> {
        let Request { plan, cancel, .. } = *request;
        let asked_at = Instant::now();
        if let Some(known) = self.known_files.get().await?
            && let Some(pass) = self.results.stored(plan, check, &Subject::of(self.run, known).await?)
        {
            return Ok(Answer::stored(&pass));
        }

        let _lock = cancel.run_until_cancelled(self.lock.lock()).await.context("it was stopped")?;
        // The files are known to be as the last run left them only if no agent has edited one since.
        if self.known_files.get().await?.is_some()
            && let Some(shared) = self.latest_answer.borrow().as_ref()
            && shared.check == check.name
            && shared.given_at > asked_at
        {
            return Ok(shared.answer.clone());
        }
        let mut subject = Subject::of(self.run, self.known_files.stage(cancel).await?).await?;
        if let Some(pass) = self.results.stored(plan, check, &subject) {
            return Ok(Answer::stored(&pass));
        }
        let mut text = String::new();
        for earlier in self.results.prerequisites(plan, check, &subject) {
            let answer = self.run_beside_agents(earlier, subject, request).await?;
            text += &format!("{}\n\n", answer.text);
            subject = Subject::of(self.run, self.known_files.stage(cancel).await?).await?;
        }
        let mut answer = self.run_beside_agents(check, subject, request).await?;
        answer.text.insert_str(0, &text);
        let shared = SharedAnswer { check: check.name.clone(), answer: answer.clone(), given_at: Instant::now() };
        self.latest_answer.replace(Some(shared));
        Ok(answer)
    }

    /// `subject` must be the files that were last noted.
    async fn run_beside_agents(
        &self,
        check: &Check,
        subject: Subject,
        request: &Request<'_>,
    ) -> anyhow::Result<Answer> {
        let idle_mark = self.agents.idle_mark().filter(|_| !request.is_in_background);
        let began = SystemTime::now();
        let since = ChangeTime::before_now()?;
        self.files.save_index().await;
        let check_run = self.execute(check, &subject, request.cancel).await;
        let writes = self.writes_since(&subject.change, since).await?;
        let were_agents_idle = check_run.is_ok() && idle_mark.is_some() && self.agents.idle_mark() == idle_mark;
        let under_review = self.reviews.change().await;
        // Nothing that is written during a review becomes part of the change, whoever writes it.
        let is_all_the_checks = were_agents_idle || under_review.is_some();

        let is_clear = writes.touched.is_empty() && (writes.differences.is_empty() || is_all_the_checks);
        let notice = if is_clear {
            self.remove_new_files(check, &subject.change, writes, began).await?
        } else {
            self.leave_writes(check, &subject.change, writes, were_agents_idle).await
        };
        self.files.restore_index(is_all_the_checks).await;
        let check_run = check_run?;
        // What reviewers have left is not the run's change, so a result on it is not shown as the run's.
        if is_clear && under_review.is_some_and(|change| change.root.tree != subject.tree()) {
            self.results.remember(&check_run.result);
        } else if is_clear {
            self.record(&check_run.result).await;
        }
        Ok(Answer::of(&check_run, &notice))
    }

    async fn writes_since(&self, before: &Change, since: ChangeTime) -> anyhow::Result<Writes> {
        let tree = before.root.tree.clone();
        if self.known_files.get().await?.is_some() {
            return Ok(Writes { tree, differences: Vec::new(), touched: Vec::new() });
        }
        let after = self.known_files.stage(&CancellationToken::new()).await?.root.tree;
        let differences = self.files.compare(&tree, &after).await?;
        let mut touched: Vec<String> = self.files.ask(Action::Touched { tree, since }).await?;
        touched.extend(differences.iter().filter(|file| file.old.is_some()).map(|file| file.path.clone()));
        Ok(Writes { tree: after, differences, touched })
    }

    /// Returns a notice for the agent.
    async fn remove_new_files(
        &self,
        check: &Check,
        before: &Change,
        writes: Writes,
        began: SystemTime,
    ) -> anyhow::Result<String> {
        if writes.differences.is_empty() {
            return Ok(String::new());
        }
        let notice = undo_notice(&check.name, &self.files.undo_writes(before, began).await?);
        self.log(&notice).await;
        self.known_files.note(before, &CancellationToken::new()).await?;
        Ok(format!("{notice}. If one of these was yours, the Git tree {} has it.", writes.tree))
    }

    /// For writes that may be an agent's. Returns a notice for it.
    async fn leave_writes(&self, check: &Check, before: &Change, writes: Writes, were_agents_idle: bool) -> String {
        let mut paths = writes.touched;
        paths.extend(writes.differences.iter().map(|file| file.path.clone()));
        paths.sort();
        paths.dedup();
        let notice = format!("The result is not stored, since files changed while the check ran: {}.", listed(&paths));
        self.log(&notice).await;
        if self.reviews.change().await.is_none() {
            let files = writes.differences;
            self.note_unattributed(Unattributed {
                check: check.clone(),
                before: before.clone(),
                files,
                were_agents_idle,
            });
        }
        notice
    }
}
