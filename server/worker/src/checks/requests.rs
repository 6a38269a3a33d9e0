//! Answers an agent that asks for a check. Unlike at the gate, agents may change the files while it runs.

use std::time::Instant;

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::{CheckPlan, CheckResult};
use zeroshot_protocol::project::Check;

use super::attempt::Attempt;
use super::attribution::Unattributed;
use super::{Checks, Subject};
use crate::differ::{Action, Change, ChangedFile, listed};
use crate::file_times::ChangeTime;

pub(super) struct Answer {
    pub has_passed: bool,
    pub text: String,
}

impl Answer {
    fn stored(pass: &CheckResult) -> Self {
        let text = format!("The check {} passed on these very files before, in {}.", pass.name, pass.time());
        Self { has_passed: true, text }
    }

    fn of(attempt: &Attempt) -> Self {
        Self { has_passed: attempt.result.has_passed(), text: attempt.report() }
    }
}

/// What has become of the files while a check ran.
struct Writes {
    tree: String,
    /// What differs now.
    written: Vec<ChangedFile>,
    /// The files from before that were written or removed, even if they were then put back.
    changed: Vec<String>,
}

impl Checks<'_> {
    pub(super) async fn answer(
        &self,
        plan: &CheckPlan,
        check: &Check,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Answer> {
        let asked_at = Instant::now();
        let Some(_lock) = cancel.run_until_cancelled(self.lock.lock()).await else { anyhow::bail!("it was stopped") };
        if let Some(known) = self.known_files().await?
            && let Some(pass) = self.stored(plan, check, &self.subject(known).await?)
        {
            return Ok(Answer::stored(&pass));
        }
        let subject = self.subject(self.stage_and_note(cancel).await?).await?;
        if let Some(pass) = self.stored(plan, check, &subject) {
            return Ok(Answer::stored(&pass));
        }
        // Those who asked while a check ran share its failure. Whoever asks later has it tried again.
        if let Some((ended_at, attempt)) = self.requested.borrow().get(&check.name)
            && *ended_at > asked_at
            && subject.has(check, &attempt.result)
        {
            return Ok(Answer::of(attempt));
        }
        self.run_beside_agents(check, subject, cancel).await
    }

    async fn run_beside_agents(
        &self,
        check: &Check,
        subject: Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Answer> {
        let activity = self.activity.get();
        let began = ChangeTime::before_now()?;
        let attempt = self.attempt(check, &subject, cancel).await;
        let Writes { tree, written, mut changed } = self.writes_during_check(&subject.change, began).await?;
        // Nothing that is written during a review becomes part of the change, whoever writes it.
        let under_review = self.reviews.change().await;
        let were_agents_idle = attempt.is_ok() && self.activity.get() == activity;

        if changed.is_empty() && (written.is_empty() || were_agents_idle || under_review.is_some()) {
            let mut undone = Vec::new();
            if !written.is_empty() {
                undone = self.undo_writes(check, &subject.change).await?;
                self.note_files(&subject.change, None, cancel).await?;
            }
            let attempt = attempt?;
            // What reviewers have left is not the run's change, so a result on it is not shown as the run's.
            if under_review.is_some_and(|change| change.root.tree != subject.tree()) {
                self.remember(&attempt.result);
            } else {
                self.record(&attempt.result).await;
            }
            let mut answer = Answer::of(&attempt);
            if !undone.is_empty() {
                answer.text += &format!(
                    "\n\nThese files appeared while it ran, and were removed as its own: {}. The Git tree {tree} has them.",
                    listed(&undone)
                );
            }
            self.requested.borrow_mut().insert(check.name.clone(), (Instant::now(), attempt));
            return Ok(answer);
        }

        changed.extend(written.iter().map(|file| file.path.clone()));
        changed.sort();
        changed.dedup();
        let notice =
            format!("The result is not stored, since files changed while the check ran: {}.", listed(&changed));
        self.log(&notice).await;
        if under_review.is_none() {
            // An agent that was at work has most likely made the edits itself, and finding out takes another run.
            let files = written.into_iter().filter(|file| were_agents_idle || file.old.is_none()).collect();
            self.note_unattributed(Unattributed { check: check.clone(), before: subject.change, files });
        }
        let answer = Answer::of(&attempt?);
        Ok(Answer { text: format!("{}\n\n{notice}", answer.text), ..answer })
    }

    /// `before` must be the files that were last noted.
    async fn writes_during_check(&self, before: &Change, began: ChangeTime) -> anyhow::Result<Writes> {
        if self.known_files().await?.is_some() {
            return Ok(Writes { tree: before.root.tree.clone(), written: Vec::new(), changed: Vec::new() });
        }
        let (after, written) = self.written_since(before).await?;
        let touched = Action::Touched { tree: before.root.tree.clone(), since: began };
        let mut changed: Vec<String> = self.ask_differ(touched, &CancellationToken::new()).await?;
        changed.extend(written.iter().filter(|file| file.old.is_some()).map(|file| file.path.clone()));
        Ok(Writes { tree: after.root.tree, written, changed })
    }

    /// Stages the files, and compares them with `before`. A stop does not cut this short.
    pub(super) async fn written_since(&self, before: &Change) -> anyhow::Result<(Change, Vec<ChangedFile>)> {
        let never = CancellationToken::new();
        let after = self.stage_and_note(&never).await?;
        if after.root.tree == before.root.tree {
            return Ok((after, Vec::new()));
        }
        let comparing = Action::Compare { old: before.root.tree.clone(), new: after.root.tree.clone() };
        Ok((after, self.ask_differ(comparing, &never).await?))
    }
}
