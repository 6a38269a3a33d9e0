//! Finds what a hook has made. Paths are relative to the run's folder.

use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use tokio_util::sync::CancellationToken;

use super::walk::{look_up, walk};
use crate::downloads;
use crate::folder::RunFolder;
use crate::git::Git;
use crate::home::{LOGIN_FOLDERS, may_hold_a_login};
use crate::run::{Run, blocking};

/// The parts of `.git` that an install may change, as `husky` does. The others belong to one revision.
const GIT_SETTINGS: [&str; 3] = ["config", "hooks", "info"];

/// The bits of a file's mode that Git tracks: its type, and whether it is executable.
const GIT_MODE: u32 = 0o170_100;
/// Programs keep logins in files of these names, also in their own folders of data or caches.
const LOGIN_FILES: [&str; 4] = ["credentials", "credentials.json", "credentials.toml", "token"];
/// As deep as `~/.local/share/uv/credentials/credentials.toml`. Further down are the files of packages.
const MAX_LOGIN_DEPTH: usize = 5;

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
    /// Also those that have become another kind of file.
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
        let in_source = |path: &PathBuf| RunFolder::is_in_source(path).then(|| run.folder.describe(path));
        if let Some(name) = removed.iter().filter_map(in_source).min() {
            bail!("it has changed the tracked file {name}");
        }
        // Package managers often write a lock file again as it was. Git's filters would hide that a file was decrypted.
        let git = Git::new(run, run.user, &run.tmp, stop);
        for name in BTreeSet::from_iter(rewritten.iter().filter_map(in_source)) {
            let before = git.local(&workspace, &["rev-parse", &format!("{}:{name}", run.spec.source.revision)]).await;
            let after = git.local(&workspace, &["hash-object", "--no-filters", "--", &name]).await?;
            ensure!(before.is_ok_and(|before| before == after), "it has changed the tracked file {name}");
        }
        if let Some(path) = removed.iter().min() {
            bail!("it has removed {}", run.folder.describe(path));
        }
        new.extend(rewritten.into_iter().filter(|path| !RunFolder::is_in_source(path)));
        Ok(new)
    }

    fn changes(mut self, folder: &RunFolder) -> anyhow::Result<Changes> {
        let mut changes = Changes::default();
        walk_cacheable(folder, |path, metadata| {
            let Some(before) = self.0.remove(path) else {
                changes.new.push(path.to_owned());
                return false;
            };
            let has_other_mode = matches!(before, Stamp::File { mode, .. } if (mode ^ metadata.mode()) & GIT_MODE != 0);
            if (before == Stamp::Folder) != metadata.is_dir() || (has_other_mode && RunFolder::is_in_source(path)) {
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
            if is_home && (is_login_file(path, metadata) || is_among_logins(within, metadata)) {
                return Ok(downloads::FOLDERS.iter().any(|downloads| Path::new(downloads).starts_with(within)));
            }
            Ok(visit(path.strip_prefix(folder.path())?, metadata))
        })?;
    }
    Ok(())
}

fn is_login_file(path: &Path, metadata: &Metadata) -> bool {
    !metadata.is_dir() && LOGIN_FILES.iter().any(|name| path.ends_with(name))
}

/// Of the folders that may hold a login, only the downloads are cached. `path` is relative to a home.
fn is_among_logins(path: &Path, metadata: &Metadata) -> bool {
    if path.starts_with(".cache") || downloads::FOLDERS.iter().any(|downloads| path.starts_with(downloads)) {
        return false;
    }
    LOGIN_FOLDERS.iter().any(|folder| path.starts_with(folder)) || may_hold_a_login(path, metadata)
}

/// Whether the tools folder or the install's home has more than downloads and logins. No process may be running.
pub async fn has_files_beside_workspace(run: &Run) -> bool {
    let folder = run.folder.clone();
    let searching = blocking(move || {
        let home = folder.startup_home();
        let mut is_found = false;
        for area in [&folder.tools(), &home] {
            walk(area, |path, metadata| {
                let is_passed_over = path.strip_prefix(&home).is_ok_and(|within| {
                    downloads::FOLDERS.iter().any(|downloads| within == *downloads) || is_among_logins(within, metadata)
                });
                is_found |= !is_passed_over && !metadata.is_dir();
                Ok(!is_passed_over && !is_found)
            })?;
        }
        Ok(is_found)
    });
    searching.await.unwrap_or(true)
}

/// A new folder is an output as a whole, so the logins within it are taken out of the entry's `copy` of the run's folder.
pub fn remove_logins(copy: &RunFolder) -> anyhow::Result<()> {
    for home in [copy.startup_home(), copy.setup_home()].iter().filter(|home| home.is_dir()) {
        walk(home, |path, metadata| {
            if is_login_file(path, metadata) {
                std::fs::remove_file(path)?;
            }
            Ok(path.strip_prefix(home)?.iter().count() < MAX_LOGIN_DEPTH)
        })?;
    }
    Ok(())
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
