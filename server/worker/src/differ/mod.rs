//! The program that turns a workspace into a Git tree. Reviews, the patch and delivery all get their tree from it.
//!
//! It is a process of its own, so that it has only the rights of the run's user, and can be ended wherever it is.

mod filtered;
pub mod index;
mod inner;
mod patch;
mod pipes;
mod repository;
mod rollback;
mod settings;
mod size;
mod staging;
mod trees;
mod untouched;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use zeroshot_protocol::event::PARTIAL_PATCH;

use self::repository::{Objects, Repository};
use self::size::{MAX_PATCH_BYTES, MAX_TREE_BYTES};
pub use self::trees::ChangedFile;
pub use self::untouched::MERGED;
use crate::file_times::ChangeTime;

const MAX_NAMED_PATHS: usize = 20;

/// What the worker asks of the differ, on its standard input.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// The source revision.
    pub source: String,
    pub action: Action,
}

#[derive(Serialize, Deserialize)]
pub enum Action {
    /// Notes which files a filter has decrypted, before any agent can touch them.
    RecordFiltered,
    /// Stores the files as a tree in the workspace's repository, and prints the [`Change`].
    Stage,
    /// Prints whether any file differs from the source revision.
    HasChanges,
    /// Puts the files back as they were in this change, and prints the paths that differed.
    /// With a time, it keeps the empty folders that are older.
    RollBack { change: Change, since: Option<SystemTime> },
    /// Prints the patch of this change, or else of the files. Standard output must be a file.
    Patch(Option<Change>),
    /// Likewise for a change that [is only a tree](Change::is_only_a_tree), without looking at the files.
    PatchOfTree(Staged),
    /// Prints each [`ChangedFile`] between two trees or commits.
    Compare { old: String, new: String },
    /// Stores and prints the tree `onto`, with these paths as they are in the tree or commit `from`.
    Graft { onto: String, from: String, paths: BTreeSet<String> },
    /// Prints whether one of `heads` is this commit or comes after it.
    IsAncestor { commit: String, heads: Vec<String> },
    /// Prints those of the tree's files that have been written since then, even if they are as before.
    Touched { tree: String, since: ChangeTime },
    /// Gives the agent's index the entries of this tree.
    AddToIndex { tree: String },
    /// Prints the paths in this tree.
    ListFiles { tree: String },
    /// Prints the paths on disk that are ignored, and not in this tree.
    ListIgnored { tree: String },
}

/// The workspace at one moment.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Change {
    pub root: Staged,
    /// The submodules that are checked out, by their place in the workspace.
    pub submodules: BTreeMap<String, Staged>,
    /// What an agent must fix before the tree can be delivered.
    pub obstacles: Vec<String>,
    /// Whether startup decrypted any file.
    pub has_decrypted_files: bool,
    /// Git could not look into some folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unread_folders: bool,
}

/// One repository's part of a [`Change`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Staged {
    pub tree: String,
    /// `HEAD`, and then the commits of an open merge.
    pub parents: Vec<String>,
    /// Files whose content the tree lacks, since they could not be read or are too large.
    pub left_out: BTreeSet<String>,
    /// The size of the changed files, with those that were too large for the tree.
    pub bytes: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_incompressible: bool,
    /// The folders that are submodules, linked worktrees or other repositories.
    pub inner: BTreeSet<String>,
}

impl Change {
    /// Whether the root's tree is all of the change, and there is nothing to warn of.
    pub fn is_only_a_tree(&self) -> bool {
        let has_more = !self.submodules.is_empty() || !self.root.inner.is_empty() || !self.root.left_out.is_empty();
        !has_more && self.obstacles.is_empty() && !self.has_unread_folders
    }

    /// The same change with other files in its root repository.
    pub fn with_tree(&self, tree: String) -> Self {
        Self { root: Staged { tree, ..self.root.clone() }, ..self.clone() }
    }

    fn part(&self, place: &Path) -> Option<&Staged> {
        if place == Path::new("") { Some(&self.root) } else { self.submodules.get(place.to_string_lossy().as_ref()) }
    }
}

/// The differ's `main`, for the current folder. It reports what it leaves out on standard error.
pub fn serve() -> anyhow::Result<()> {
    nix::sys::prctl::set_name(c"zeroshot-differ")?;
    let Request { source, action } = serde_json::from_reader(io::stdin().lock()).context("cannot read the request")?;
    pipes::release_readers().context("cannot start a thread")?;
    let root = |objects| Repository::borrow(Path::new(""), &source, objects);
    match action {
        Action::RecordFiltered => filtered::record(&root(Objects::Temporary)?),
        Action::Stage => print(&stage(&source)?),
        Action::HasChanges => print(&has_changes(&source)?),
        Action::RollBack { change, since } => print(&roll_back(&source, &change, since)?),
        Action::AddToIndex { tree } => print(&trees::add_to_index(&root(Objects::Temporary)?, &tree)?),
        Action::ListFiles { tree } => {
            let repository = root(Objects::Temporary)?;
            print(&Vec::from_iter(trees::files(&repository, &tree)?.iter().map(|path| repository.name(path))))
        }
        Action::Patch(change) => print_patch(&source, change.as_ref()),
        Action::PatchOfTree(staged) => print_patch_of_tree(&root(Objects::Temporary)?, &staged),
        Action::Compare { old, new } => print(&trees::compare(&root(Objects::Temporary)?, &old, &new)?),
        Action::Graft { onto, from, paths } => print(&trees::graft(&root(Objects::Kept)?, &onto, &from, &paths)?),
        Action::IsAncestor { commit, heads } => print(&trees::is_ancestor(&root(Objects::Temporary)?, &commit, &heads)),
        Action::ListIgnored { tree } => print(&trees::ignored(&root(Objects::Temporary)?, &tree)?),
        Action::Touched { tree, since } => print(&trees::touched(&root(Objects::Temporary)?, &tree, since)?),
    }
}

fn print(answer: &impl Serialize) -> anyhow::Result<()> {
    let mut output = io::stdout().lock();
    serde_json::to_writer(&mut output, answer)?;
    Ok(output.flush()?)
}

fn stage(source: &str) -> anyhow::Result<Change> {
    let mut change = Change::default();
    for_each_repository(source, Objects::Kept, None, MAX_TREE_BYTES, |repository, staging| {
        change.obstacles.extend(staging.obstacles);
        change.has_decrypted_files |= !repository.filtered.filters.is_empty();
        change.has_unread_folders |= staging.has_unread_folders;
        repository.protect(&staging.staged.tree)?;
        if repository.is_root() {
            change.root = staging.staged;
        } else {
            change.obstacles.extend(inner::edits_in_submodule(repository, &staging.staged)?);
            change.submodules.insert(repository.place.to_string_lossy().into_owned(), staging.staged);
        }
        Ok(())
    })?;
    Ok(change)
}

fn has_changes(source: &str) -> anyhow::Result<bool> {
    let mut has_changes = false;
    for_each_repository(source, Objects::Temporary, None, MAX_TREE_BYTES, |repository, staging| {
        has_changes |= staging.staged.bytes > MAX_TREE_BYTES
            || !repository.differences(&repository.base, &staging.staged.tree)?.is_empty();
        Ok(())
    })?;
    Ok(has_changes)
}

fn roll_back(source: &str, change: &Change, since: Option<SystemTime>) -> anyhow::Result<Vec<String>> {
    let mut undone = Vec::new();
    for_each_repository(source, Objects::Temporary, Some(change), MAX_TREE_BYTES, |repository, staging| {
        if let Some(earlier) = change.part(&repository.place) {
            undone.extend(rollback::roll_back(repository, staging.staged, earlier, since)?);
        }
        Ok(())
    })?;
    Ok(undone)
}

fn print_patch(source: &str, change: Option<&Change>) -> anyhow::Result<()> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut is_partial = false;
    for_each_repository(source, Objects::Temporary, change, MAX_PATCH_BYTES, |repository, staging| {
        let now = staging.staged;
        if repository.is_root() {
            patch::warn_of_other_work(repository);
        }
        let wanted = change.and_then(|change| change.part(&repository.place)).unwrap_or(&now);
        size::check_fits_a_patch(wanted)?;
        is_partial |= staging.has_unread_folders || !wanted.left_out.is_empty();
        let later = repository.differences(&wanted.tree, &now.tree)?;
        if !later.is_empty() {
            let paths = Vec::from_iter(later.iter().map(|difference| repository.name(&difference.path)));
            eprintln!("what changed after the reviews began is left out: {}", listed(&paths));
        }
        patch::print(repository, &wanted.tree, &output)
    })?;
    if is_partial {
        (&output).write_all(PARTIAL_PATCH.as_bytes())?;
    }
    Ok(())
}

fn print_patch_of_tree(repository: &Repository, staged: &Staged) -> anyhow::Result<()> {
    patch::warn_of_other_work(repository);
    size::check_fits_a_patch(staged)?;
    repository.choose_compression(staged)?;
    patch::print(repository, &staged.tree, &File::from(io::stdout().as_fd().try_clone_to_owned()?))
}

/// Stages the workspace's repository and then each submodule, and visits each while our copy of it exists.
/// With an `earlier` change, it skips the submodules that were not in that.
fn for_each_repository(
    source: &str,
    objects: Objects,
    earlier: Option<&Change>,
    max_bytes: u64,
    mut visit: impl FnMut(&Repository, staging::Staging) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut pending = vec![(PathBuf::new(), source.to_owned())];
    while let Some((place, base)) = pending.pop() {
        let outcome = Repository::borrow(&place, &base, objects).and_then(|repository| {
            let staging = staging::stage(&repository, earlier.and_then(|change| change.part(&place)), max_bytes)?;
            let submodules = staging.submodules.iter().rev().map(|(path, base)| (place.join(path), base.clone()));
            pending.extend(submodules.filter(|(place, _)| earlier.is_none_or(|change| change.part(place).is_some())));
            visit(&repository, staging)
        });
        if place == Path::new("") {
            outcome?;
        } else {
            outcome.with_context(|| format!("in {}", place.display()))?;
        }
    }
    Ok(())
}

/// The first few names, and how many more there are.
pub fn listed(names: &[String]) -> String {
    let (named, others) = names.split_at(names.len().min(MAX_NAMED_PATHS));
    match others.len() {
        0 => named.join(", "),
        more => format!("{}, and {more} more", named.join(", ")),
    }
}
