//! Finds what a hook has made. Paths are relative to the run's folder.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::bail;
use tokio_util::sync::CancellationToken;

use super::walk::{look_up, walk};
use crate::downloads;
use crate::folder::RunFolder;
use crate::git::Git;
use crate::home::{LOGIN_FOLDERS, may_hold_a_login};
use crate::run::{Run, blocking};

/// The parts of `.git` that an install may change, as `husky` does. The others belong to one revision.
const GIT_SETTINGS: [&str; 3] = ["config", "hooks", "info"];

/// The files that were there before an install.
pub struct Listing(HashMap<PathBuf, Stamp>);

#[derive(PartialEq)]
enum Stamp {
    Folder,
    File { inode: u64, bytes: u64, mode: u32, modified: (i64, i64) },
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        if metadata.is_dir() {
            return Self::Folder;
        }
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self::File { inode: metadata.ino(), bytes: metadata.len(), mode: metadata.mode(), modified }
    }
}

#[derive(Default)]
struct Changes {
    new: Vec<PathBuf>,
    rewritten: Vec<PathBuf>,
    removed: Vec<PathBuf>,
}

impl Listing {
    /// None of the run's processes may be running, now or at [`Self::outputs_since`].
    pub async fn of(run: &Run) -> anyhow::Result<Self> {
        let folder = run.folder.clone();
        blocking(move || {
            let mut stamps = HashMap::new();
            walk_cacheable(&folder, |path, metadata| {
                stamps.insert(path.to_owned(), Stamp::of(metadata));
                true
            })?;
            Ok(Self(stamps))
        })
        .await
    }

    /// Fails if adding files to another checkout could not repeat what has happened since.
    pub async fn outputs_since(self, run: &Run, stop: &CancellationToken) -> anyhow::Result<Vec<PathBuf>> {
        let folder = run.folder.clone();
        let Changes { mut new, rewritten, removed } = blocking(move || self.changes(&folder)).await?;
        let workspace = run.folder.workspace();
        let is_in_source = |path: &PathBuf| {
            let path = run.folder.path().join(path);
            path.starts_with(&workspace) && !path.starts_with(workspace.join(".git"))
        };
        // Package managers often write a lock file again as it was.
        let touched = Vec::from_iter(rewritten.iter().chain(&removed).filter(|path| is_in_source(path)));
        if !touched.is_empty() {
            let diff = ["diff", "--name-only", "-z", "--no-renames", "--ignore-submodules=untracked"];
            let diff = [&diff[..], &[run.spec.source.revision.as_str(), "--"]].concat();
            let changed = Git::new(run, run.user, &run.tmp, stop).local(&workspace, &diff).await?;
            for name in changed.split_terminator('\0') {
                if touched.iter().any(|path| run.folder.path().join(path).starts_with(workspace.join(name))) {
                    bail!("it has changed the tracked file {name}");
                }
            }
        }
        if let Some(path) = removed.iter().filter(|path| !is_in_source(path)).min() {
            bail!("it has removed {}", run.folder.describe(path));
        }
        new.extend(rewritten.into_iter().filter(|path| !is_in_source(path)));
        Ok(new)
    }

    fn changes(mut self, folder: &RunFolder) -> anyhow::Result<Changes> {
        let mut changes = Changes::default();
        walk_cacheable(folder, |path, metadata| {
            let Some(before) = self.0.remove(path) else {
                changes.new.push(path.to_owned());
                return false;
            };
            if (before == Stamp::Folder) != metadata.is_dir() {
                changes.removed.push(path.to_owned());
            } else if before != Stamp::of(metadata) {
                changes.rewritten.push(path.to_owned());
            }
            before == Stamp::Folder
        })?;
        changes.removed.extend(self.0.into_keys());
        Ok(changes)
    }
}

/// Visits what an install's entry may hold. `visit` returns whether to enter a folder.
fn walk_cacheable(folder: &RunFolder, mut visit: impl FnMut(&Path, &Metadata) -> bool) -> anyhow::Result<()> {
    let git_folder = folder.workspace().join(".git");
    for area in folder.areas_of_hooks() {
        if !look_up(folder.path(), area.strip_prefix(folder.path())?)?.is_some_and(|found| found.is_dir()) {
            continue;
        }
        let is_home = area.starts_with(folder.scratch());
        walk(&area, |path, metadata| {
            if path.parent() == Some(&git_folder) && !GIT_SETTINGS.iter().any(|name| path.ends_with(name)) {
                return Ok(false);
            }
            let within = path.strip_prefix(&area)?;
            if is_home && is_among_logins(within, metadata) {
                return Ok(downloads::FOLDERS.iter().any(|downloads| Path::new(downloads).starts_with(within)));
            }
            Ok(visit(path.strip_prefix(folder.path())?, metadata))
        })?;
    }
    Ok(())
}

/// Of the folders that may hold a login, only the downloads are cached. `path` is relative to a home.
fn is_among_logins(path: &Path, metadata: &Metadata) -> bool {
    if path.starts_with(".cache") || downloads::FOLDERS.iter().any(|downloads| path.starts_with(downloads)) {
        return false;
    }
    // A new folder is cached whole, so Cargo's is always looked into, for its `credentials.toml`.
    path == ".cargo" || LOGIN_FOLDERS.iter().any(|folder| path.starts_with(folder)) || may_hold_a_login(path, metadata)
}

/// The package managers' folders in a home.
#[derive(Default)]
pub struct Downloads {
    pub folders: Vec<PathBuf>,
    files: usize,
}

impl Downloads {
    pub async fn in_home(run: &Run, home: &Path) -> anyhow::Result<Self> {
        let root = run.folder.path().to_owned();
        let home = home.strip_prefix(&root)?.to_owned();
        blocking(move || {
            let mut found = Self::default();
            for folder in downloads::FOLDERS.map(|folder| home.join(folder)) {
                if !look_up(&root, &folder).is_ok_and(|found| found.is_some_and(|metadata| metadata.is_dir())) {
                    continue;
                }
                walk(&root.join(&folder), |_, metadata| {
                    found.files += usize::from(metadata.is_file() && metadata.len() > 0);
                    Ok(true)
                })?;
                found.folders.push(folder);
            }
            Ok(found)
        })
        .await
    }

    /// Package managers rewrite their indexes at each use, so only further files are worth a new entry.
    pub fn have_grown_since(&self, earlier: &Self) -> bool {
        self.files > earlier.files
    }
}
