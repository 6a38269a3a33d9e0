//! Gets the run's one pull request open and up to date.

use std::time::Duration;

use zeroshot_forge::{Forge, Pull, PullState};
use zeroshot_graph::GitWorker;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::forge::Discussion;

use super::errand::Setback;
use super::publish::Branch;
use super::receipt::Verdict;
use super::text::{MARKER, Manifest};
use super::watch::Watch;

/// With the three seconds that a process gets, this still fits in the ten that Docker gives the server.
const LEAVING_PATIENCE: Duration = Duration::from_secs(5);

pub async fn deliver<F: Forge>(
    branch: &Branch<'_>,
    forge: &F,
    worker: GitWorker,
    manifest: &Manifest,
) -> Result<Verdict, Setback> {
    let errand = branch.errand;
    // We are here again, so the round that the last feedback started has been through its reviews.
    errand.remember(|memory| memory.handled.extend(memory.offered.take().unwrap_or_default().1)).await?;

    let find = async || errand.ask(forge.find_pull(&branch.name, &errand.run.source.branch)).await;
    if let Some(pull) = errand.persist(find).await? {
        branch.facts.borrow_mut().pull = pull.number.to_string();
        match &pull.state {
            PullState::Closed => return Err(Setback::refusal(format!("someone has closed {}", pull.url))),
            PullState::Merged(commit) => {
                return already_merged(branch, &pull, commit, worker, manifest).await;
            }
            // An earlier attempt may have been killed there. It must not merge meanwhile, and would refuse the push.
            PullState::Open if worker.mode == "merge" => {
                errand.persist(async || errand.ask(forge.leave_queue(pull.number)).await).await?
            }
            PullState::Open => {}
        }
    }
    errand.persist(async || branch.publish(manifest, true).await).await?;

    let (title, base) = (manifest.pull_title::<F>(), &errand.run.source.branch);
    let pull = errand.persist(async || {
        let Some(pull) = find().await? else {
            return errand
                .ask(forge.open_pull(&branch.name, base, &title, &manifest.pull_body::<F>("")))
                .await;
        };
        let body = manifest.pull_body::<F>(&pull.body);
        if pull.state == PullState::Open && (pull.title != title || pull.body != body) {
            errand.ask(forge.update_pull(pull.number, &title, &body)).await?;
        }
        Ok(pull)
    });
    let pull = pull.await?;
    branch.facts.borrow_mut().pull = pull.number.to_string();
    errand.log(&format!("The pull request is {}", pull.url)).await;
    if let Some(issue) = manifest.issue {
        tell_issue(branch, forge, issue, &pull).await?;
    }
    if worker.success() == "opened" {
        return match pull.state {
            PullState::Open => Ok(Verdict::success(worker, pull.url)),
            _ => Err(Setback::crash(format!("{} is no longer open", pull.url))),
        };
    }

    let mut watch = Watch::new(branch, forge, worker, &pull);
    let outcome = watch.until_verdict().await;
    // However the wait ended, a pull request that is left in a queue could still merge.
    if watch.may_be_queued() {
        let problem = match tokio::time::timeout(LEAVING_PATIENCE, forge.leave_queue(pull.number)).await {
            Ok(left) => left.err().map(|error| error.to_string()),
            Err(_) => Some("the forge did not answer".to_owned()),
        };
        if let Some(problem) = problem {
            errand
                .note(
                    Level::Error,
                    &format!("{} may still be in the merge queue, and merge: {problem}", pull.url),
                )
                .await;
        }
    }
    outcome
}

/// That counts only if what was merged is what the workspace holds.
async fn already_merged(
    branch: &Branch<'_>,
    pull: &Pull,
    commit: &str,
    worker: GitWorker,
    manifest: &Manifest,
) -> Result<Verdict, Setback> {
    let errand = branch.errand;
    let head = branch.tree.commit(&manifest.title).await?;
    let files = branch.tree.files_of(&head).await?;
    let is_ours = errand
        .memory()
        .pushed
        .is_some_and(|pushed| pushed.head == pull.head && pushed.reviewed.contains(&files));
    if worker.mode != "merge" || head != pull.head && !is_ours {
        let problem =
            format!("{} has been merged at {}, so it cannot take this workspace", pull.url, pull.head);
        return Err(Setback::refusal(problem));
    }
    let mut facts = branch.facts.borrow_mut();
    (facts.head, facts.merge) = (pull.head.clone(), commit.to_owned());
    Ok(Verdict::success(worker, format!("{} was merged as {commit}", pull.url)))
}

/// A courtesy, so an issue that does not exist or is locked costs only a warning.
async fn tell_issue<F: Forge>(
    branch: &Branch<'_>,
    forge: &F,
    issue: u64,
    pull: &Pull,
) -> Result<(), Setback> {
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
            errand
                .note(Level::Warn, &format!("Issue {issue} could not be told of the pull request: {cause}"))
                .await;
            Ok(())
        }
        told => told,
    }
}
