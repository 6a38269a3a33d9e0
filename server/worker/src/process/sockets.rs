//! Finds in `/proc` the ports on which a run listens.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::{self, ErrorKind};

use nix::unistd::Pid;

use super::orphans::{self, descendants, name};
use crate::folder::RunFolder;

const WORKER: &str = "zeroshot-worker";
const REAPER: &str = "zeroshot-reaper";

#[derive(Clone, Default)]
pub struct Activity {
    /// Whether any hook, service or agent is running.
    pub has_programs: bool,
    /// The TCP ports on which they listen.
    pub ports: BTreeSet<u16>,
}

/// What a run is doing, if its worker is on this machine.
pub fn activity_of(folder: &RunFolder) -> Activity {
    let worker =
        orphans::all().find(|pid| name(*pid).as_deref() == Some(WORKER) && orphans::has_worker_variable(*pid, folder));
    let mut programs = worker.map(descendants).unwrap_or_default();
    programs.retain(|pid| name(*pid).as_deref() != Some(REAPER));
    if programs.is_empty() {
        return Activity::default();
    }
    // Root in a container may not look at another user's descriptors, so the run's user counts too.
    let user = folder.user();
    let sockets = HashSet::<u64>::from_iter(programs.into_iter().flat_map(sockets_of).flatten());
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
