//! Starts programs so that nothing they start can outlive them unnoticed. Each runs under a [`reaper`].

mod account;
pub mod forkserver;
pub mod orphans;
mod pipe;
pub mod reaper;
pub mod sockets;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio_util::sync::{CancellationToken, DropGuard};
use zeroshot_protocol::harness::Variables;
pub use zeroshot_protocol::link::User;

pub use self::account::Account;
use self::forkserver::Forkserver;
pub use self::pipe::Pipe;

/// It reaches the reaper over a socket, so neither secrets nor `LD_PRELOAD` touch that privileged process.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    pub arguments: Vec<String>,
    pub variables: Variables,
    pub folder: PathBuf,
    /// Without one, the worker's own.
    pub user: Option<User>,
    pub may_gain_privileges: bool,
    /// It starts outside the run's sandbox, if there is one.
    pub is_trusted: bool,
    pub input: Input,
}

#[derive(Serialize, Deserialize)]
pub enum Input {
    Text(String),
    /// The program's user need not be able to open it.
    File(PathBuf),
}

impl Input {
    pub const NONE: Self = Self::Text(String::new());
}

/// What a reaper tells its worker: how the program ended, or why it did not start.
type Verdict = Result<Exit, String>;

#[derive(Serialize, Deserialize)]
struct Exit {
    status: i32,
    left_running: BTreeSet<String>,
}

pub struct Process {
    /// It ends when the reaper does.
    verdict: Lines<BufReader<OwnedReadHalf>>,
    /// The names of the programs that it left behind when it exited.
    pub left_running: BTreeSet<String>,
    stop_on_drop: DropGuard,
}

impl Process {
    /// When `stop` is cancelled, the program and all its descendants are ended, whatever the caller is waiting for.
    pub async fn start(
        forkserver: &Forkserver,
        program: &Program,
        account: Option<&Account>,
        stdout: OwnedFd,
        stderr: OwnedFd,
        stop: &CancellationToken,
    ) -> anyhow::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let ordered = forkserver.order([theirs.into(), stdout, stderr]).await;
        ordered.with_context(|| format!("cannot start a process for {}", program.name))?;
        let (verdict, mut lifeline) = UnixStream::from_std(ours)?.into_split();
        // If there is no reaper to read it, the verdict says why.
        let _ = lifeline.write_all((serde_json::to_string(&(program, account))? + "\n").as_bytes()).await;

        let stop = stop.child_token();
        let stopped = stop.clone().cancelled_owned();
        tokio::spawn(async move {
            stopped.await;
            drop(lifeline);
        });
        Ok(Self {
            verdict: BufReader::new(verdict).lines(),
            left_running: BTreeSet::new(),
            stop_on_drop: stop.drop_guard(),
        })
    }

    /// Waits for the program itself, not for its descendants or the end of its output. Safe to cancel.
    pub async fn exit(&mut self) -> anyhow::Result<ExitStatus> {
        let line = self.verdict.next_line().await?.context("the process that watched over it was killed")?;
        let exit = serde_json::from_str::<Verdict>(&line)?.map_err(|cause| anyhow!(cause))?;
        self.left_running = exit.left_running;
        Ok(ExitStatus::from_raw(exit.status))
    }

    /// Ends whatever is left, and returns when it is gone.
    pub async fn stop(mut self) {
        drop(self.stop_on_drop);
        // What a failed reaper leaves behind falls to the worker, which ends it before it exits.
        while let Ok(Some(_)) = self.verdict.next_line().await {}
    }
}

/// Cancels `stop` when `limit` has passed, and still waits for `work` to wind down. Also returns whether it did.
pub async fn within<T>(limit: Duration, stop: &CancellationToken, work: impl Future<Output = T>) -> (T, bool) {
    let mut work = pin!(work);
    if let Ok(outcome) = tokio::time::timeout(limit, &mut work).await {
        return (outcome, false);
    }
    let out_of_time = !stop.is_cancelled();
    stop.cancel();
    (work.await, out_of_time)
}
