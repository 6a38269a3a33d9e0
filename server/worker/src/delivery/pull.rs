//! Gets the run's one pull request open and up to date.

use std::time::Duration;

use zeroshot_forge::{Forge, Pull, PullPoller, PullState};
use zeroshot_graph::GitWorker;
use zeroshot_protocol::event::{Level, Publication, Pushed};
use zeroshot_protocol::forge::Discussion;

use super::Outcome;
use super::errand::{Errand, Setback};
use super::publish::Branch;
use super::receipt::Verdict;
use super::text::{MARKER, Manifest};
use super::watch;

/// With the three seconds that a process gets, this still fits in the ten that Docker gives the server.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(5);
/// A forge may take a while to see a branch that has just been pushed, but not for ever.
const MAX_TRIES_TO_OPEN: u32 = 10;

pub async fn deliver<F: Forge>(
    branch: &Branch<'_>,
    forge: &F,
    worker: GitWorker,
    manifest: &Manifest,
) -> Result<Outcome<Verdict>, Setback> {
    let errand = branch.errand;
    if let Some(resumed) = &errand.job.resumed {
        return watch::follow(branch, forge, worker, resumed.pull.clone()).await;
    }
    let base = &errand.run.spec.source.branch;
    let find = async || match errand.ask(forge.find_pull(&branch.name, Some(base))).await? {
        None if errand.job.memory.pushed.is_some() => match errand.ask(forge.find_pull(&branch.name, None)).await? {
            Some(pull) => Err(Setback::refusal(format!(
                "someone has changed the base of {}; set it back to {base} before you resume",
                pull.url
            ))),
            None => Ok(None),
        },
        found => Ok(found),
    };
    let existing = errand.persist(find).await?;
    if let Some(pull) = &existing {
        branch.facts.borrow_mut().pull = pull.number.to_string();
        match &pull.state {
            PullState::Closed => return Err(Setback::refusal(format!("someone has closed {}", pull.url))),
            PullState::Merged(commit) => {
                return already_merged(branch, pull, commit, worker).map(Outcome::Finished);
            }
            // An earlier attempt may have been killed there. It must not merge meanwhile, and would refuse the push.
            PullState::Open if worker.mode == "merge" => {
                errand.persist(async || errand.ask(forge.leave_queue(pull.number)).await).await?
            }
            PullState::Open => {}
        }
    }
    let title = manifest.pull_title::<F>();
    let update = async |pull: &Pull| {
        let body = manifest.pull_body::<F>(&pull.body);
        if pull.state == PullState::Open && (pull.title != title || pull.body != body) {
            errand.ask(forge.update_pull(pull.number, &title, &body)).await?;
        }
        Ok::<_, Setback>(())
    };
    let publish = async || {
        let outgoing = branch.prepare(manifest).await?;
        // An edit can start the workflows again, and after the push that would cancel the new commit's runs.
        if existing.is_some()
            && let Some(pull) = find().await?
        {
            update(&pull).await?;
        }
        branch.push(outgoing, manifest).await
    };
    errand.persist(publish).await?;

    // The round that the last feedback started has been through its reviews, and its work is on the branch.
    errand.remember(|memory| memory.handled.extend(memory.offered.take().unwrap_or_default().1)).await?;

    let mut tries = 0;
    let pull = errand.persist(async || {
        let Some(pull) = find().await? else {
            return match errand.ask(forge.open_pull(&branch.name, base, &title, &manifest.pull_body::<F>(""))).await {
                Err(Setback::Passing { cause, had_no_effect: false, .. }) if tries == MAX_TRIES_TO_OPEN => {
                    Err(Setback::crash(cause))
                }
                opened => {
                    tries = MAX_TRIES_TO_OPEN.min(tries + 1);
                    opened
                }
            };
        };
        update(&pull).await?;
        Ok(pull)
    });
    let pull = pull.await?;
    branch.facts.borrow_mut().pull = pull.number.to_string();
    errand.announce(Publication::PullRequest { number: pull.number, url: pull.url.clone() }).await;
    errand.log(&format!("The pull request is {}", pull.url)).await;
    if let Some(issue) = manifest.issue {
        tell_issue(branch, forge, issue, &pull).await?;
    }
    if worker.success() == "opened" {
        return match pull.state {
            PullState::Open => Ok(Outcome::Finished(Verdict::success(worker, pull.url))),
            _ => Err(Setback::crash(format!("{} is no longer open", pull.url))),
        };
    }

    watch::follow(branch, forge, worker, watch::begin(branch, worker, &pull)).await
}

/// However the delivery has ended, a pull request that is left in a queue could still merge.
pub async fn leave_queue(errand: &Errand<'_>) {
    let Some(pull) = errand.queued_pull.take() else { return };
    if let Err(problem) = try_to_leave_queue(errand, pull.number).await {
        errand.note(Level::Error, &format!("{} may still be in the merge queue, and merge: {problem}", pull.url)).await;
    }
}

/// Goes on though the delivery has been cancelled, but not for long.
async fn try_to_leave_queue(errand: &Errand<'_>, number: u64) -> Result<(), String> {
    let project = errand.run.spec.source.project().ok_or("the source has no forge")?;
    let access = errand.access(&project).map_err(|_| "there is no token for the forge")?;
    let forge = PullPoller::connect(&project, &access).map_err(|error| error.to_string())?;
    let leaving = async {
        loop {
            match forge.leave_queue(number).await {
                Err(zeroshot_forge::Error::Passing { .. }) => tokio::time::sleep(Duration::from_millis(500)).await,
                left => return left.map_err(|error| error.to_string()),
            }
        }
    };
    tokio::time::timeout(LEAVING_TIMEOUT, leaving).await.unwrap_or(Err("the forge could not be reached".to_owned()))
}

/// That counts only if what was merged is what was reviewed.
fn already_merged(branch: &Branch<'_>, pull: &Pull, commit: &str, worker: GitWorker) -> Result<Verdict, Setback> {
    let is_reviewed = |pushed: Pushed| pushed.head == pull.head && pushed.reviewed.contains(&branch.change.root.tree);
    if !branch.errand.memory().pushed.is_some_and(is_reviewed) {
        let problem = format!("{} has been merged at {}, so it cannot take this workspace", pull.url, pull.head);
        return Err(Setback::refusal(problem));
    }
    let mut facts = branch.facts.borrow_mut();
    (facts.head, facts.merge) = (pull.head.clone(), commit.to_owned());
    Ok(Verdict::success(worker, format!("{} was merged as {commit}", pull.url)))
}

/// A courtesy, so an issue that does not exist or is locked costs only a warning.
async fn tell_issue<F: Forge>(branch: &Branch<'_>, forge: &F, issue: u64, pull: &Pull) -> Result<(), Setback> {
    let (errand, marker) = (branch.errand, format!("{MARKER}delivery:{} -->", branch.name));
    let telling = errand.persist(async || {
        let comments = errand.ask(forge.own_comments(Discussion::Issue(issue))).await?;
        if !comments.iter().any(|comment| comment.body.contains(&marker)) {
            let body = format!("A change for this issue is in {}.\n\n{marker}", pull.url);
            errand.ask(forge.post_comment(Discussion::Issue(issue), &body)).await?;
        }
        Ok(())
    });
    match telling.await {
        Err(Setback::Failed(_, cause)) if !errand.cancel.is_cancelled() => {
            errand.note(Level::Warn, &format!("Issue {issue} could not be told of the pull request: {cause}")).await;
            Ok(())
        }
        told => told,
    }
}
