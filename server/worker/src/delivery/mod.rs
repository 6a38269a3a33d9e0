//! Delivery nodes: push the workspace, see a pull request through, or post a comment. No agent takes part.
//!
//! Every step first looks at what the remote already has, so any of them can be repeated after a crash.

mod comment;
mod courier;
mod errand;
mod publish;
mod pull;
mod receipt;
mod text;
mod tree;
mod watch;

use std::time::Duration;

use serde_json::Value;
use tokio_util::sync::CancellationToken;
use zeroshot_forge::{GitHub, GitLab};
use zeroshot_graph::{GitWorker, NodeError};
use zeroshot_protocol::event::Completion;
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::link::Delivery;

use self::errand::{Errand, Setback};
use self::publish::Branch;
use self::receipt::Verdict;
use self::text::Manifest;
use crate::folder::remove_trees;
use crate::process::within;
use crate::run::{Run, blocking};

/// Runs a delivery to its end and reports that.
pub async fn execute(run: &Run, job: &Delivery, cancel: &CancellationToken) {
    let errand = Errand::new(run, job, cancel);
    let limit = job.timeout.unwrap_or(Duration::MAX);
    let (outcome, out_of_time) = within(limit, cancel, deliver(&errand)).await;
    let homes = errand.homes();
    // If this fails, the run's end removes them.
    let _ = blocking(move || Ok(remove_trees(homes)?)).await;

    let failure = |error, cause| Some(Completion::Failure { error, cause });
    let completion = match outcome {
        Ok(answer) => Some(Completion::Answer(answer)),
        _ if out_of_time => {
            failure(NodeError::Timeout, format!("after its {limit:?}, it was still {}", errand.occupation()))
        }
        _ if cancel.is_cancelled() => None,
        Err(Setback::Failed(error, cause)) => failure(error, cause),
        Err(Setback::Passing { cause, .. } | Setback::Repairable(cause)) => failure(NodeError::Crash, cause),
    };
    run.report_end(job.execution.number, completion).await;
}

async fn deliver(errand: &Errand<'_>) -> Result<Value, Setback> {
    let Some(worker) = errand.job.git_worker.as_deref().and_then(GitWorker::named) else {
        let destination =
            errand.run.brief.comment_destination.as_ref().ok_or_else(|| Setback::crash("it has no destination"))?;
        return match destination.project.kind {
            ForgeKind::GitHub => {
                comment::post(errand, &errand.forge::<GitHub>(&destination.project)?, destination).await
            }
            ForgeKind::GitLab => {
                comment::post(errand, &errand.forge::<GitLab>(&destination.project)?, destination).await
            }
        };
    };

    let manifest = Manifest::read(&errand.job.input)?;
    let branch = Branch::open(errand).await?;
    let outcome = match errand.run.brief.source.project().filter(|_| worker.mode != "push") {
        None => errand
            .persist(async || branch.publish(&manifest, false).await)
            .await
            .map(|()| Verdict::success(worker, format!("Pushed to {}", branch.name))),
        Some(project) => match project.kind {
            ForgeKind::GitHub => pull::deliver(&branch, &errand.forge::<GitHub>(&project)?, worker, &manifest).await,
            ForgeKind::GitLab => pull::deliver(&branch, &errand.forge::<GitLab>(&project)?, worker, &manifest).await,
        },
    };
    let verdict = match outcome {
        Err(Setback::Repairable(message)) if errand.job.may_ask_for_repair && !errand.cancel.is_cancelled() => {
            Verdict::new("repair_required", message)
        }
        outcome => outcome?,
    };
    errand.log(&format!("Delivery {}: {}", verdict.outcome, verdict.message)).await;
    Ok(receipt::answer(&branch, worker, verdict))
}
