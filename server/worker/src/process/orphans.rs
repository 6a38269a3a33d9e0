//! Finds processes in `/proc`: a reaper's descendants, and those of a run whose worker was killed.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::folder::RunFolder;

/// The variable by which a worker and its reapers are known. It holds the run's folder.
pub const WORKER_ENV: &str = "ZEROSHOT_TARGET_RUN_FOLDER";

/// Ends what a run left behind, and returns whether all of it is gone.
///
/// A worker or reaper that is still alive is already ending its processes, so it gets time to finish. The other
/// processes are recognized by their user, or else by the `$ZEROSHOT_TOOLS` that they inherited.
pub fn kill_leftovers(folder: &RunFolder, user: Option<u32>) -> bool {
    let worker_variable = variable(WORKER_ENV, folder.path());
    let began = Instant::now();
    loop {
        let mut workers_and_reapers = Vec::new();
        let mut orphans = Vec::new();
        for pid in living() {
            let variables = variables_of(pid);
            let is_of_user = || user.is_some_and(|user| owner(pid) == Some(user) && !is_in_a_container(pid));
            if variables.contains(&worker_variable) {
                workers_and_reapers.push(pid);
            } else if has_tools_in(folder, pid, &variables) || is_of_user() {
                orphans.push(pid);
            }
        }
        match began.elapsed().as_secs() {
            _ if workers_and_reapers.is_empty() && orphans.is_empty() => return true,
            ..5 if !workers_and_reapers.is_empty() => {}
            ..10 => {
                for pid in workers_and_reapers.into_iter().chain(orphans) {
                    let _ = kill(pid, Signal::SIGKILL);
                }
            }
            _ => return false,
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Every run has the same path for its tools, so this looks where that path leads for the process.
fn has_tools_in(folder: &RunFolder, pid: Pid, variables: &[Vec<u8>]) -> bool {
    let tools = variables.iter().find_map(|variable| variable.strip_prefix(b"ZEROSHOT_TOOLS=/"));
    let Some(its_folder) = tools.and_then(|path| Path::new(OsStr::from_bytes(path)).parent()) else { return false };
    let inode_of = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let inode = inode_of(&Path::new(&format!("/proc/{pid}/root")).join(its_folder));
    inode.is_some() && inode == inode_of(folder.path())
}

pub(super) fn has_worker_variable(pid: Pid, folder: &RunFolder) -> bool {
    variables_of(pid).contains(&variable(WORKER_ENV, folder.path()))
}

/// The process's variables, each as `NAME=value`.
fn variables_of(pid: Pid) -> Vec<Vec<u8>> {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment.split(|byte| *byte == 0).map(<[u8]>::to_vec).collect()
}

pub fn users_with_processes() -> HashSet<u32> {
    all().filter_map(|pid| owner(pid).filter(|uid| *uid != 0 && parent_if_alive(pid).is_some())).collect()
}

/// The living descendants of a process, each after its parent.
pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for (pid, parent) in all().filter_map(|pid| Some((pid, parent_if_alive(pid)?))) {
        children.entry(parent).or_default().push(pid);
    }
    let mut found = Vec::new();
    let mut pending = vec![ancestor];
    while let Some(parent) = pending.pop() {
        let children = children.remove(&parent).unwrap_or_default();
        found.extend(&children);
        pending.extend(children);
    }
    found
}

pub(super) fn name(pid: Pid) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).ok()?).trim().to_owned())
}

fn variable(name: &str, value: &Path) -> Vec<u8> {
    [name.as_bytes(), b"=", value.as_os_str().as_bytes()].concat()
}

pub(super) fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

fn living() -> impl Iterator<Item = Pid> {
    all().filter(|pid| parent_if_alive(*pid).is_some())
}

fn owner(pid: Pid) -> Option<u32> {
    Some(fs::metadata(format!("/proc/{pid}")).ok()?.uid())
}

/// A container's processes show here too, and a server in it gives out the same user IDs. A run can make a process
/// namespace of its own only inside a user namespace of its own, so that does not count.
fn is_in_a_container(pid: Pid) -> bool {
    let shares = |kind: &str| {
        let [ours, theirs] =
            ["self".to_owned(), pid.to_string()].map(|of| fs::read_link(format!("/proc/{of}/ns/{kind}")));
        Some(ours.ok()? == theirs.ok()?)
    };
    shares("pid") == Some(false) && shares("user") == Some(true)
}

fn parent_if_alive(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before these fields may hold anything, parentheses included.
    let fields: Vec<&str> =
        str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?.split_whitespace().collect();
    let state = fields.first()?;
    let parent = fields.get(1)?;
    let threads = fields.get(17)?;
    // A process whose first thread has exited shows as a zombie while its other threads work on.
    if *state == "Z" && *threads == "1" {
        return None;
    }
    parent.parse().ok().map(Pid::from_raw)
}
