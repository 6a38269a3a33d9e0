//! The real binary, serving from a storage of its own on a free port.

use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::machine::{NOBODY, SYSTEM_PATH, install_program, is_root, public_folder, server_binary};
use super::postgres::{new_database, psql};
use super::process::{Output, Process, Running, stdout_of};
use super::service::LOOPBACK;
use super::syscalls::Kernel;
use super::wait::{wait_for, wait_timeout, within};
use super::{abridged, cluster, docker};

/// How a server is started.
#[derive(Clone, Default)]
pub struct Launch {
    subcommand: Option<&'static str>,
    flags: Vec<(&'static str, Option<OsString>)>,
    variables: Vec<(String, OsString)>,
    as_ordinary_user: bool,
    kernel: Kernel,
    /// The server's own database in the PostgreSQL that `ZEROSHOT_TEST_POSTGRES` names.
    shared_postgres_url: Option<String>,
}

impl Launch {
    /// Spells the command another way than `serve`.
    pub fn subcommand(self, words: &'static str) -> Self {
        Self { subcommand: Some(words), ..self }
    }

    pub fn hosted(self) -> Self {
        self.subcommand("serve --hosted")
    }

    /// Sets a flag, in place of any earlier value.
    pub fn flag(self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.set(name, Some(value.as_ref().to_owned()))
    }

    /// Leaves out a flag that the fixture would give.
    pub fn without_flag(self, name: &'static str) -> Self {
        self.set(name, None)
    }

    pub fn variable(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// As `nobody` when the tests run as root; otherwise as their user, like every other server. Its runs are confined.
    pub fn by_ordinary_user(self) -> Self {
        Self { as_ordinary_user: true, ..self }
    }

    pub fn on_kernel(self, kernel: Kernel) -> Self {
        Self { kernel, ..self }
    }

    /// Sets a flag unless the test has set it or left it out.
    pub(super) fn default_flag(self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        if self.flags.iter().any(|(given, _)| *given == name) { self } else { self.flag(name, value) }
    }

    /// Starts a server that is expected to exit with an error, and returns its standard error.
    pub fn refusal(self) -> String {
        let folder = public_folder();
        self.spawn(folder.path()).finish().error_output()
    }

    /// A storage that has a history already, as a fixture's does, is moved there first.
    fn on_shared_postgres(self, folder: &Path) -> Self {
        let is_chosen = self.flags.iter().any(|(name, _)| *name == "--database");
        let Some(shared) = std::env::var("ZEROSHOT_TEST_POSTGRES").ok().filter(|_| !is_chosen) else { return self };
        let url = new_database(&shared);
        if self.storage(folder).join("ledger/ledger.sqlite").exists() {
            self.maintain(folder, &["move-history", "--database", &url]).succeeded();
        }
        Self { shared_postgres_url: Some(url), ..self }
    }

    /// A backup has its history in SQLite, wherever it was taken.
    fn database(&self, folder: &Path) -> Option<&OsStr> {
        let has = |file: &str| self.storage(folder).join("ledger").join(file).exists();
        let shared = self.shared_postgres_url.as_deref().filter(|_| has("postgres") || !has("ledger.sqlite"));
        self.value_of("--database").or(shared.map(OsStr::new))
    }

    fn value_of(&self, flag: &str) -> Option<&OsStr> {
        self.flags.iter().find(|(name, _)| *name == flag)?.1.as_deref()
    }

    fn storage(&self, folder: &Path) -> PathBuf {
        folder.join(self.value_of("--storage").unwrap_or(OsStr::new("storage")))
    }

    #[track_caller]
    fn maintain(&self, folder: &Path, args: &[&str]) -> Output {
        let mut command = self.binary(folder);
        Running::start(command.args(args).arg("--storage").arg(self.storage(folder))).finish()
    }

    fn set(mut self, name: &'static str, value: Option<OsString>) -> Self {
        self.flags.retain(|(given, _)| *given != name);
        self.flags.push((name, value));
        self
    }

    fn spawn(&self, folder: &Path) -> Running {
        let mut command = self.binary(folder);
        command.args(self.subcommand.unwrap_or("serve").split(' '));
        let launch = self.clone().default_flag("--listen", "127.0.0.1:0");
        for (name, value) in launch.default_flag("--storage", folder.join("storage")).flags {
            command.args(value.iter().flat_map(|value| [OsStr::new(name), value]));
        }
        // Most tests share files with their runs, which under root need only be open to all.
        if !is_root() && !self.as_ordinary_user {
            command.env("ZEROSHOT_TARGET_UNCONFINED", "true");
        }
        self.kernel.start(command.envs(self.variables.iter().cloned()))
    }

    fn binary(&self, folder: &Path) -> Command {
        let home = folder.join("home");
        fs::create_dir_all(&home).unwrap();
        let mut command = Command::new(server_binary());
        if self.as_ordinary_user && is_root() {
            // The build folder is often out of reach for other users.
            let copy = folder.join("zeroshot-target");
            if !copy.exists() {
                install_program(&server_binary(), &copy);
            }
            for owned in [folder, &home] {
                chown(owned, Some(NOBODY), Some(NOBODY)).unwrap();
            }
            command = Command::new(copy);
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(folder).env_clear().env("PATH", SYSTEM_PATH).env("HOME", home);
        command.envs(self.database(folder).map(|url| ("ZEROSHOT_TARGET_DATABASE", url)));
        command
    }
}

/// When dropped, it stops the server and fails the test if a process of the server's outlives that.
pub struct Server {
    pub address: SocketAddr,
    launch: Launch,
    process: Running,
    /// The log of the processes before a restart.
    earlier_log: String,
    /// The server's descendants at each moment when it was told to stop.
    past_descendants: Vec<Process>,
    folder: TempDir,
    _port: TcpSocket,
}

impl Server {
    pub fn start(launch: Launch) -> Self {
        let (folder, port) = (public_folder(), reserve_port(LOOPBACK));
        let launch = launch.default_flag("--listen", port.local_addr().unwrap().to_string());
        let launch = launch.on_shared_postgres(folder.path());
        let mut process = launch.spawn(folder.path());
        let address = listening_address(&mut process);
        Self { address, launch, process, earlier_log: String::new(), past_descendants: Vec::new(), folder, _port: port }
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// The working directory, which holds `home` and, by default, the storage.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn storage(&self) -> PathBuf {
        self.launch.storage(self.folder())
    }

    /// The path at which every run sees its own folder.
    pub fn fixed_path(&self) -> PathBuf {
        self.storage().join("run")
    }

    /// Where the storage has what a run sees at `path`.
    pub fn path_in_storage(&self, first_run_id: &str, path: &Path) -> PathBuf {
        let folder = self.storage().join("runs").join(first_run_id);
        path.strip_prefix(self.fixed_path()).map_or(path.to_owned(), |within| folder.join(within))
    }

    /// Where the storage has a chain's workspace while an attempt is live.
    pub fn workspace(&self, first_run_id: &str) -> PathBuf {
        self.storage().join("runs").join(first_run_id).join("workspace")
    }

    /// The files that hold a chain's snapshots, oldest first.
    pub fn layers(&self, first_run_id: &str) -> Vec<PathBuf> {
        let entries = self.storage().join("snapshots").join(first_run_id).read_dir().into_iter().flatten();
        let mut layers: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        layers.retain(|path| path.extension().is_some_and(|extension| extension == "layer" || extension == "zst"));
        layers.sort_by_key(|path| path.metadata().and_then(|file| file.modified()).ok());
        layers
    }

    /// Runs a command such as `prune` on the storage, as the server's user.
    #[track_caller]
    pub fn maintain(&self, args: &[&str]) -> Output {
        self.launch.maintain(self.folder(), args)
    }

    /// Runs SQL directly on its ledger.
    pub fn execute(&self, sql: &str) {
        let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
        let file = self.storage().join("ledger/ledger.sqlite");
        match self.launch.database(self.folder()) {
            Some(url) => psql(url.to_str().unwrap(), sql),
            None => stdout_of(Command::new("python3").args(["-c", script]).arg(file).arg(sql)),
        };
    }

    pub fn log(&self) -> String {
        self.earlier_log.clone() + &self.process.stderr()
    }

    pub fn descendants(&self) -> Vec<Process> {
        Process::descendants_of(self.pid())
    }

    /// The hooks and agents of a run and whatever they started, under any parent.
    pub fn processes_of(&self, run_id: &str) -> Vec<Process> {
        let fixed_path = self.fixed_path();
        // A folder that has left `runs` may have been this run's.
        let is_own = |source: String| source.ends_with(run_id) || !source.contains("/runs/");
        let mut processes = processes_in(&fixed_path);
        processes.retain(|process| process.source_of_mount(&fixed_path).is_some_and(is_own));
        processes.extend(processes_in(&self.storage().join("runs").join(run_id)));
        processes
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.process.exit_status().is_none() {
            self.past_descendants.extend(self.descendants());
            self.process.signal(signal);
        }
    }

    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Output {
        self.signal(signal);
        self.wait()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.process.finish()
    }

    /// Starts a stopped server again, with a flag that it is expected to refuse. Returns its standard error.
    pub fn refusal_of(&self, launch: impl FnOnce(Launch) -> Launch) -> String {
        launch(self.launch.clone()).spawn(self.folder.path()).finish().error_output()
    }

    /// Kills the server's children, and nothing below them.
    pub fn worker_of(&self, first_run_id: &str) -> Process {
        self.processes_of(first_run_id).into_iter().find(|process| process.parent == self.pid()).expect("a worker")
    }

    pub fn kill_workers(&self) {
        let mut workers = self.descendants();
        workers.retain(|process| process.parent == self.pid());
        assert!(!workers.is_empty());
        workers.iter().for_each(Process::kill);
    }

    /// Starts a stopped server again, on the same storage and port.
    pub fn start_again(&mut self) {
        self.earlier_log = self.log();
        self.process = self.launch.spawn(self.folder.path());
        self.address = listening_address(&mut self.process);
    }

    pub fn start_again_as(&mut self, change: impl FnOnce(Launch) -> Launch) {
        self.launch = change(self.launch.clone());
        self.start_again();
    }

    pub fn start_again_with(&mut self, flag: &'static str, value: impl AsRef<OsStr>) {
        self.start_again_as(|launch| launch.flag(flag, value));
    }

    /// The processes of any run, and whatever is left of the servers that were stopped.
    pub fn survivors(&self) -> Vec<Process> {
        let mut survivors = processes_in(&self.storage().join("runs"));
        survivors.extend(processes_in(&self.fixed_path()));
        survivors.extend(self.past_descendants.iter().filter(|process| process.is_alive()).cloned());
        survivors
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let timeout = if thread::panicking() { Duration::from_secs(10) } else { wait_timeout() };
        self.signal(Signal::SIGTERM);
        // Runs in containers are meant to outlive it.
        if let Ok(mark) = fs::read_to_string(self.storage().join("placement")) {
            within(timeout, || self.process.exit_status());
            match Vec::from_iter(mark.split_whitespace())[..] {
                ["kubernetes", id, ..] => cluster::remove_all_of(id),
                [_, id, ..] => docker::remove_all_of(id),
                _ => {}
            }
        }
        let stopped = within(timeout, || self.process.exit_status().filter(|_| self.survivors().is_empty()));
        let survivors = self.survivors();
        survivors.iter().for_each(Process::kill);

        let log = self.log();
        if thread::panicking() {
            eprintln!("---- the server's log ----\n{}", abridged(&log));
        } else {
            assert!(stopped.is_some(), "SIGTERM left the server running, or these: {survivors:#?}\n{log}");
            assert!(!log.contains("panicked"), "the server panicked:\n{log}");
        }
    }
}

/// A port that the kernel gives to nobody else while this socket is open. The socket never listens,
/// so a server can, and between two servers connections are refused.
pub fn reserve_port(ip: IpAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((ip, 0).into()).expect("a free port");
    socket
}

fn processes_in(folder: &Path) -> Vec<Process> {
    Process::all().into_iter().filter(|process| process.works_in(folder.to_str().unwrap())).collect()
}

/// Reads the address from the log, in either of its formats.
fn listening_address(process: &mut Running) -> SocketAddr {
    wait_for("the server to listen", || {
        assert!(process.exit_status().is_none(), "the server did not start:\n{}", process.stderr());
        let log = process.stderr();
        let line = log
            .split_inclusive('\n')
            .find(|line| line.contains("listening") && line.contains("address") && line.ends_with('\n'))?;
        line.split_once("address")?.1.split(['=', '"', ' ', '\n']).find_map(|word| word.parse().ok())
    })
}
