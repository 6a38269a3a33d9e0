//! Running programs, and reading the process table.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::wait::wait_for;

/// Runs a command that must succeed, and returns its trimmed output.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// A program whose output can be read while it runs. It is killed when dropped.
pub struct Running {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::with_prefix("zeroshot-e2e-").unwrap());
        let append = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        let name = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        command.stdin(Stdio::null()).stdout(append(&stdout)).stderr(append(&stderr));
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name, child, stdout, stderr }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().try_into().unwrap())
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            kill(self.pid(), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn finish(&mut self) -> Output {
        let status = wait_for(&format!("the end of {}", self.name), || self.exit_status());
        Output { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output, as one JSON value a line.
    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect("a line of JSON")).collect()
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self
    }

    /// Standard error of a command that must have failed.
    #[track_caller]
    pub fn error_output(self) -> String {
        assert!(!self.status.success(), "the command succeeded: {}", self.stdout);
        self.stderr
    }
}

/// A row of the process table.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub is_zombie: bool,
    pub name: String,
    pub command: String,
    started: u64,
}

impl Process {
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        entries.filter_map(|entry| Self::read(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))).collect()
    }

    pub fn descendants_of(ancestor: Pid) -> Vec<Self> {
        let table = Self::all();
        let (mut found, mut parents) = (Vec::new(), vec![ancestor]);
        while let Some(parent) = parents.pop() {
            for child in table.iter().filter(|process| process.parent == parent) {
                parents.push(child.pid);
                found.push(child.clone());
            }
        }
        found
    }

    fn read(pid: Pid) -> Option<Self> {
        let stat = proc_file(pid, "stat");
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        Some(Self {
            pid,
            parent: Pid::from_raw(fields.get(1)?.parse().ok()?),
            is_zombie: fields[0] == "Z",
            name: stat.split_once(" (")?.1.rsplit_once(") ")?.0.to_owned(),
            command: proc_file(pid, "cmdline").replace('\0', " ").trim_end().to_owned(),
            started: fields.get(19)?.parse().ok()?,
        })
    }

    /// False too once the process ID has gone to another process.
    pub fn is_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.started == self.started && !now.is_zombie)
    }

    /// Whether its working directory or a variable, such as `ZEROSHOT_TOOLS`, points into `folder`.
    pub fn works_in(&self, folder: &str) -> bool {
        let directory: Option<PathBuf> = fs::read_link(format!("/proc/{}/cwd", self.pid)).ok();
        directory.is_some_and(|directory| directory.starts_with(folder))
            || proc_file(self.pid, "environ").contains(folder)
    }

    /// What it has mounted at `target`, as a path from the root of that file system.
    pub fn source_of_mount(&self, target: &Path) -> Option<String> {
        proc_file(self.pid, "mountinfo").lines().find_map(|mount| match Vec::from_iter(mount.split(' '))[..] {
            [_, _, _, source, at, ..] if target == at => Some(source.to_owned()),
            _ => None,
        })
    }

    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            let _ = kill(self.pid, signal);
        }
    }
}

/// The most memory that a process has had resident, in MiB; 0 once it is gone.
pub fn peak_memory_mib(pid: Pid) -> u64 {
    let status = proc_file(pid, "status");
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    kib.map_or(0, |kib| kib.parse::<u64>().unwrap() / 1024)
}

fn proc_file(pid: Pid, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into_owned()
}
