//! Gets the run's one pull request open and up to date.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use zeroshot_forge::{Forge, Pull, PullPoller, PullState};
use zeroshot_graph::GitWorker;
use zeroshot_protocol::event::{DeliveryState, Level, Publication, Pushed};
use zeroshot_protocol::forge::Discussion;

use super::Outcome;
use super::answer::Verdict;
use super::context::DeliveryContext;
use super::error::DeliveryError;
use super::publish::Branch;
use super::text::{ChangeText, MARKER};
use super::update::update;
use super::watch;

/// With the three seconds that a process gets to exit, this fits in the ten seconds that Docker gives the server.
const LEAVE_QUEUE_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_QUEUE_RETRY: Duration = Duration::from_millis(500);
/// A forge may take a while to see a branch that has just been pushed, but not for ever.
const MAX_TRIES_TO_OPEN: u32 = 10;

pub async fn deliver<F: Forge>(
    branch: &Branch<'_>,
    forge: &F,
    worker: GitWorker,
    change_text: &ChangeText,
) -> Result<Outcome<Verdict>, DeliveryError> {
    let context = branch.context;
    if let Some(pull) = &context.job.resumed {
        return watch::follow(branch, forge, worker, change_text, pull.clone()).await;
    }
    let base = &context.run.spec.source.branch;
    let find = async || match context.call_forge(forge.find_pull(&branch.name, Some(base))).await? {
        None if context.job.state.pushed.is_some() => {
            match context.call_forge(forge.find_pull(&branch.name, None)).await? {
                Some(pull) => Err(DeliveryError::refusal(format!(
                    "someone has changed the base of {}; set it back to {base} before you resume",
                    pull.url
                ))),
                None => Ok(None),
            }
        }
        found => Ok(found),
    };
    let existing = context.retry(find).await?;
    if let Some(pull) = &existing {
        branch.facts.borrow_mut().pull = pull.number.to_string();
        match &pull.state {
            PullState::Closed => return Err(DeliveryError::refusal(format!("someone has closed {}", pull.url))),
            PullState::Merged(commit) => {
                return already_merged(branch, pull, commit, worker).map(Outcome::Finished);
            }
            // An earlier attempt may have left it in the merge queue, where it could merge, and which refuses pushes.
            PullState::Open if worker.mode == "merge" => {
                context.retry(async || context.call_forge(forge.leave_queue(pull.number)).await).await?
            }
            PullState::Open => {}
        }
    }
    let publish = async || {
        let outgoing = branch.prepare(change_text).await?;
        // An edit can start the workflows again, and after the push that would cancel the new commit's runs.
        if existing.is_some()
            && let Some(pull) = find().await?
        {
            update(context, forge, &pull, change_text, &outgoing.head).await?;
        }
        branch.push(outgoing, change_text).await
    };
    context.retry(publish).await?;

    // The round that the last feedback started has been through its reviews, and its work is on the branch.
    let mark_handled = |state: &mut DeliveryState| {
        if let Some((_, digests)) = state.offered.take() {
            state.handled.extend(digests);
        }
    };
    context.update_state(mark_handled).await?;

    let mut tries = 0;
    let pull = context.retry(async || {
        let Some(pull) = find().await? else {
            let title = change_text.pull_title::<F>();
            let body = change_text.pull_body::<F>("", context.receipt_for(&branch.head()).as_deref());
            return match context.call_forge(forge.open_pull(&branch.name, base, &title, &body)).await {
                Err(DeliveryError::Transient { cause, had_no_effect: false, .. }) if tries == MAX_TRIES_TO_OPEN => {
                    Err(DeliveryError::crash(cause))
                }
                opened => {
                    tries = MAX_TRIES_TO_OPEN.min(tries + 1);
                    opened
                }
            };
        };
        update(context, forge, &pull, change_text, &branch.head()).await?;
        Ok(pull)
    });
    let pull = pull.await?;
    branch.facts.borrow_mut().pull = pull.number.to_string();
    context.report_publication(Publication::PullRequest { number: pull.number, url: pull.url.clone() }).await;
    context.log(&format!("The pull request is {}", pull.url)).await;
    if let Some(issue) = change_text.issue {
        comment_on_issue(branch, forge, issue, &pull).await?;
    }
    if worker.success() == "opened" {
        return match pull.state {
            PullState::Open => Ok(Outcome::Finished(Verdict::success(worker, pull.url))),
            _ => Err(DeliveryError::crash(format!("{} is no longer open", pull.url))),
        };
    }

    watch::follow(branch, forge, worker, change_text, watch::begin(branch, worker, &pull)).await
}

/// However the delivery has ended, a pull request that is left in a queue could still merge.
pub async fn leave_queue(context: &DeliveryContext<'_>) {
    let Some(pull) = context.queued_pull.take() else { return };
    if let Err(problem) = try_to_leave_queue(context, pull.number).await {
        context
            .note(Level::Error, &format!("{} may still be in the merge queue, and merge: {problem}", pull.url))
            .await;
    }
}

/// Goes on though the delivery has been cancelled, but not for long.
async fn try_to_leave_queue(context: &DeliveryContext<'_>, number: u64) -> Result<(), String> {
    let project = context.run.spec.source.project().ok_or("the source has no forge")?;
    let access = context.access(&project).map_err(|_| "there is no token for the forge")?;
    let forge = PullPoller::connect(&project, &access).map_err(|error| error.to_string())?;
    let leaving = (|| forge.leave_queue(number))
        .retry(ConstantBuilder::new().with_delay(LEAVE_QUEUE_RETRY).with_jitter().without_max_times())
        .when(|error| matches!(error, zeroshot_forge::Error::Transient { .. }));
    match tokio::time::timeout(LEAVE_QUEUE_TIMEOUT, leaving).await {
        Ok(left) => left.map_err(|error| error.to_string()),
        Err(_) => Err("the forge could not be reached".to_owned()),
    }
}

/// A pull request that is merged already is a success only if the reviewed files were merged.
fn already_merged(branch: &Branch<'_>, pull: &Pull, commit: &str, worker: GitWorker) -> Result<Verdict, DeliveryError> {
    let is_reviewed = |pushed: Pushed| pushed.head == pull.head && pushed.reviewed.contains(&branch.change.root.tree);
    if !branch.context.state().pushed.is_some_and(is_reviewed) {
        let problem = format!(
            "{} has been merged at {}, so it cannot take this workspace. Follow the run up, to open another",
            pull.url, pull.head
        );
        return Err(DeliveryError::refusal(problem));
    }
    let mut facts = branch.facts.borrow_mut();
    facts.head = pull.head.clone();
    facts.merge = commit.to_owned();
    Ok(Verdict::success(worker, format!("{} was merged as {commit}", pull.url)))
}

/// The comment is optional, so an issue that does not exist or is locked causes only a warning.
async fn comment_on_issue<F: Forge>(
    branch: &Branch<'_>,
    forge: &F,
    issue: u64,
    pull: &Pull,
) -> Result<(), DeliveryError> {
    let context = branch.context;
    let marker = format!("{MARKER}delivery:{} -->", branch.name);
    let commenting = context.retry(async || {
        let comments = context.call_forge(forge.own_comments(Discussion::Issue(issue))).await?;
        if !comments.iter().any(|comment| comment.body.contains(&marker)) {
            let body = format!("A change for this issue is in {}.\n\n{marker}", pull.url);
            context.call_forge(forge.post_comment(Discussion::Issue(issue), &body)).await?;
        }
        Ok(())
    });
    match commenting.await {
        Err(DeliveryError::Failed(_, cause)) if !context.cancel.is_cancelled() => {
            context.note(Level::Warn, &format!("Issue {issue} could not be told of the pull request: {cause}")).await;
            Ok(())
        }
        outcome => outcome,
    }
}
