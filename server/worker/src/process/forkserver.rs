//! The fork server: the process that forks a worker's reapers. To load this large program anew for each reaper takes
//! longer than most Git commands do, and a worker at work cannot fork: it has threads, and holds the run's secrets.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;

use anyhow::{Context, ensure};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use zeroshot_protocol::link::Confinement;

use super::{fork, reaper};
use crate::folder::{RunFolder, remove_trees};
use crate::sandbox::Sandbox;

const SANDBOX_VARIABLE: &str = "ZEROSHOT_TARGET_SANDBOX";

/// A reaper's socket to its worker, and its program's standard output and error.
pub type Streams = [OwnedFd; 3];

/// The worker's end. The process starts when it is first needed, and again if it has been killed.
pub struct Forkserver {
    sandbox: Option<Sandbox>,
    running: Mutex<Option<(UnixStream, Process)>>,
}

enum Process {
    Spawned(Child),
    Forked(Pid),
}

/// A fork server without a sandbox, which a worker has forked at its very start.
pub struct Forked {
    socket: std::os::unix::net::UnixStream,
    pid: Pid,
}

/// Saves loading the program again. The caller must have one thread, and no secret yet.
///
/// It returns `None` in the fork server and in each reaper, when that is to exit.
#[expect(unsafe_code)]
pub fn fork(differ: fork::Main) -> anyhow::Result<Option<Forked>> {
    let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
    // SAFETY: There is no other thread, so the child inherits no lock that is held.
    match unsafe { unistd::fork() }.context("cannot start the fork server")? {
        ForkResult::Parent { child } => Ok(Some(Forked { socket, pid: child })),
        ForkResult::Child => {
            drop(socket);
            // This also closes the worker's link.
            unistd::dup2_stdin(theirs)?;
            serve(differ).map(|()| None)
        }
    }
}

impl Forkserver {
    /// In a `sandbox` the fork server is the first process, so all that it has started ends with it.
    pub fn new(sandbox: Option<Sandbox>) -> Self {
        Self { sandbox, running: Mutex::default() }
    }

    /// One without a sandbox.
    pub fn adopt(Forked { socket, pid }: Forked) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { sandbox: None, running: Mutex::new(Some((UnixStream::from_std(socket)?, Process::Forked(pid)))) })
    }

    pub(super) async fn request_reaper(&self, streams: Streams) -> io::Result<()> {
        let mut running = self.running.lock().await;
        if let Some((socket, _)) = &*running
            && send(socket, &streams).await.is_ok()
        {
            return Ok(());
        }
        let (socket, _) = running.insert(spawn(self.sandbox.as_ref())?);
        send(socket, &streams).await
    }

    pub async fn close(&self) {
        let running = self.running.lock().await.take();
        match running {
            Some((_, Process::Spawned(mut child))) => drop(child.kill().await),
            Some((_, Process::Forked(pid))) => {
                let _ = spawn_blocking(move || kill(pid, Signal::SIGKILL).and_then(|()| waitpid(pid, None))).await;
            }
            None => {}
        }
    }
}

fn spawn(sandbox: Option<&Sandbox>) -> io::Result<(UnixStream, Process)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let process = Command::from(command(sandbox, theirs)?).spawn()?;
    Ok((UnixStream::from_std(ours)?, Process::Spawned(process)))
}

fn command(sandbox: Option<&Sandbox>, socket: std::os::unix::net::UnixStream) -> io::Result<std::process::Command> {
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0("zeroshot-reaper").arg("reap").stdin(OwnedFd::from(socket));
    if let Some(sandbox) = sandbox {
        command.env(SANDBOX_VARIABLE, serde_json::to_string(sandbox)?);
    }
    Ok(command)
}

/// Fails unless this kernel lets an ordinary user confine a run. `folder` is made, and removed again.
pub fn check_confinement(confinement: Confinement, path: &str, folder: &RunFolder) -> anyhow::Result<()> {
    let sandbox = Sandbox::new(confinement, path, folder, &folder.create(None)?);
    let restricted = std::thread::scope(|scope| scope.spawn(|| sandbox.restrict_thread()).join());
    let restricted = restricted.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let entered = try_sandbox(&sandbox);
    folder.close().and_then(|()| remove_trees([folder.path().to_owned()]))?;
    restricted.and(entered)
}

/// Starts a fork server that is given nothing to do, and fails if it cannot enter the sandbox.
fn try_sandbox(sandbox: &Sandbox) -> anyhow::Result<()> {
    let (_, theirs) = std::os::unix::net::UnixStream::pair()?;
    let done = command(Some(sandbox), theirs)?.output()?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(())
}

async fn send(socket: &UnixStream, streams: &Streams) -> io::Result<()> {
    let descriptors = streams.each_ref().map(AsRawFd::as_raw_fd);
    let byte = [IoSlice::new(&[0])];
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let sending = || Ok(sendmsg::<()>(socket.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None).map(drop)?);
    socket.async_io(Interest::WRITABLE, sending).await
}

/// The fork server's `main`, which must be the only thread. It returns in each reaper too.
#[expect(unsafe_code)]
pub fn serve(differ: fork::Main) -> anyhow::Result<()> {
    prctl::set_name(c"zeroshot-reaper")?;
    if let Ok(sandbox) = std::env::var(SANDBOX_VARIABLE)
        && let Err(error) = serde_json::from_str::<Sandbox>(&sandbox)?.enter()
    {
        while let Some([worker, ..]) = receive()? {
            reaper::send_report(&worker.into(), Err(format!("cannot confine the run: {error:#}")));
        }
        eprintln!("{error:#}");
        std::process::exit(1);
    }
    // SAFETY: No handler is installed. The kernel then removes each reaper that exits.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    while let Some([worker, stdout, stderr]) = receive()? {
        // SAFETY: There is no other thread, so the child inherits no lock that is held.
        match unsafe { unistd::fork() } {
            Ok(ForkResult::Parent { .. }) => {}
            Ok(ForkResult::Child) => {
                // SAFETY: No handler is installed.
                unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
                unistd::dup2_stdin(&worker)?;
                unistd::dup2_stdout(stdout)?;
                unistd::dup2_stderr(stderr)?;
                return reaper::reap(&worker.into(), differ);
            }
            Err(error) => reaper::send_report(&worker.into(), Err(format!("cannot start a process: {error}"))),
        }
    }
    Ok(())
}

/// `None` once the worker has gone.
#[expect(unsafe_code)]
fn receive() -> anyhow::Result<Option<Streams>> {
    let mut byte = [0];
    let mut space = nix::cmsg_space!([RawFd; 3]);
    let mut bytes = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(io::stdin().as_raw_fd(), &mut bytes, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else { return Ok(None) };
    // SAFETY: The kernel has just opened these, and nothing else knows of them.
    let owned = Vec::from_iter(descriptors.into_iter().map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }));
    owned.try_into().ok().context("a reaper needs three streams").map(Some)
}
