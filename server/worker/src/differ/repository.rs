//! A repository of our own, over an agent's files.
//!
//! The agent may have done anything to its repository's configuration, and may be using its index right now. So ours
//! only borrows its objects and its list of excluded files, and starts from a copy of its index.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, ensure};
use nix::sys::signal::Signal;

const CONFIG: &str = "[core]\nrepositoryFormatVersion = 1\nfsync = none\nsafecrlf = false\n";
const MAX_TRIES: u32 = 20;

pub struct Repository {
    /// Where it lies in the workspace.
    pub place: PathBuf,
    /// The commit to compare with.
    pub base: String,
    pub files: PathBuf,
    /// The agent's Git folder.
    pub theirs: PathBuf,
    ours: PathBuf,
    pub uses_lfs: bool,
}

impl Repository {
    pub fn borrow(place: &Path, base: &str, ours: &Path) -> anyhow::Result<Self> {
        let files = std::env::current_dir()?.join(place);
        let theirs = git_folder_of(&files)?;
        let (format, uses_lfs) = (if base.len() == 64 { "sha256" } else { "sha1" }, theirs.join("lfs").is_dir());
        let mut config = format!("{CONFIG}[extensions]\nobjectFormat = {format}\n");
        if uses_lfs {
            config += "[filter \"lfs\"]\nprocess = git-lfs filter-process\n";
        }
        fs::create_dir_all(ours.join("objects/info"))?;
        fs::create_dir(ours.join("refs"))?;
        fs::write(ours.join("HEAD"), base)?;
        fs::write(ours.join("config"), config)?;
        fs::write(ours.join("objects/info/alternates"), theirs.join("objects").as_os_str().as_bytes())?;
        symlink(theirs.join("info"), ours.join("info"))?;
        Ok(Self { place: place.to_owned(), base: base.to_owned(), files, theirs, ours: ours.to_owned(), uses_lfs })
    }

    /// Lists the index that we start from. Theirs spares reading every file, and knows of ignored files that were
    /// added all the same.
    pub fn start_index(&self) -> anyhow::Result<Vec<u8>> {
        let list = || self.run(&mut self.git(&["ls-files", "-z", "-v", "--stage"]));
        self.copy_index().and_then(|()| list()).or_else(|_| {
            let _ = fs::remove_file(self.ours.join("index"));
            self.run(&mut self.git(&["read-tree", &self.base]))?;
            list()
        })
    }

    fn copy_index(&self) -> anyhow::Result<()> {
        let names = fs::read_dir(&self.theirs)?.flatten().map(|entry| entry.file_name());
        for name in names.filter(|name| name.as_bytes().starts_with(b"sharedindex.")).chain(["index".into()]) {
            ensure!(self.theirs.join(&name).is_file(), "{} is not a file", name.display());
            let (mut original, mut copy) = (File::open(self.theirs.join(&name))?, File::create(self.ours.join(name))?);
            io::copy(&mut original, &mut copy)?;
            // Git trusts only entries that are older than their index.
            copy.set_modified(original.metadata()?.modified()?)?;
        }
        Ok(())
    }

    pub fn empty_folder(&self) -> PathBuf {
        self.ours.join("refs")
    }

    pub fn git(&self, arguments: &[&str]) -> Command {
        let mut git = Command::new("git");
        git.current_dir(&self.files).env("GIT_DIR", &self.ours).env("GIT_WORK_TREE", &self.files).args(arguments);
        git
    }

    /// A command's standard input, for `-z`.
    pub fn input(&self, paths: &[&Path]) -> io::Result<File> {
        let entries = paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]);
        fs::write(self.ours.join("input"), Vec::from_iter(entries).concat())?;
        File::open(self.ours.join("input"))
    }

    /// Returns what it printed.
    pub fn run(&self, git: &mut Command) -> anyhow::Result<Vec<u8>> {
        let done = self.attempt(git)?;
        succeeded(git, done)
    }

    /// Like [`Self::run`], with `paths` as its input, and again whenever a file shrinks under it.
    pub fn insist(&self, arguments: &[&str], paths: &[&Path]) -> anyhow::Result<Vec<u8>> {
        let mut git = self.git(arguments);
        for _ in 1..MAX_TRIES {
            let done = self.attempt(git.stdin(self.input(paths)?))?;
            if !file_shrank(&done) {
                return succeeded(&git, done);
            }
        }
        self.run(git.stdin(self.input(paths)?))
    }

    fn attempt(&self, git: &mut Command) -> anyhow::Result<Output> {
        let done = git.output().context("cannot start git")?;
        if done.status.signal().is_some() {
            let _ = fs::remove_file(self.ours.join("index.lock"));
        }
        Ok(done)
    }
}

/// Git maps files into memory whenever it compares or writes an index.
pub fn file_shrank(done: &Output) -> bool {
    done.status.signal() == Some(Signal::SIGBUS as i32)
}

/// Returns what it printed, and passes on its warnings.
pub fn succeeded(git: &Command, done: Output) -> anyhow::Result<Vec<u8>> {
    let complaint = String::from_utf8_lossy(&done.stderr);
    let mut words = git.get_args().map(OsStr::to_string_lossy);
    let name = words.find(|word| !word.starts_with('-') && !word.contains('=')).unwrap_or_default();
    ensure!(done.status.success(), "git {name} ended with {}: {}", done.status, complaint.trim_end());
    eprint!("{complaint}");
    Ok(done.stdout)
}

pub fn git_folder_of(files: &Path) -> anyhow::Result<PathBuf> {
    let folder = files.join(".git");
    if ["objects", "refs", "HEAD"].iter().all(|name| folder.join(name).exists()) {
        return Ok(folder);
    }
    // A submodule's is elsewhere.
    let mut resolve = Command::new("git");
    let done = resolve.args(["rev-parse", "--resolve-git-dir"]).arg(folder).output().context("cannot start git")?;
    let line = succeeded(&resolve, done)?;
    Ok(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)).into())
}
