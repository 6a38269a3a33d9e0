//! The small parent of every program that a worker starts.
//!
//! As a subreaper it inherits whatever the program orphans, so not even `setsid` escapes it. It exits when it has no
//! descendant left. When its standard input ends, because the worker says so or has died, it ends them all.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, wait, waitid, waitpid};
use nix::unistd::Pid;

use super::orphans::{descendants, name};
use super::{Account, DIFFER, Exit, ExitReport, Input, Program, fork};
use crate::memory_file;

/// The time between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// How long to wait for processes that SIGKILL does not end: stuck in the kernel, or another user's.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The reaper's `main`. Its standard input is `worker` too, and its other streams are the program's.
pub(super) fn reap(worker: &File, differ: fork::Main) -> anyhow::Result<()> {
    prctl::set_child_subreaper(true)?;
    let send_report = |report: ExitReport| send_report(worker, report);
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let (program, account): (Program, Option<Account>) = serde_json::from_str(&line)?;
    if let (Some(account), Some(home)) = (account, program.variables.get("HOME")) {
        // Most programs do without an account, so they still start where the server may not mount.
        let _ = account.add_privately(home);
    }
    let child = match start(&program, worker, differ).with_context(|| format!("cannot start {}", program.name)) {
        Ok(child) => child,
        Err(error) => {
            send_report(Err(format!("{error:#}")));
            return Ok(());
        }
    };

    // From here on, only the program and its descendants hold the output pipes open.
    let null = File::options().write(true).open("/dev/null")?;
    nix::unistd::dup2_stdout(&null)?;
    nix::unistd::dup2_stderr(&null)?;
    // A signal meant for a whole process tree must not end the reaper before its descendants.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    thread::Builder::new().spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        if has_children() {
            end_descendants(|| true);
            std::process::exit(1);
        }
    })?;
    loop {
        match wait() {
            Ok(WaitStatus::Exited(pid, code)) if pid == child => send_report(Ok(exit(code << 8))),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == child => send_report(Ok(exit(signal as i32))),
            // nix reaps a process that a real-time signal killed, and then cannot say which one it was.
            Err(Errno::EINVAL) if kill(child, None).is_err() => {
                send_report(Err("a real-time signal killed it".to_owned()))
            }
            Err(Errno::ECHILD) => return Ok(()),
            _ => {}
        }
    }
}

pub(super) fn send_report(mut worker: &File, report: ExitReport) {
    // A worker that has died needs no answer.
    let _ = worker.write_all(format!("{}\n", serde_json::json!(report)).as_bytes());
}

fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

fn exit(status: i32) -> Exit {
    let left = if has_children() { descendants(Pid::this()) } else { Vec::new() };
    Exit { status, left_running: left.into_iter().filter_map(name).collect() }
}

fn start(program: &Program, worker: &File, differ: fork::Main) -> anyhow::Result<Pid> {
    let input = match &program.input {
        Input::File(path) => {
            // A named pipe would not open if the worker, its only writer, had just died.
            let file = File::from(open(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, Mode::empty())?);
            fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
            file
        }
        Input::Text(text) => memory_file::holding(text.as_bytes())?,
    };

    if let Some(user) = program.user {
        // `>/dev/stderr` opens the pipe anew, which only its owner may do.
        fchown(io::stdout(), Some(user.uid), None)?;
        fchown(io::stderr(), Some(user.uid), None)?;
    }
    if !program.may_gain_privileges {
        prctl::set_no_new_privs()?;
    }
    umask(Mode::from_bits_truncate(0o022));
    if program.name == DIFFER {
        return fork::start(differ, program, input, worker);
    }

    let mut command = Command::new(&program.name);
    command.args(&program.arguments).env_clear().envs(&program.variables);
    command.current_dir(&program.folder).stdin(input).process_group(0);
    if let Some(user) = program.user {
        command.uid(user.uid).gid(user.gid);
    }
    match command.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound && program.folder.is_dir() => {
            Err(error).context("it is not installed where runs look for programs (--run-path, --run-image)")
        }
        child => Ok(Pid::from_raw(child?.id().try_into()?)),
    }
}

/// Ends and reaps every descendant of a process in which nothing else waits for children.
pub fn end_orphans() {
    end_descendants(|| {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => return true,
                Err(Errno::ECHILD) => return false,
                _ => {}
            }
        }
    });
}

fn end_descendants(mut any_left: impl FnMut() -> bool) {
    let signal_all = |signals: &[Signal]| {
        for pid in descendants(Pid::this()) {
            for signal in signals {
                // The process may have exited since it was listed.
                let _ = kill(pid, *signal);
            }
        }
    };
    let began = Instant::now();
    if any_left() {
        signal_all(&[Signal::SIGTERM, Signal::SIGCONT]);
    }
    while any_left() && began.elapsed() < GRACE_PERIOD + KILL_TIMEOUT {
        if began.elapsed() >= GRACE_PERIOD {
            signal_all(&[Signal::SIGKILL]);
        }
        thread::sleep(Duration::from_millis(20));
    }
}
