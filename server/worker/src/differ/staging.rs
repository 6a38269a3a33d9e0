//! Makes a tree of what is on disk, however the agent left its index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::index::{self, Entry, Index, Mark, Updates};
use super::inner::{self, Inner, Worktrees};
use super::repository::Repository;
use super::settings::Filters;
use super::{Staged, size, untouched};
use crate::memory_file;

/// Git's words, in lower case, for a file that changed or went while it was being read.
const FILE_CHANGED_MESSAGES: [&str; 7] =
    ["sigbus", "short read", "failed to read", "unstable object", "no such file", "did not match", "is a directory"];

#[derive(Default)]
pub struct Staging {
    pub staged: Staged,
    /// The submodules that are checked out, each with the commit to compare it with.
    pub submodules: BTreeMap<PathBuf, String>,
    pub obstacles: Vec<String>,
    /// Git could not look into some folder, so there may be files that nothing knows of.
    pub has_unread_folders: bool,
}

/// A file that is as it was in `earlier` gets the same blob, though its filter may never give the same output twice.
/// Where the changed files have more than `max_bytes`, the largest are left out.
pub fn stage(repository: &Repository, earlier: Option<&Staged>, max_bytes: u64) -> anyhow::Result<Staging> {
    let mut stager = Stager {
        repository,
        index: repository.start_index()?,
        staging: Staging::default(),
        settled: BTreeSet::new(),
        inner_repositories: Vec::new(),
        worktrees: Worktrees::default(),
    };
    stager.staging.staged.parents = repository.parents();
    stager.uncover_files()?;
    let changes = stager.changes_with_inner_repositories()?;
    stager.staging.has_unread_folders = changes.has_unread_folders;
    stager.stage(&changes, earlier, max_bytes)?;
    let submodules = stager.settled.iter().filter(|path| stager.index[*path].0.is_gitlink());
    let inner = submodules.chain(&stager.inner_repositories).chain(stager.worktrees.found());
    stager.staging.staged.inner =
        inner.map(|path| path.components().as_path().to_string_lossy().into_owned()).collect();
    let tree = repository.run_with_retries(&mut repository.git(&["write-tree"]), b"")?;
    stager.staging.staged.tree = String::from_utf8(tree)?.trim_end().to_owned();
    Ok(stager.staging)
}

struct Stager<'a> {
    repository: &'a Repository,
    /// As the agent left it.
    index: Index,
    staging: Staging,
    /// Paths whose entries are right whatever is on disk: submodules, and what a sparse checkout leaves out.
    settled: BTreeSet<PathBuf>,
    inner_repositories: Vec<PathBuf>,
    worktrees: Worktrees,
}

/// The paths that may differ from the base commit.
#[derive(Default)]
struct Changes {
    in_index: BTreeSet<PathBuf>,
    /// New files included. An inner repository is one path, which ends in a slash.
    on_disk: BTreeSet<PathBuf>,
    has_unread_folders: bool,
}

impl Stager<'_> {
    /// Undoes what hides a file from Git: a mark in the index, or a gitlink that is no submodule.
    fn uncover_files(&mut self) -> anyhow::Result<()> {
        let repository = self.repository;
        let declared = inner::declared_submodules(repository)?;
        let mut updates = Updates::new();
        let mut unmerged = Vec::new();
        let mut gitlinks = Vec::new();
        for (path, (entry, mark)) in &self.index {
            match mark {
                Mark::None => {}
                Mark::SkipWorktree if repository.settings.is_sparse() && !repository.files.join(path).exists() => {
                    self.settled.insert(path.clone());
                    continue;
                }
                _ => {
                    updates.insert(path.clone(), Some(entry.clone()));
                }
            }
            if *mark == Mark::Unmerged {
                unmerged.push(repository.name(path));
            }
            if entry.is_gitlink() {
                gitlinks.push((path.clone(), entry.clone()));
            }
        }
        if !unmerged.is_empty() {
            let problem =
                format!("These paths are unmerged. Resolve them, and stage each with `git add`: {unmerged:?}");
            self.staging.obstacles.push(problem);
        }
        for (path, entry) in gitlinks {
            let wanted = self.settle_gitlink(&path, &entry, declared.contains(&path))?;
            if wanted.is_some() {
                self.settled.insert(path.clone());
            }
            if wanted != Some(entry) {
                updates.insert(path, wanted);
            }
        }
        repository.update_index(repository.git(&[]), &updates)
    }

    /// Returns the entry that the tree is to have.
    fn settle_gitlink(&mut self, path: &Path, entry: &Entry, is_declared: bool) -> anyhow::Result<Option<Entry>> {
        match inner::identify(self.repository, path, &entry.id, is_declared)? {
            Inner::Submodule { pin, base, has_local_commit } => {
                if has_local_commit {
                    self.staging.obstacles.push(format!(
                        "The submodule {} is at a commit made here, which cannot be delivered with this repository. Undo that",
                        self.repository.name(path)
                    ));
                }
                self.staging.submodules.insert(path.to_owned(), base);
                return Ok(Some(inner::gitlink(pin)));
            }
            Inner::NotCheckedOut => {}
            Inner::Orphaned => self.leave_out(path, "is a submodule that has files but no repository"),
            Inner::Other => return Ok(None),
        }
        Ok(Some(entry.clone()))
    }

    /// Git looks into an inner repository once the index has an entry below it. That entry then counts as deleted.
    fn changes_with_inner_repositories(&mut self) -> anyhow::Result<Changes> {
        let repository = self.repository;
        // `git status` reads a file whose entry has no size, such as one that was empty, however large it is now.
        let has_huge_file = self.index.keys().any(|path| size::of_file(&repository.files, path) > size::MAX_TREE_BYTES);
        loop {
            let changes = if has_huge_file { list_changes_by_time(repository)? } else { list_changes(repository)? };
            let mut folders = Vec::from_iter(changes.on_disk.iter().filter(|path| ends_in_slash(path)));
            folders.retain(|folder| !self.worktrees.contain(&repository.files, folder));
            if folders.is_empty() {
                return Ok(changes);
            }
            let empty = repository.line(&mut repository.git(&["hash-object", "/dev/null"]))?;
            let placeholder = Some(Entry { mode: "100644".to_owned(), id: empty });
            let updates = folders.iter().map(|folder| (folder.join(".zeroshot-placeholder"), placeholder.clone()));
            repository.update_index(repository.git(&[]), &updates.collect())?;
            self.inner_repositories.extend(folders.into_iter().cloned());
        }
    }

    fn stage(&mut self, changes: &Changes, earlier: Option<&Staged>, max_bytes: u64) -> anyhow::Result<()> {
        let repository = self.repository;
        let untracked = self.untracked_on_purpose(changes)?;
        let mut present = Vec::new();
        let mut updates = Updates::new();
        for path in changes.on_disk.union(&changes.in_index) {
            let is_in_worktree = self.worktrees.contain(&repository.files, path);
            if self.settled.contains(path) || untracked.contains(path) || ends_in_slash(path) {
                continue;
            }
            match look_for(path, &repository.files) {
                OnDisk::Present if !is_in_worktree => present.push(path.as_path()),
                OnDisk::Unreadable => self.leave_out(path, "cannot be read"),
                _ => {
                    updates.insert(path.clone(), None);
                }
            }
        }
        for worktree in self.worktrees.found() {
            eprintln!("{} is a linked worktree, so it is left out", repository.name(worktree));
        }
        for folder in &self.inner_repositories {
            if present.iter().any(|path| path.starts_with(folder)) {
                let name = repository.name(folder);
                self.staging.obstacles.push(format!(
                    "{name} is a Git repository of its own. To deliver its files, remove {name}/.git; otherwise ignore it"
                ));
            }
        }

        let mut unchanged = BTreeMap::new();
        if self.may_convert(changes) {
            unchanged = untouched::find(repository, &present, &self.staging.staged.parents, earlier)?;
        }
        present.retain(|path| !unchanged.contains_key(*path));
        updates.extend(unchanged.into_iter().map(|(path, entry)| (path, Some(entry))));
        let (bytes, too_large) = size::take_out_largest(&repository.files, &mut present, max_bytes);
        self.staging.staged.bytes = bytes;
        for path in too_large {
            self.leave_out(path, "makes the change too large");
        }
        self.staging.staged.is_incompressible = size::are_incompressible(&repository.files, &present);
        repository.choose_compression(&self.staging.staged)?;
        // What the agent staged need not be what is on disk, so its entries lose their file times.
        for path in present.iter().filter(|path| changes.in_index.contains(**path)) {
            if let Some((entry, _)) = self.index.get(*path).filter(|(entry, _)| !entry.is_gitlink()) {
                updates.insert(path.to_path_buf(), Some(entry.clone()));
            }
        }
        repository.update_index(repository.git(&[]), &updates)?;
        self.add(&present)
    }

    /// Files that were taken out of the index and put into a `.gitignore`, which is how one stops tracking a file.
    fn untracked_on_purpose(&self, changes: &Changes) -> anyhow::Result<BTreeSet<PathBuf>> {
        let removed = changes.in_index.difference(&changes.on_disk).filter(|path| !self.index.contains_key(*path));
        let files = &self.repository.files;
        let on_disk = removed.filter(|path| matches!(look_for(path, files), OnDisk::Present)).map(PathBuf::as_path);
        let ignored = self.repository.ignored(&Vec::from_iter(on_disk))?;
        Ok(ignored
            .into_iter()
            .filter(|(_, rules)| index::is_named(rules, ".gitignore"))
            .map(|(path, _)| path)
            .collect())
    }

    /// Whether any file's blob could be other than its bytes.
    fn may_convert(&self, changes: &Changes) -> bool {
        let mut paths = self.index.keys().chain(&changes.in_index).chain(&changes.on_disk);
        self.repository.settings.converts()
            || self.repository.theirs.join("info/attributes").exists()
            || paths.any(|path| index::is_named(path, ".gitattributes"))
    }

    /// One file that keeps changing, or whose filter fails, must not keep the other files out of the tree.
    fn add(&mut self, paths: &[&Path]) -> anyhow::Result<()> {
        let repository = self.repository;
        let mut add = repository.git_with(Filters::Clean, &["update-index", "--add", "--remove", "--replace"]);
        add.args(["-z", "--stdin"]);
        let input = index::path_list(paths);
        match paths {
            [] => {}
            [path] => {
                if let Err(error) = repository.run_with_retries(&mut add, &input) {
                    let words = error.to_string().to_lowercase();
                    if words.contains("clean filter") && !words.contains("clean filter 'lfs'") {
                        // Git's own lines follow the filter's, and quote the whole command.
                        let error = error.to_string();
                        let stderr = error.split("error: external filter").next().unwrap_or_default().trim_end();
                        self.leave_out(path, &format!("needs a filter that is missing or fails ({stderr})"));
                    } else if FILE_CHANGED_MESSAGES.iter().any(|sign| words.contains(sign)) {
                        self.leave_out(path, &format!("keeps changing ({error})"));
                    } else {
                        return Err(error);
                    }
                }
            }
            _ => {
                if repository.run(add.stdin(memory_file::holding(&input)?)).is_err() {
                    let (some, others) = paths.split_at(paths.len() / 2);
                    self.add(some)?;
                    self.add(others)?;
                }
            }
        }
        Ok(())
    }

    fn leave_out(&mut self, path: &Path, reason: &str) {
        let name = self.repository.name(path);
        eprintln!("{name} {reason}, so it is left out");
        self.staging.obstacles.push(format!("{name} {reason}, so it cannot be delivered"));
        self.staging.staged.left_out.insert(path.to_string_lossy().into_owned());
    }
}

fn list_changes(repository: &Repository) -> anyhow::Result<Changes> {
    let status = ["--no-optional-locks", "status", "--porcelain", "-z", "-uall", "--no-renames", "--ignore-submodules"];
    let done = repository.attempt(&mut repository.git(&status))?;
    if !done.status.success() {
        return list_changes_by_time(repository);
    }
    let listing = done.stdout;
    let warnings = String::from_utf8_lossy(&done.stderr);
    eprint!("{warnings}");
    let mut changes =
        Changes { has_unread_folders: warnings.contains("could not open directory"), ..Changes::default() };
    for line in index::fields(&listing) {
        let [in_index, on_disk, _, path @ ..] = line else { continue };
        if !matches!(in_index, b' ' | b'?') {
            changes.in_index.insert(index::as_path(path).to_owned());
        }
        if *on_disk != b' ' {
            changes.on_disk.insert(index::as_path(path).to_owned());
        }
    }
    Ok(changes)
}

/// Unlike `git status`, this goes by a file's time without reading it.
fn list_changes_by_time(repository: &Repository) -> anyhow::Result<Changes> {
    let list = |query: &[&str]| {
        let listing = repository.run_with_retries(&mut repository.git(query), b"")?;
        anyhow::Ok(BTreeSet::from_iter(index::fields(&listing).map(|path| index::as_path(path).to_owned())))
    };
    let in_index =
        list(&["diff-index", "-z", "--name-only", "--ignore-submodules", "--cached", &repository.base, "--"])?;
    let mut on_disk = list(&["diff-files", "-z", "--name-only", "--ignore-submodules"])?;
    on_disk.extend(list(&["ls-files", "-z", "--others", "--exclude-standard"])?);
    Ok(Changes { in_index, on_disk, has_unread_folders: false })
}

fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

enum OnDisk {
    Present,
    /// Missing, or of a kind that Git cannot store.
    Absent,
    Unreadable,
}

fn look_for(path: &Path, root: &Path) -> OnDisk {
    if path.ancestors().skip(1).any(|folder| root.join(folder).is_symlink()) {
        return OnDisk::Absent;
    }
    let path = root.join(path);
    match fs::symlink_metadata(&path) {
        Ok(found) if found.is_file() && access(&path, AccessFlags::R_OK).is_err() => OnDisk::Unreadable,
        Ok(found) if found.is_file() || found.is_symlink() => OnDisk::Present,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => OnDisk::Unreadable,
        _ => OnDisk::Absent,
    }
}
