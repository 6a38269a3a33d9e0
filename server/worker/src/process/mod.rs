//! Starts programs so that nothing they start can outlive them unnoticed. Each runs under a [`reaper`].

mod account;
mod fork;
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
use zeroshot_agents::Variables;
pub use zeroshot_protocol::link::User;

pub use self::account::Account;
use self::forkserver::Forkserver;
pub use self::pipe::Pipe;

/// The name of the one program that is no file, but a part of this one.
pub const DIFFER: &str = "zeroshot-differ";

/// A program to start. It reaches the reaper over a socket, so neither secrets nor `LD_PRELOAD` touch that privileged
/// process.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    pub arguments: Vec<String>,
    pub variables: Variables,
    pub folder: PathBuf,
    /// `None` for the worker's own user.
    pub user: Option<User>,
    pub may_gain_privileges: bool,
    /// A trusted program starts outside the run's sandbox, if there is one.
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
type ExitReport = Result<Exit, String>;

#[derive(Serialize, Deserialize)]
struct Exit {
    status: i32,
    left_running: BTreeSet<String>,
}

pub struct Process {
    /// The reaper's messages. The stream ends when the reaper exits.
    report: Lines<BufReader<OwnedReadHalf>>,
    /// The names of the programs that the program left behind when it exited.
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
        let requested = forkserver.request_reaper([theirs.into(), stdout, stderr]).await;
        requested.with_context(|| format!("cannot start a process for {}", program.name))?;
        let (report, mut to_reaper) = UnixStream::from_std(ours)?.into_split();
        // If no reaper reads this, `exit` reports why.
        let _ = to_reaper.write_all((serde_json::to_string(&(program, account))? + "\n").as_bytes()).await;

        let stop = stop.child_token();
        let stopped = stop.clone().cancelled_owned();
        // The reaper ends its processes when this half of the socket closes.
        tokio::spawn(async move {
            stopped.await;
            drop(to_reaper);
        });
        Ok(Self {
            report: BufReader::new(report).lines(),
            left_running: BTreeSet::new(),
            stop_on_drop: stop.drop_guard(),
        })
    }

    /// Waits for the program itself, not for its descendants or the end of its output. Safe to cancel.
    pub async fn exit(&mut self) -> anyhow::Result<ExitStatus> {
        let line = self.report.next_line().await?.context("the process that watched over it was killed")?;
        let exit = serde_json::from_str::<ExitReport>(&line)?.map_err(|cause| anyhow!(cause))?;
        self.left_running = exit.left_running;
        Ok(ExitStatus::from_raw(exit.status))
    }

    /// Ends whatever is left, and returns when it is gone.
    pub async fn stop(mut self) {
        drop(self.stop_on_drop);
        // What a failed reaper leaves behind becomes a child of the worker, which ends it before it exits.
        while let Ok(Some(_)) = self.report.next_line().await {}
    }
}

/// Cancels `stop` when `limit` has passed, and still waits for `work` to wind down. Also returns whether the limit
/// caused the stop.
pub async fn within<T>(limit: Duration, stop: &CancellationToken, work: impl Future<Output = T>) -> (T, bool) {
    let mut work = pin!(work);
    if let Ok(outcome) = tokio::time::timeout(limit, &mut work).await {
        return (outcome, false);
    }
    let out_of_time = !stop.is_cancelled();
    stop.cancel();
    (work.await, out_of_time)
}
