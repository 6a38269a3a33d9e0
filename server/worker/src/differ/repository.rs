//! A repository of our own, over an agent's files.
//!
//! The agent may have done anything to its repository's configuration, and may be using its index right now. So ours
//! only borrows its objects, its list of excluded files and a few [`Settings`], and starts from a copy of its index.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, ensure};
use nix::sys::signal::Signal;

use super::Staged;
use super::filtered::Filtered;
use super::index::{self, Difference, Index, Updates};
use super::settings::{Filters, Settings};
use crate::memory_file;

const CONFIG: &str = "[core]\nrepositoryFormatVersion = 1\nfsync = none\nsafecrlf = false\nuntrackedCache = false\n";
const MAX_TRIES: u32 = 20;

/// Where new objects go.
#[derive(Clone, Copy, PartialEq)]
pub enum Objects {
    /// Into our repository, which leaves the agent's untouched.
    Temporary,
    /// Into the agent's, and so into checkpoints.
    Kept,
}

pub struct Repository {
    /// Where the repository lies in the workspace.
    pub place: PathBuf,
    /// The commit to compare with.
    pub base: String,
    pub files: PathBuf,
    /// The agent's Git folder.
    pub theirs: PathBuf,
    pub ours: PathBuf,
    pub settings: Settings,
    pub filtered: Filtered,
    objects: Objects,
}

impl Repository {
    /// Makes our repository in the temporary folder, in place of the one before. The worker removes the last one, when
    /// nothing waits for that.
    pub fn borrow(place: &Path, base: &str, objects: Objects) -> anyhow::Result<Self> {
        let files = std::env::current_dir()?.join(place);
        let theirs = git_folder_of(&files)?;
        let ours = std::env::temp_dir().join("git");
        if ours.try_exists()? {
            fs::remove_dir_all(&ours)?;
        }
        let format = if base.len() == 64 { "sha256" } else { "sha1" };
        fs::create_dir_all(ours.join("objects/info"))?;
        fs::create_dir(ours.join("refs"))?;
        fs::write(ours.join("HEAD"), base)?;
        fs::write(ours.join("config"), format!("{CONFIG}[extensions]\nobjectFormat = {format}\n"))?;
        fs::write(ours.join("objects/info/alternates"), theirs.join("objects").as_os_str().as_bytes())?;
        symlink(theirs.join("info"), ours.join("info"))?;

        let mut settings = Settings::read(&theirs)?;
        let filtered = Filtered::read(&theirs);
        settings.require(&filtered.filters);
        Ok(Self { place: place.to_owned(), base: base.to_owned(), files, theirs, ours, settings, filtered, objects })
    }

    /// Git deflates a file for its object and again for the patch, at about 40 MB a second even where that gains nothing.
    pub fn choose_compression(&self, staged: &Staged) -> io::Result<()> {
        if staged.is_incompressible {
            File::options().append(true).open(self.ours.join("config"))?.write_all(b"[core]\ncompression = 0\n")?;
        }
        Ok(())
    }

    pub fn is_root(&self) -> bool {
        self.place == Path::new("")
    }

    /// A path of this repository, as users know it.
    pub fn name(&self, path: &Path) -> String {
        self.place.join(path).components().as_path().display().to_string()
    }

    /// Lists the index that we start from. The agent's index saves reading every file, and knows of ignored files that
    /// were added all the same.
    pub fn start_index(&self) -> anyhow::Result<Index> {
        let list = || self.run(&mut self.git(&index::LIST));
        let listing = self.copy_index().and_then(|()| list()).or_else(|_| {
            let _ = fs::remove_file(self.ours.join("index"));
            self.run(&mut self.git(&["read-tree", &self.base]))?;
            list()
        })?;
        Ok(index::parse(&listing))
    }

    fn copy_index(&self) -> anyhow::Result<()> {
        let names = fs::read_dir(&self.theirs)?.flatten().map(|entry| entry.file_name());
        for name in names.filter(|name| name.as_bytes().starts_with(b"sharedindex.")).chain(["index".into()]) {
            ensure!(self.theirs.join(&name).is_file(), "{} is not a file", name.display());
            let mut original = File::open(self.theirs.join(&name))?;
            let mut copy = File::create(self.ours.join(name))?;
            io::copy(&mut original, &mut copy)?;
            // Git trusts only entries that are older than their index.
            copy.set_modified(original.metadata()?.modified()?)?;
        }
        Ok(())
    }

    /// Git on our index, with no filters.
    pub fn git(&self, arguments: &[&str]) -> Command {
        self.git_with(Filters::None, arguments)
    }

    pub fn git_with(&self, filters: Filters, arguments: &[&str]) -> Command {
        let mut git = Command::new("git");
        git.current_dir(&self.files).env("GIT_DIR", &self.ours).env("GIT_WORK_TREE", &self.files).args(arguments);
        git.env("ZEROSHOT_GIT_DIR", &self.theirs).env("ZEROSHOT_WORK_TREE", &self.files);
        if self.objects == Objects::Kept {
            git.env("GIT_OBJECT_DIRECTORY", self.theirs.join("objects"));
        }
        let mut config = self.settings.for_git(filters);
        if self.objects == Objects::Kept || filters == Filters::Smudge {
            config.push(("lfs.storage".to_owned(), self.theirs.join("lfs").display().to_string()));
        }
        git.envs(crate::git::config_variables(&config));
        git
    }

    /// Git on a second index, which [`Self::load_temporary_index`] fills.
    pub fn git_on_temporary_index(&self, filters: Filters, arguments: &[&str]) -> Command {
        let mut git = self.git_with(filters, arguments);
        git.env("GIT_INDEX_FILE", self.ours.join("spare-index"));
        git
    }

    pub fn load_temporary_index(&self, tree: &str) -> anyhow::Result<()> {
        self.run(&mut self.git_on_temporary_index(Filters::None, &["read-tree", tree])).map(drop)
    }

    /// Git in the agent's own repository.
    pub fn their_git(&self, arguments: &[&str]) -> Command {
        let mut git = git_in(&self.theirs, arguments);
        git.current_dir(&self.files).env("GIT_WORK_TREE", &self.files);
        git
    }

    /// The agent's `HEAD`, and then the commits of an open merge. A repository with no commit has none.
    pub fn parents(&self) -> Vec<String> {
        let mut parents = Vec::from_iter(resolve(&self.theirs, "HEAD"));
        let merging = read_small(&self.theirs.join("MERGE_HEAD")).unwrap_or_default();
        parents.extend(merging.lines().filter(|line| is_object_id(line)).map(String::from));
        parents
    }

    /// Keeps `git gc` from removing a tree that no commit has yet.
    pub fn protect(&self, tree: &str) -> anyhow::Result<()> {
        let folder = self.theirs.join("refs/zeroshot");
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("staged.lock"), format!("{tree}\n"))?;
        Ok(fs::rename(folder.join("staged.lock"), folder.join("staged"))?)
    }

    pub fn differences(&self, old: &str, new: &str) -> anyhow::Result<Vec<Difference>> {
        if old == new {
            return Ok(Vec::new());
        }
        let listing = self.run(&mut self.git(&["diff-tree", "-r", "-z", "--ignore-submodules=none", old, new]))?;
        Ok(index::parse_differences(&listing))
    }

    /// Changes the index on which `git` works. It must be given no arguments of its own.
    pub fn update_index(&self, mut git: Command, updates: &Updates) -> anyhow::Result<()> {
        if !updates.is_empty() {
            git.args(["update-index", "-z", "--index-info"]);
            self.run_with_retries(&mut git, &index::index_info(updates, self.base.len()))?;
        }
        Ok(())
    }

    /// Those of `paths` that are ignored, each with the file that has the rule.
    pub fn ignored(&self, paths: &[&Path]) -> anyhow::Result<Vec<(PathBuf, PathBuf)>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let mut check = self.git(&["check-ignore", "--no-index", "--verbose", "-z", "--stdin"]);
        // The prefix keeps a name from being read as a pathspec's magic. The status is 1 if none is ignored.
        let input = index::path_list(paths.iter().map(|path| Path::new(".").join(path)));
        let listing = self.attempt(check.stdin(memory_file::holding(&input)?))?.stdout;
        let mut ignored = Vec::new();
        for found in Vec::from_iter(index::fields(&listing)).chunks_exact(4) {
            let rules = found[0];
            let pattern = found[2];
            let path = found[3];
            if !pattern.starts_with(b"!") {
                let path = index::as_path(path.strip_prefix(b"./").unwrap_or(path));
                ignored.push((path.to_owned(), index::as_path(rules).to_owned()));
            }
        }
        Ok(ignored)
    }

    /// Runs `git`, and returns what it printed.
    pub fn run(&self, git: &mut Command) -> anyhow::Result<Vec<u8>> {
        let done = self.attempt(git)?;
        succeeded(git, done)
    }

    /// Runs `git`, and returns the one line that it printed.
    pub fn line(&self, git: &mut Command) -> anyhow::Result<String> {
        Ok(String::from_utf8(self.run(git)?)?.trim_end().to_owned())
    }

    /// Like [`Self::run`], with an input, and again whenever a file shrinks under it.
    pub fn run_with_retries(&self, git: &mut Command, input: &[u8]) -> anyhow::Result<Vec<u8>> {
        for _ in 1..MAX_TRIES {
            let done = self.attempt(git.stdin(memory_file::holding(input)?))?;
            if !file_shrank(&done) {
                return succeeded(git, done);
            }
        }
        self.run(git.stdin(memory_file::holding(input)?))
    }

    pub fn attempt(&self, git: &mut Command) -> anyhow::Result<Output> {
        let done = git.output().context("cannot start git")?;
        if done.status.signal().is_some() {
            let _ = fs::remove_file(self.ours.join("index.lock"));
        }
        Ok(done)
    }
}

/// Git maps files into memory whenever it compares or writes an index.
fn file_shrank(done: &Output) -> bool {
    done.status.signal() == Some(Signal::SIGBUS as i32)
}

/// Fails unless `git` succeeded. Returns what it printed, and passes on its warnings.
fn succeeded(git: &Command, done: Output) -> anyhow::Result<Vec<u8>> {
    let stderr = String::from_utf8_lossy(&done.stderr);
    let mut words = git.get_args().map(OsStr::to_string_lossy);
    let name = words.find(|word| !word.starts_with('-') && !word.contains('=')).unwrap_or_default();
    ensure!(done.status.success(), "git {name} ended with {}: {}", done.status, stderr.trim_end());
    eprint!("{stderr}");
    Ok(done.stdout)
}

/// Git in one of the agent's repositories, with none of its hooks.
pub fn git_in(git_folder: &Path, arguments: &[&str]) -> Command {
    let mut git = Command::new("git");
    git.env("GIT_DIR", git_folder).args(["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"]);
    git.args(arguments);
    git
}

/// What a reference in one of the agent's repositories points to.
pub fn resolve(git_folder: &Path, reference: &str) -> Option<String> {
    match read_small(&git_folder.join(reference)) {
        Some(text) if is_object_id(text.trim_end()) => return Some(text.trim_end().to_owned()),
        None if !git_folder.join("packed-refs").exists() => return None,
        _ => {}
    }
    let done = git_in(git_folder, &["rev-parse", "--quiet", "--verify", reference]).output().ok()?;
    let id = String::from_utf8(done.stdout).ok()?;
    is_object_id(id.trim_end()).then(|| id.trim_end().to_owned())
}

/// `None` for anything but a regular file, since a named pipe would never end.
pub fn read_small(path: &Path) -> Option<String> {
    if path.is_file() { fs::read_to_string(path).ok() } else { None }
}

fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub fn git_folder_of(files: &Path) -> anyhow::Result<PathBuf> {
    let folder = files.join(".git");
    if ["objects", "refs", "HEAD"].iter().all(|name| folder.join(name).exists()) {
        return Ok(folder);
    }
    // A submodule's Git folder is elsewhere.
    let mut resolve = Command::new("git");
    let done = resolve.args(["rev-parse", "--resolve-git-dir"]).arg(folder).output().context("cannot start git")?;
    let line = succeeded(&resolve, done)?;
    Ok(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)).into())
}
