//! Delivery nodes: push the workspace, follow a pull request to its end, or post a comment. No agent takes part.
//!
//! Every step first looks at what the remote already has, so any of them can be repeated after a crash.
//!
//! A delivery that can only wait for its forge ends with [`Report::Waiting`]. Control polls, and later sends the same
//! execution again, perhaps to another worker. So it does after [`Report::Unapproved`], once a person has decided.

mod answer;
mod approval;
mod base;
mod closing;
mod comment;
mod context;
mod error;
mod leaks;
mod publish;
mod pull;
mod rejection;
mod remote_git;
mod text;
mod update;
mod watch;
mod workspace_git;

use std::time::{Duration, Instant};

use serde_json::Value;
use tokio_util::sync::CancellationToken;
use zeroshot_forge::{GitHub, GitLab, Gitea};
use zeroshot_graph::{GitWorker, NodeError};
use zeroshot_protocol::event::Completion;
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::link::{Delivery, Report};
use zeroshot_protocol::wait::{Awaited, PullWatch};

use self::answer::Verdict;
use self::context::DeliveryContext;
use self::error::DeliveryError;
use self::publish::Branch;
use self::text::ChangeText;
use crate::checks::Checks;
use crate::digest::digest;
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
pub async fn execute(
    run: &Run,
    reviews: &Reviews<'_>,
    checks: &Checks<'_>,
    job: &Delivery,
    cancel: &CancellationToken,
) {
    let context = DeliveryContext::new(run, reviews, checks, job, cancel);
    let started_at = Instant::now();
    let limit = job.timeout.unwrap_or(Duration::MAX);
    let (outcome, out_of_time) = within(limit, cancel, deliver(&context)).await;
    let homes = context.homes();
    // If this fails, the homes are removed when the run ends.
    let _ = blocking(move || Ok(remove_trees(homes)?)).await;

    let failure = |error, cause| Some(Completion::Failure { error, cause });
    let completion = match outcome {
        Ok(Outcome::Finished(answer)) => Some(Completion::Answer(answer)),
        _ if out_of_time => {
            failure(NodeError::Timeout, format!("after its {limit:?}, it was still {}", context.activity()))
        }
        _ if cancel.is_cancelled() => None,
        Ok(Outcome::Waiting(pull, awaited)) => {
            let awaited = Awaited { what: run.redactor.mask(&awaited.what), ..awaited };
            let time_left = job.timeout.map(|timeout| timeout.saturating_sub(started_at.elapsed()));
            run.report(Report::Waiting { execution: job.execution.number, pull, awaited, time_left }).await;
            return;
        }
        Err(DeliveryError::Unapproved { tree }) => {
            run.report(Report::Unapproved { execution: job.execution.number, tree }).await;
            return;
        }
        Err(DeliveryError::Objected(cause)) => {
            failure(NodeError::Refusal, format!("{cause}. This graph has no round for repairs, so follow the run up"))
        }
        Err(DeliveryError::Failed(error, cause)) => failure(error, cause),
        Err(
            DeliveryError::Transient { cause, .. } | DeliveryError::Repairable(cause) | DeliveryError::Declined(cause),
        ) => failure(NodeError::Crash, cause),
    };
    pull::leave_queue(&context).await;
    run.report_end(job.execution.number, completion).await;
}

async fn deliver(context: &DeliveryContext<'_>) -> Result<Outcome<Value>, DeliveryError> {
    match context.job.git_worker.as_deref().and_then(GitWorker::named) {
        Some(worker) => deliver_change(context, worker).await,
        None => deliver_comment(context).await.map(Outcome::Finished),
    }
}

async fn deliver_comment(context: &DeliveryContext<'_>) -> Result<Value, DeliveryError> {
    let Some(destination) = &context.run.spec.comment_destination else {
        return Err(DeliveryError::crash("it has no destination"));
    };
    let project = &destination.project;
    match project.kind {
        ForgeKind::GitHub => comment::post(context, &context.forge::<GitHub>(project)?, destination).await,
        ForgeKind::GitLab => comment::post(context, &context.forge::<GitLab>(project)?, destination).await,
        ForgeKind::Gitea => comment::post(context, &context.forge::<Gitea>(project)?, destination).await,
    }
}

async fn deliver_change(context: &DeliveryContext<'_>, worker: GitWorker) -> Result<Outcome<Value>, DeliveryError> {
    let change_text = ChangeText::read(&context.job.input, &context.run.answer_redactor)?;
    let change_text = match &context.run.spec.task {
        Some(task) => change_text.for_task(task, context.run.spec.source.project().as_ref()),
        None => change_text,
    };
    let branch = Branch::open(context, worker).await?;
    let outcome = match context.run.spec.source.project().filter(|_| worker.mode != "push") {
        None => context
            .retry(async || branch.push(branch.prepare(&change_text).await?, &change_text).await)
            .await
            .map(|()| Outcome::Finished(Verdict::success(worker, format!("Pushed to {}", branch.name)))),
        Some(project) => match project.kind {
            ForgeKind::GitHub => {
                pull::deliver(&branch, &context.forge::<GitHub>(&project)?, worker, &change_text).await
            }
            ForgeKind::GitLab => {
                pull::deliver(&branch, &context.forge::<GitLab>(&project)?, worker, &change_text).await
            }
            ForgeKind::Gitea => pull::deliver(&branch, &context.forge::<Gitea>(&project)?, worker, &change_text).await,
        },
    };
    let may_ask_for_repair = context.job.may_ask_for_repair && !context.cancel.is_cancelled();
    let verdict = match outcome {
        Err(DeliveryError::Repairable(message)) if may_ask_for_repair => Verdict::new("repair_required", message),
        Err(DeliveryError::Declined(message)) if may_ask_for_repair => Verdict::declined(&message),
        Err(DeliveryError::Objected(message)) if may_ask_for_repair => {
            // A person who objects again wants another round, even if the last has changed nothing.
            Verdict { obstacle: context.job.execution.to_string(), ..Verdict::new("repair_required", message) }
        }
        Err(error) => return Err(error),
        Ok(Outcome::Waiting(pull, awaited)) => return Ok(Outcome::Waiting(pull, awaited)),
        Ok(Outcome::Finished(verdict)) => verdict,
    };
    check_progress(&branch, worker, &verdict).await?;
    context.log(&format!("Delivery {}: {}", verdict.outcome, verdict.message)).await;
    Ok(Outcome::Finished(answer::answer(&branch, worker, verdict)))
}

/// Fails if the last round has changed neither the files nor the obstacle, since another round would not help.
async fn check_progress(branch: &Branch<'_>, worker: GitWorker, verdict: &Verdict) -> Result<(), DeliveryError> {
    let has_failed = verdict.outcome != worker.success();
    let obstacle =
        has_failed.then(|| digest(&format!("{}\0{}\0{}", branch.reviewed_tree, verdict.outcome, verdict.obstacle)));
    if obstacle.is_some() && obstacle == branch.context.state().obstacle {
        return Err(DeliveryError::refusal(format!(
            "the last round ended with the same files and the same obstacle as the one before: {}",
            verdict.message
        )));
    }
    branch.context.update_state(|state| state.obstacle = obstacle).await
}
