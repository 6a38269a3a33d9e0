//! Starts the differ as a fork of its reaper. To load this large program anew would take longer than the differ's own
//! work in a small repository, and the run's user need not be allowed to run the program's file.

use std::env;
use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::Context;
use nix::unistd::{self, ForkResult, Pid};

use super::Program;

pub type Main = fn() -> anyhow::Result<()>;

/// The caller must be the only thread. The child does not keep `worker`, the reaper's socket.
#[expect(unsafe_code)]
pub(super) fn start(main: Main, program: &Program, input: File, worker: &File) -> anyhow::Result<Pid> {
    // SAFETY: There is no other thread, so the child inherits no lock that is held.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
        return Ok(child);
    }
    let outcome = enter(program, input, worker).context("cannot start the differ").and_then(|()| main());
    if let Err(error) = &outcome {
        eprintln!("{error:#}");
    }
    std::process::exit(outcome.is_err().into())
}

/// Gives this process what an executed program would get.
#[expect(unsafe_code)]
fn enter(program: &Program, input: File, worker: &File) -> anyhow::Result<()> {
    unistd::close(worker.as_raw_fd())?;
    unistd::dup2_stdin(input)?;
    unistd::setpgid(Pid::this(), Pid::this())?;
    env::set_current_dir(&program.folder).with_context(|| format!("cannot enter {}", program.folder.display()))?;
    if let Some(user) = program.user {
        unistd::setgroups(&[])?;
        unistd::setgid(user.gid.into())?;
        unistd::setuid(user.uid.into())?;
    }
    for (name, _) in env::vars_os() {
        // SAFETY: A child of a fork has one thread, so nothing else reads the environment.
        unsafe { env::remove_var(name) };
    }
    for (name, value) in &program.variables {
        // SAFETY: As above.
        unsafe { env::set_var(name, value) };
    }
    Ok(())
}
