//! Runs the differ. Git reads the agents' files as their user, never as ours.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::differ::{Action, Request};
use crate::folder::{DELETION_DELAY, remove_trees};
use crate::process::{DIFFER, Input, within};
use crate::run::{Run, blocking};
use crate::tool::{self, Completed};

const TIMEOUT: Duration = Duration::from_secs(600);

/// Runs an action that prints an answer, and parses the answer.
pub async fn ask<T: DeserializeOwned>(run: &Run, action: Action, stop: &CancellationToken) -> anyhow::Result<T> {
    let done = call(run, action, None, stop).await?;
    serde_json::from_slice(&done.printed).context("cannot read the differ's answer")
}

pub async fn call(
    run: &Run,
    action: Action,
    sink: Option<OwnedFd>,
    stop: &CancellationToken,
) -> anyhow::Result<Completed> {
    let tmp = run.private_folder(run.tmp.join(format!("differ-{}", Uuid::new_v4().simple())), run.user).await?;
    let mut differ = run.tool(DIFFER, &[], &tmp);
    differ.variables.insert("TMPDIR".to_owned(), tmp.display().to_string());
    differ.variables.insert("LC_ALL".to_owned(), "C".to_owned());
    differ.input = Input::Text(serde_json::to_string(&Request { source: run.spec.source.revision.clone(), action })?);

    let stop = stop.child_token();
    let (outcome, out_of_time) = within(TIMEOUT, &stop, tool::complete(run, &differ, sink, Duration::MAX, &stop)).await;
    // Nothing waits for this, and the run's end removes whatever it misses.
    tokio::spawn(async {
        tokio::time::sleep(DELETION_DELAY).await;
        blocking(move || Ok(remove_trees([tmp])?)).await
    });
    if out_of_time {
        bail!("Git took more than {TIMEOUT:?}");
    }
    let done = outcome?;
    ensure!(done.status.success(), "the comparison failed{}", done.stderr_tail.labelled(": "));
    Ok(done)
}
