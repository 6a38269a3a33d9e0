//! Delivery nodes: push the workspace, see a pull request through, or post a comment. No agent takes part.
//!
//! Every step first looks at what the remote already has, so any of them can be repeated after a crash.
//!
//! A delivery that can only wait for its forge ends with [`Report::Waiting`]. Control polls, and later sends the same
//! execution again, perhaps to another worker.

mod base;
mod comment;
mod courier;
mod errand;
mod leaks;
mod publish;
mod pull;
mod receipt;
mod rejection;
mod text;
mod tree;
mod watch;

use std::time::{Duration, Instant};

use serde_json::Value;
use tokio_util::sync::CancellationToken;
use zeroshot_forge::{GitHub, GitLab};
use zeroshot_graph::{GitWorker, NodeError};
use zeroshot_protocol::event::Completion;
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::link::{Delivery, Report};
use zeroshot_protocol::wait::{Awaited, PullWatch};

use self::errand::{Errand, Setback};
use self::publish::Branch;
use self::receipt::Verdict;
use self::text::{Manifest, digest};
use crate::folder::remove_trees;
use crate::process::within;
use crate::run::{Run, blocking};
use crate::workspace::Reviews;

enum Outcome<T> {
    Finished(T),
    /// There is nothing to do until the forge shows a change.
    Waiting(Box<PullWatch>, Awaited),
}

/// Runs a delivery until it ends or can only wait, and reports that.
pub async fn execute(run: &Run, reviews: &Reviews<'_>, job: &Delivery, cancel: &CancellationToken) {
    let errand = Errand::new(run, reviews, job, cancel);
    let started_at = Instant::now();
    let limit = job.timeout.unwrap_or(Duration::MAX);
    let (outcome, out_of_time) = within(limit, cancel, deliver(&errand)).await;
    let homes = errand.homes();
    // If this fails, the run's end removes them.
    let _ = blocking(move || Ok(remove_trees(homes)?)).await;

    let failure = |error, cause| Some(Completion::Failure { error, cause });
    let completion = match outcome {
        Ok(Outcome::Finished(answer)) => Some(Completion::Answer(answer)),
        _ if out_of_time => {
            failure(NodeError::Timeout, format!("after its {limit:?}, it was still {}", errand.occupation()))
        }
        _ if cancel.is_cancelled() => None,
        Ok(Outcome::Waiting(pull, awaited)) => {
            let awaited = Awaited { what: run.redactor.mask(&awaited.what), ..awaited };
            let time_left = job.timeout.map(|timeout| timeout.saturating_sub(started_at.elapsed()));
            run.report(Report::Waiting { execution: job.execution.number, pull: *pull, awaited, time_left }).await;
            return;
        }
        Err(Setback::Failed(error, cause)) => failure(error, cause),
        Err(Setback::Passing { cause, .. } | Setback::Repairable(cause) | Setback::Declined(cause)) => {
            failure(NodeError::Crash, cause)
        }
    };
    pull::leave_queue(&errand).await;
    run.report_end(job.execution.number, completion).await;
}

async fn deliver(errand: &Errand<'_>) -> Result<Outcome<Value>, Setback> {
    let Some(worker) = errand.job.git_worker.as_deref().and_then(GitWorker::named) else {
        let destination =
            errand.run.spec.comment_destination.as_ref().ok_or_else(|| Setback::crash("it has no destination"))?;
        let answer = match destination.project.kind {
            ForgeKind::GitHub => {
                comment::post(errand, &errand.forge::<GitHub>(&destination.project)?, destination).await
            }
            ForgeKind::GitLab => {
                comment::post(errand, &errand.forge::<GitLab>(&destination.project)?, destination).await
            }
        };
        return answer.map(Outcome::Finished);
    };

    let manifest = Manifest::read(&errand.job.input, &errand.run.answer_redactor)?;
    let branch = Branch::open(errand, worker).await?;
    let outcome = match errand.run.spec.source.project().filter(|_| worker.mode != "push") {
        None => errand
            .persist(async || branch.push(branch.prepare(&manifest).await?, &manifest).await)
            .await
            .map(|()| Outcome::Finished(Verdict::success(worker, format!("Pushed to {}", branch.name)))),
        Some(project) => match project.kind {
            ForgeKind::GitHub => pull::deliver(&branch, &errand.forge::<GitHub>(&project)?, worker, &manifest).await,
            ForgeKind::GitLab => pull::deliver(&branch, &errand.forge::<GitLab>(&project)?, worker, &manifest).await,
        },
    };
    let may_ask_for_repair = errand.job.may_ask_for_repair && !errand.cancel.is_cancelled();
    let verdict = match outcome {
        Err(Setback::Repairable(message)) if may_ask_for_repair => Verdict::new("repair_required", message),
        Err(Setback::Declined(words)) if may_ask_for_repair => Verdict::declined(&words),
        Err(error) => return Err(error),
        Ok(Outcome::Waiting(pull, awaited)) => return Ok(Outcome::Waiting(pull, awaited)),
        Ok(Outcome::Finished(verdict)) => verdict,
    };
    check_progress(&branch, worker, &verdict).await?;
    errand.log(&format!("Delivery {}: {}", verdict.outcome, verdict.message)).await;
    Ok(Outcome::Finished(receipt::answer(&branch, worker, verdict)))
}

/// Fails if the last round has changed neither the files nor what stands in their way: the next would not either.
async fn check_progress(branch: &Branch<'_>, worker: GitWorker, verdict: &Verdict) -> Result<(), Setback> {
    let obstacle = digest(&format!("{}\0{}\0{}", branch.reviewed_tree, verdict.outcome, verdict.obstacle));
    let obstacle = Some(obstacle).filter(|_| verdict.outcome != worker.success());
    if obstacle.is_some() && obstacle == branch.errand.memory().obstacle {
        return Err(Setback::refusal(format!(
            "the last round ended with the same files and the same obstacle as the one before: {}",
            verdict.message
        )));
    }
    branch.errand.remember(|memory| memory.obstacle = obstacle).await
}
