//! Decides whether a delivery has nothing to do but wait, and polls the forge for as long as that holds.

use std::time::Duration;

use zeroshot_protocol::forge::{ForgeKind, Project};
use zeroshot_protocol::wait::{Awaited, PullWatch};

use crate::events::is_for_triggers;
use crate::{Access, Error, Feedback, Forge, GitHub, GitLab, Gitea, PullState, Readiness, Removal, Result, Status};

/// What one poll usually costs at most on GitHub: one GraphQL query, and three lists of feedback. The lists, like the
/// other REST requests that some polls make, are conditional, and cost nothing while their answers are unchanged.
pub const REQUESTS_PER_POLL: u32 = 4;

/// For what is not known to be under way, such as a check that has not reported or a rule that blocks the merge.
pub const STALLED_LIMIT: Duration = Duration::from_secs(30 * 60);
/// For CI or a merge queue that is at work. GitHub itself gives a job this long to find a runner.
const RUNNING_LIMIT: Duration = Duration::from_secs(24 * 3600);

/// What the delivery waits for, or `None` if a worker has something to do.
///
/// A worker hands a wait to control only on `Some`, and control wakes a worker on `None`. Since both ask this function,
/// they cannot pass one state of the forge back and forth.
pub fn passive_wait(watch: &PullWatch, status: &Status, feedback: &[Feedback]) -> Option<Awaited> {
    let has_changed = status.state != PullState::Open
        || status.head != watch.head
        || status.base.as_ref().is_some_and(|base| *base != watch.base)
        || new_removal(watch, status).is_some()
        || new_feedback(watch, feedback).next().is_some();
    if has_changed {
        return None;
    }
    let awaited = |what: &str, limit| Some(Awaited::new(what, limit));
    match &status.readiness {
        Readiness::Waiting(what) => awaited(what, Some(STALLED_LIMIT)),
        Readiness::ChecksRunning(what) => awaited(what, Some(RUNNING_LIMIT)),
        Readiness::NeedsPeople(what) if watch.merges => Some(Awaited::person(what)),
        // A token that may bypass the rule could merge now, so the merge is not even tried.
        Readiness::Blocked(what) if watch.merges => awaited(what, Some(STALLED_LIMIT)),
        // If a person has queued the pull request, a worker must first record that in the watch.
        Readiness::Queued if watch.may_be_queued => awaited("the merge queue", Some(RUNNING_LIMIT)),
        Readiness::NeedsPeople(_)
        | Readiness::Blocked(_)
        | Readiness::Queued
        | Readiness::Conflict
        | Readiness::PossibleConflict
        | Readiness::ChecksFailed(_)
        | Readiness::Behind
        | Readiness::DraftFromCommit
        | Readiness::Ready => None,
    }
}

/// The removal from the merge queue that has happened since the delivery's merge began.
pub fn new_removal<'a>(watch: &PullWatch, status: &'a Status) -> Option<&'a Removal> {
    if !watch.may_be_queued || matches!(status.readiness, Readiness::Queued) {
        return None;
    }
    status.last_removal.as_ref().filter(|removal| watch.earlier_removal.as_ref() != Some(&removal.id))
}

/// The items that no round has dealt with.
pub fn new_feedback<'a>(watch: &'a PullWatch, feedback: &'a [Feedback]) -> impl Iterator<Item = &'a Feedback> {
    let for_delivery = feedback.iter().filter(|item| !is_for_triggers(item));
    for_delivery.filter(|item| watch.handled_feedback.as_ref().is_some_and(|seen| !seen.contains(&item.digest())))
}

/// Polls the pull requests of one project with one token. Keep it between polls, since it caches the forge's answers.
pub struct PullPoller(Client);

enum Client {
    GitHub(GitHub),
    GitLab(GitLab),
    Gitea(Gitea),
}

impl PullPoller {
    /// Makes no request, but reads the trusted certificates from disk.
    pub fn connect(project: &Project, access: &Access) -> Result<Self> {
        Ok(Self(match project.kind {
            ForgeKind::GitHub => Client::GitHub(GitHub::connect(project, access)?),
            ForgeKind::GitLab => Client::GitLab(GitLab::connect(project, access)?),
            ForgeKind::Gitea => Client::Gitea(Gitea::connect(project, access)?),
        }))
    }

    /// What the delivery waits for now, or `None` if a worker has something to do.
    pub async fn poll(&self, watch: &PullWatch) -> Result<Option<Awaited>> {
        match &self.0 {
            Client::GitHub(forge) => poll(forge, watch).await,
            Client::GitLab(forge) => poll(forge, watch).await,
            Client::Gitea(forge) => poll(forge, watch).await,
        }
    }

    pub async fn state(&self, number: u64) -> Result<PullState> {
        match &self.0 {
            Client::GitHub(forge) => Ok(forge.status(number).await?.state),
            Client::GitLab(forge) => Ok(forge.status(number).await?.state),
            Client::Gitea(forge) => Ok(forge.status(number).await?.state),
        }
    }

    pub async fn branch_tip(&self, branch: &str) -> Result<String> {
        match &self.0 {
            Client::GitHub(forge) => forge.branch_tip(branch).await,
            Client::GitLab(forge) => forge.branch_tip(branch).await,
            Client::Gitea(forge) => forge.branch_tip(branch).await,
        }
    }

    /// Does nothing if the pull request is in no queue.
    pub async fn leave_queue(&self, number: u64) -> Result<()> {
        match &self.0 {
            Client::GitHub(forge) => forge.leave_queue(number).await,
            Client::GitLab(forge) => forge.leave_queue(number).await,
            Client::Gitea(forge) => forge.leave_queue(number).await,
        }
    }
}

async fn poll(forge: &impl Forge, watch: &PullWatch) -> Result<Option<Awaited>> {
    let status = forge.status(watch.number).await?;
    if passive_wait(watch, &status, &[]).is_none() {
        return Ok(None);
    }
    if matches!(status.readiness, Readiness::Queued) && is_base_rewritten(forge, watch).await? {
        return Ok(None);
    }
    let feedback = if watch.handled_feedback.is_some() { forge.feedback(watch.number).await? } else { Vec::new() };
    Ok(passive_wait(watch, &status, &feedback))
}

/// After a force-push to the base, the queue could merge the removed commits back in. Only a worker can tell whether it
/// would. That worker records the base's new tip, so one force-push wakes it once.
async fn is_base_rewritten(forge: &impl Forge, watch: &PullWatch) -> Result<bool> {
    let Some(tip) = &watch.checked_base_tip else { return Ok(false) };
    match forge.branch_contains(&watch.base, tip).await {
        Ok(has_tip) => Ok(!has_tip),
        // A worker does not make this request, so it would find nothing wrong and be woken again and again.
        Err(Error::Denied(_) | Error::Refused(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MoreChecks;

    /// Control shares a poller between tasks. This fails by not compiling.
    const _: fn(&PullPoller, &PullWatch) = |poller, watch| {
        fn sendable(_: impl Send) {}
        sendable(poller);
        sendable(poller.poll(watch));
        sendable(poller.leave_queue(1));
    };

    fn watch() -> PullWatch {
        PullWatch { head: "ours".into(), base: "main".into(), merges: true, ..PullWatch::default() }
    }

    fn status(readiness: Readiness) -> Status {
        Status {
            head: "ours".into(),
            base: Some("main".into()),
            state: PullState::Open,
            readiness,
            more_checks: MoreChecks::No,
            has_queue: false,
            last_removal: None,
        }
    }

    fn running() -> Status {
        status(Readiness::ChecksRunning("checks".into()))
    }

    #[test]
    fn each_readiness_is_a_wait_or_work() {
        let stalled = Some(Some(STALLED_LIMIT));
        let running = Some(Some(RUNNING_LIMIT));
        let unlimited = Some(None);
        let only_opens = PullWatch { merges: false, ..watch() };
        let queued = PullWatch { may_be_queued: true, ..watch() };
        for (readiness, expected) in [
            (Readiness::Waiting("a check".into()), [stalled, stalled, stalled]),
            (Readiness::ChecksRunning("checks".into()), [running, running, running]),
            (Readiness::NeedsPeople("a review".into()), [None, unlimited, unlimited]),
            (Readiness::Blocked("a rule".into()), [None, stalled, stalled]),
            (Readiness::Queued, [None, None, running]),
            (Readiness::Ready, [None; 3]),
            (Readiness::Conflict, [None; 3]),
            (Readiness::PossibleConflict, [None; 3]),
            (Readiness::ChecksFailed(Vec::new()), [None; 3]),
            (Readiness::Behind, [None; 3]),
            (Readiness::DraftFromCommit, [None; 3]),
        ] {
            let status = status(readiness);
            let limit = |watch| passive_wait(watch, &status, &[]).map(|awaited| awaited.limit);
            assert_eq!([&only_opens, &watch(), &queued].map(limit), expected, "{:?}", status.readiness);
        }
    }

    #[test]
    fn a_change_to_the_pull_request_is_work() {
        for (status, is_wait) in [
            (running(), true),
            (Status { base: None, ..running() }, true),
            (Status { base: Some("release".into()), ..running() }, false),
            (Status { head: "theirs".into(), ..running() }, false),
            (Status { state: PullState::Closed, ..running() }, false),
            (Status { state: PullState::Merged("merge".into()), ..running() }, false),
        ] {
            assert_eq!(passive_wait(&watch(), &status, &[]).is_some(), is_wait, "{status:?}");
        }
    }

    #[test]
    fn only_a_new_removal_from_the_queue_is_work() {
        for (may_be_queued, earlier, now, is_wait) in [
            (false, None, running(), true),
            (true, None, running(), false),
            (true, Some("1"), running(), false),
            (true, Some("2"), running(), true),
            (true, Some("1"), status(Readiness::Queued), true),
        ] {
            let watch = PullWatch { may_be_queued, earlier_removal: earlier.map(String::from), ..watch() };
            let removal = Removal { id: "2".into(), reason: "failed checks".into(), is_by_person: false };
            let now = Status { last_removal: Some(removal), ..now };
            assert_eq!(passive_wait(&watch, &now, &[]).is_some(), is_wait, "{watch:?} {now:?}");
        }
    }

    #[test]
    fn only_new_or_edited_feedback_is_work() {
        let item =
            |body: &str| Feedback { id: "review:8".into(), author: "a".into(), body: body.into(), location: None };
        let handled = || Some([item("Rename it").digest()].into());
        for (handled_feedback, body, is_wait) in [
            (None, "Rename it", true),
            (Some([].into()), "Rename it", false),
            (handled(), "Rename it", true),
            (handled(), "Delete it", false),
        ] {
            let watch = PullWatch { handled_feedback, ..watch() };
            assert_eq!(passive_wait(&watch, &running(), &[item(body)]).is_some(), is_wait, "{watch:?} {body}");
        }
    }
}
