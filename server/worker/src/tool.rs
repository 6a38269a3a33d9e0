//! Runs a program of our own choosing to its end. Its output is for us, not for the log.

use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::output::{LastLines, Lines};
use crate::process::{Pipe, Program};
use crate::run::Run;

#[derive(Debug, thiserror::Error)]
#[error("it was silent for {0:?}")]
pub struct Stalled(Duration);

pub struct Completed {
    pub status: ExitStatus,
    /// The standard output, unless that went to a sink.
    pub printed: Vec<u8>,
    pub stderr_tail: LastLines,
}

/// Fails with [`Stalled`] if the program prints nothing for as long as `stall_timeout`.
pub async fn complete(
    run: &Run,
    program: &Program,
    sink: Option<OwnedFd>,
    stall_timeout: Duration,
    stop: &CancellationToken,
) -> anyhow::Result<Completed> {
    anyhow::ensure!(!stop.is_cancelled(), "the run was stopped");
    let (stdout, stdout_writer) = Pipe::new()?;
    let (stderr, stderr_writer) = Pipe::new()?;
    let mut process = run.start(program, sink.unwrap_or(stdout_writer), stderr_writer, stop).await?;
    let mut printed = Vec::new();
    let mut lines = Lines::new(&run.redactor);
    let mut stderr_tail = LastLines::default();
    let mut keep = |lines: Vec<String>| stderr_tail.extend(lines.iter().filter(|line| !is_progress(line)));
    let exit = loop {
        tokio::select! {
            exit = process.exit() => break exit,
            bytes = stdout.read() => printed.extend(bytes),
            bytes = stderr.read() => keep(lines.push(&bytes)),
            () = tokio::time::sleep(stall_timeout) => break Err(Stalled(stall_timeout).into()),
        }
    };
    process.stop().await;
    printed.extend(stdout.rest());
    keep(lines.finish(&stderr.rest()));
    Ok(Completed { status: exit?, printed, stderr_tail })
}

fn is_progress(line: &str) -> bool {
    // A fetch lists every tag that it has brought, changed or pruned.
    let starts = ["remote: Total ", " * [new ", " t [tag update]", " - [deleted]"];
    line.ends_with('\r') || line.trim_end().ends_with(", done.") || starts.iter().any(|start| line.starts_with(start))
}
