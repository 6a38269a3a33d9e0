//! Finds sockets in `/proc`: the ports on which a run listens, and the process behind a connection.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{self, Pid};

use super::strays::{self, descendants, name, owner, parent_if_alive};
use crate::folder::RunFolder;

const WORKER: &str = "zeroshot-worker";
const REAPER: &str = "zeroshot-reaper";
/// Before each look at the runs' processes. One that is just exiting cannot be read either.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(50), Duration::from_millis(500)];

#[derive(Clone, Default)]
pub struct Activity {
    /// Whether any hook, service or agent is running.
    pub has_programs: bool,
    /// The TCP ports on which they listen.
    pub ports: BTreeSet<u16>,
}

/// For a run whose worker is on this machine.
pub fn activity_of(folder: &RunFolder) -> Activity {
    let worker = strays::all().find(|pid| name(*pid).as_deref() == Some(WORKER) && strays::is_keeper_of(*pid, folder));
    let mut programs = worker.map(descendants).unwrap_or_default();
    programs.retain(|pid| name(*pid).as_deref() != Some(REAPER));
    if programs.is_empty() {
        return Activity::default();
    }
    // Root in a container may not look at another user's descriptors, so the run's user counts too.
    let (user, sockets) =
        (folder.user(), HashSet::<u64>::from_iter(programs.into_iter().flat_map(sockets_of).flatten()));
    let own =
        listeners().into_iter().filter(|listener| Some(listener.user) == user || sockets.contains(&listener.inode));
    Activity { has_programs: true, ports: own.map(|listener| listener.port).collect() }
}

struct Listener {
    port: u16,
    user: u32,
    inode: u64,
}

fn listeners() -> Vec<Listener> {
    let parse = |line: &str| {
        let [_, local, _, "0A", _, _, _, user, _, inode, ..] = Vec::from_iter(line.split_whitespace())[..] else {
            return None;
        };
        let port = u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok()?;
        Some(Listener { port, user: user.parse().ok()?, inode: inode.parse().ok()? })
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|file| fs::read_to_string(file).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(parse).collect()
}

/// Whose a socket of this user's is.
#[derive(Debug, PartialEq)]
pub enum Holder {
    Run,
    Other,
    Unknown,
}

/// Finds the process that has the socket `inode` open. The runs of any server on this machine count.
pub fn holder_of(inode: u64) -> Holder {
    let uid = unistd::geteuid().as_raw();
    let mut has_hidden_client = false;
    // A client is mostly among the newest.
    for pid in Vec::from_iter(strays::all()).into_iter().rev() {
        match sockets_of(pid) {
            Ok(sockets) if sockets.contains(&inode) => return origin_of(pid),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                has_hidden_client |= owner(pid) == Some(uid) && origin_of(pid) == Holder::Other;
            }
            _ => {}
        }
    }
    // The sshd of a tunnel, or a shell after `newgrp`, hides its descriptors. It is the holder if no run of ours can be.
    let is_clear = |pause: &Duration| {
        std::thread::sleep(*pause);
        !descendants(Pid::this()).into_iter().any(|pid| may_hide(pid, inode))
    };
    if has_hidden_client && PAUSES.iter().any(is_clear) { Holder::Other } else { Holder::Unknown }
}

/// A process can keep a socket from its own list of descriptors: in a thread's, in a message to itself, or in io_uring.
fn may_hide(pid: Pid, inode: u64) -> bool {
    let holds_files = |line: &str| {
        let count = line.strip_prefix("scm_fds:").or_else(|| line.strip_prefix("UserFiles:"));
        count.is_some_and(|count| count.trim() != "0")
    };
    let has_it = |thread: Pid| match sockets_of(thread) {
        Ok(sockets) => sockets.contains(&inode),
        Err(error) => error.kind() == ErrorKind::PermissionDenied && parent_if_alive(thread).is_some(),
    };
    let entries = |folder: &str| fs::read_dir(format!("/proc/{pid}/{folder}")).into_iter().flatten().flatten();
    let mut threads = entries("task").filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw));
    let mut descriptions = entries("fdinfo").filter_map(|entry| fs::read_to_string(entry.path()).ok());
    threads.any(has_it) || descriptions.any(|text| text.lines().any(holds_files))
}

/// Goes up the process's ancestors. If one exits meanwhile, there is no telling whose it was.
fn origin_of(mut pid: Pid) -> Holder {
    while pid.as_raw() > 1 {
        let parent = parent_if_alive(pid);
        match (name(pid), parent) {
            (Some(name), _) if name == WORKER => return Holder::Run,
            (Some(_), Some(parent)) => pid = parent,
            // With `hidepid`, another user's processes cannot be read, and a run has none among its ancestors.
            _ if kill(pid, None) == Err(Errno::EPERM) => break,
            _ => return Holder::Unknown,
        }
    }
    Holder::Other
}

fn sockets_of(pid: Pid) -> io::Result<Vec<u64>> {
    let mut inodes = Vec::new();
    for descriptor in fs::read_dir(format!("/proc/{pid}/fd"))?.flatten() {
        let target = match fs::read_link(descriptor.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            target => target?,
        };
        let inode =
            target.to_str().and_then(|text| text.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u64>().ok());
        inodes.extend(inode);
    }
    Ok(inodes)
}
