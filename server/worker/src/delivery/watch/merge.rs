//! Asks the forge for a merge. A refusal may be temporary, and a failure may hide a merge that must not be made twice.

use std::time::{Duration, Instant};

use zeroshot_forge::{Error, Forge, Status};
use zeroshot_protocol::wait::PullWatch;

use super::super::error::DeliveryError;
use super::super::publish::Branch;
use super::REPEAT_REQUEST_AFTER;
use super::waits::{Wait, is_within, now};

/// The pause before each new try after a refusal. A forge can call a pull request mergeable a moment too early.
const PAUSES_AFTER_REFUSALS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];
const MAX_UNCLEAR_ANSWERS: u32 = 6;
/// The pause grows by this much with each unclear answer.
const PAUSE_AFTER_UNCLEAR_ANSWER: Duration = Duration::from_secs(5);
/// How long the forge gets to confirm a merge if the base has moved, and Git cannot tell whether that merge moved it.
const CONFIRMATION_LIMIT: Duration = Duration::from_secs(60);

const CONFIRMATION: &str = "the forge to confirm the merge";

/// The short-lived state of a merge. What must outlast a hand-off to control is in the [`PullWatch`].
#[derive(Default)]
pub struct Merge {
    /// When to ask again, and what the forge said.
    refusal: Option<(Instant, String)>,
    unclear: Option<UnclearAnswer>,
}

/// A 5xx or a lost reply. The forge may have moved the base, and yet left the pull request open.
struct UnclearAnswer {
    at: Instant,
    cause: String,
    base_before: Option<String>,
}

pub enum MergeResult {
    NotMerged,
    NotKnownYet(Wait),
    /// Holds the base's tip.
    Merged(String),
}

impl Merge {
    /// Requests the merge, unless it is too early to ask again.
    pub async fn request(
        &mut self,
        branch: &Branch<'_>,
        forge: &impl Forge,
        pull: &mut PullWatch,
        status: &Status,
    ) -> Result<Wait, DeliveryError> {
        if let Some(wait) = self.after_refusal() {
            return Ok(wait);
        }
        if is_within(REPEAT_REQUEST_AFTER, pull.progress.merge_accepted_at) {
            return Ok(Wait::bounded(CONFIRMATION));
        }
        let context = branch.context;
        let base_before = branch.check_base().await?;
        let progress = &mut pull.progress;
        match context.call_forge(async { Ok(forge.merge(pull.number, &status.head).await) }).await? {
            Ok(()) => progress.merge_accepted_at = Some(now()),
            Err(Error::Refused(cause)) if progress.merge_refusals < PAUSES_AFTER_REFUSALS.len() => {
                self.refusal = Some((Instant::now() + PAUSES_AFTER_REFUSALS[progress.merge_refusals], cause));
                progress.merge_refusals += 1;
            }
            // Asking twice for a place in a queue does no harm.
            Err(Error::Transient { cause, had_no_effect: false, .. }) if !status.has_queue => {
                context.log(&format!("It is not clear whether the merge took place: {cause}")).await;
                self.unclear = Some(UnclearAnswer { at: Instant::now(), cause, base_before });
                progress.unclear_merge_answers += 1;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(self.after_refusal().unwrap_or_else(|| Wait::bounded(CONFIRMATION)))
    }

    fn after_refusal(&self) -> Option<Wait> {
        let (retry_at, cause) = self.refusal.as_ref()?;
        Wait::until(*retry_at, format!("another try at the merge: {cause}"))
    }

    /// Finds out from the base branch whether a request with an unclear answer took effect.
    pub async fn resolve_unclear_answer(
        &mut self,
        branch: &Branch<'_>,
        pull: &PullWatch,
    ) -> Result<MergeResult, DeliveryError> {
        let Some(UnclearAnswer { at, cause, base_before }) = &self.unclear else { return Ok(MergeResult::NotMerged) };
        let unclear_answers = pull.progress.unclear_merge_answers;
        if let Some(wait) = Wait::until(*at + PAUSE_AFTER_UNCLEAR_ANSWER * unclear_answers, CONFIRMATION) {
            return Ok(MergeResult::NotKnownYet(wait));
        }
        let base = branch.fetch_base().await?;
        let head = branch.head();
        if base_before.as_ref() == Some(&base) {
            if unclear_answers >= MAX_UNCLEAR_ANSWERS {
                return Err(DeliveryError::crash(format!(
                    "{MAX_UNCLEAR_ANSWERS} requests to merge have failed: {cause}"
                )));
            }
            self.unclear = None;
            return Ok(MergeResult::NotMerged);
        }
        let has_same_files = branch.workspace.tree_of(&base).await? == branch.workspace.tree_of(&head).await?;
        if has_same_files || branch.remote.is_ancestor(&head, &base).await {
            return Ok(MergeResult::Merged(base));
        }
        Wait::until(*at + CONFIRMATION_LIMIT, CONFIRMATION).map(MergeResult::NotKnownYet).ok_or_else(|| {
            DeliveryError::crash(format!(
                "{cause}. The base has moved since, so {} may have been merged though it is still open. \
                 Resume the run if the base lacks the change",
                pull.url
            ))
        })
    }
}
