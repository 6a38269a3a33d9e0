//! Repositories inside a repository: submodules, linked worktrees, and those that an agent made or cloned.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::index::{self, Entry, GITLINK};
use super::repository::{Repository, git_folder_of, git_in, read_small, resolve};
use super::{MERGED, Staged};

/// What stands where the index has a gitlink.
pub enum Inner {
    Submodule {
        pin: String,
        /// The commit with which the patch compares its files.
        base: String,
        /// No remote has its `HEAD`.
        has_local_commit: bool,
    },
    NotCheckedOut,
    /// A submodule that has files but no repository.
    Orphaned,
    /// Not a submodule. Whatever files are there count as ordinary files.
    Other,
}

/// The paths that `.gitmodules` names.
pub fn declared_submodules(repository: &Repository) -> anyhow::Result<Vec<PathBuf>> {
    if !repository.files.join(".gitmodules").is_file() {
        return Ok(Vec::new());
    }
    let mut config = repository.git(&["config", "--file=.gitmodules", "--null", "--get-regexp", r"\.path$"]);
    let listing = repository.attempt(&mut config)?.stdout;
    let values = index::fields(&listing).filter_map(|setting| setting.splitn(2, |byte| *byte == b'\n').nth(1));
    Ok(values.map(|value| index::as_path(value).to_owned()).collect())
}

/// `staged` is the commit that the agent's index has for `path`.
pub fn identify(repository: &Repository, path: &Path, staged: &str, is_declared: bool) -> anyhow::Result<Inner> {
    let pin = pin_in(repository, &repository.base, path)?;
    let pin = pin.as_deref();
    let folder = repository.files.join(path);
    if (pin.is_none() && !is_declared) || !folder.is_dir() || folder.is_symlink() {
        return Ok(Inner::Other);
    }
    let Ok(git_folder) = git_folder_of(&folder) else {
        let is_empty = fs::read_dir(folder).is_ok_and(|mut files| files.next().is_none());
        return Ok(match pin {
            _ if is_empty => Inner::NotCheckedOut,
            Some(_) => Inner::Orphaned,
            None => Inner::Other,
        });
    };
    let Some(head) = resolve(&git_folder, "HEAD") else { return Ok(Inner::Other) };
    if pin == Some(&head) {
        // A pull moves the pin and leaves the checkout, which then is no edit of the agent's.
        return Ok(Inner::Submodule { base: head, pin: staged.to_owned(), has_local_commit: false });
    }

    let has_local_commit = !is_published(repository, path, &git_folder, &head)?;
    let has_commit =
        |id: &&str| git_in(&git_folder, &["cat-file", "-e", id]).output().is_ok_and(|done| done.status.success());
    Ok(match pin.filter(has_commit) {
        _ if !has_local_commit => Inner::Submodule { base: head.clone(), pin: head, has_local_commit },
        // No one else could check that commit out, so the patch has its files.
        Some(pin) => Inner::Submodule { pin: head, base: pin.to_owned(), has_local_commit },
        None => Inner::Other,
    })
}

/// Whether the submodule's remote had the commit, or a commit that delivery merged pins it.
fn is_published(repository: &Repository, path: &Path, git_folder: &Path, commit: &str) -> anyhow::Result<bool> {
    let fetched = read_small(&git_folder.join("FETCH_HEAD")).unwrap_or_default();
    let holders = ["for-each-ref", "--count=1", "--contains", commit, "refs/remotes"];
    if fetched.contains(commit) || !git_in(git_folder, &holders).output()?.stdout.is_empty() {
        return Ok(true);
    }
    let Some(merged) = resolve(&repository.theirs, MERGED) else { return Ok(false) };
    Ok(pin_in(repository, &merged, path).is_ok_and(|pin| pin.as_deref() == Some(commit)))
}

fn pin_in(repository: &Repository, commit: &str, path: &Path) -> anyhow::Result<Option<String>> {
    let mut list = repository.git(&["--literal-pathspecs", "ls-tree", commit, "--"]);
    let entry = String::from_utf8_lossy(&repository.run(list.arg(path))?).into_owned();
    Ok(entry.strip_prefix(GITLINK).and_then(|rest| rest.split_whitespace().nth(1)).map(String::from))
}

pub fn gitlink(commit: String) -> Entry {
    Entry { mode: GITLINK.to_owned(), id: commit }
}

/// Edits in a submodule are an obstacle, since a commit of the outer repository holds only the pin.
pub fn edits_in_submodule(repository: &Repository, staged: &Staged) -> anyhow::Result<Option<String>> {
    let head = staged.parents.first().unwrap_or(&repository.base);
    let edits = repository.differences(head, &staged.tree)?;
    if edits.is_empty() {
        return Ok(None);
    }
    let paths = Vec::from_iter(edits.iter().map(|edit| repository.name(&edit.path)));
    Ok(Some(format!(
        "The submodule {} has edits or new files, which cannot be delivered with this repository. Undo or remove them: {}",
        repository.place.display(),
        super::listed(&paths)
    )))
}

/// Finds the linked worktrees that paths lie in. Such a folder is a second checkout, and no part of the change.
#[derive(Default)]
pub struct Worktrees {
    /// Whether each folder that has been looked at is a linked worktree.
    folders: BTreeMap<PathBuf, bool>,
}

impl Worktrees {
    pub fn contain(&mut self, root: &Path, path: &Path) -> bool {
        let mut folders = path.ancestors().filter(|folder| *folder != Path::new(""));
        folders.any(|folder| *self.folders.entry(folder.to_owned()).or_insert_with(|| is_worktree(&root.join(folder))))
    }

    pub fn found(&self) -> impl Iterator<Item = &PathBuf> {
        self.folders.iter().filter(|(_, is_worktree)| **is_worktree).map(|(folder, _)| folder)
    }
}

/// Goes by the link's text, since the link leads nowhere in a workspace that has been restored elsewhere.
fn is_worktree(folder: &Path) -> bool {
    let link = read_small(&folder.join(".git")).unwrap_or_default();
    let Some(git_folder) = link.trim_end().strip_prefix("gitdir: ").map(Path::new) else { return false };
    let is_submodule = folder.join(git_folder).join("objects").is_dir();
    git_folder.parent().is_some_and(|parent| index::is_named(parent, "worktrees")) && !is_submodule
}
