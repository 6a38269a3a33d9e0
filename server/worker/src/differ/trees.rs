//! Compares and combines trees that have been staged.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::index::{self, Entry, Updates};
use super::repository::Repository;
use super::settings::Filters;
use crate::file_times::ChangeTime;

#[derive(Serialize, Deserialize)]
pub struct ChangedFile {
    pub path: String,
    /// The IDs of its content. A file that is added has no old one, and one that is deleted no new one.
    pub old: Option<String>,
    pub new: Option<String>,
    /// For a deleted file: the added one that Git takes for the same.
    pub moved_to: Option<String>,
    /// Than before, here or where it has moved to.
    pub has_fewer_lines: bool,
}

pub fn compare(repository: &Repository, old: &str, new: &str) -> anyhow::Result<Vec<ChangedFile>> {
    let differences = repository.differences(old, new)?;
    let mut edits = HashMap::new();
    if differences.iter().any(|difference| difference.old.is_some()) {
        let count = ["diff-tree", "-r", "-z", "--numstat", "--find-renames", "--diff-filter=MR", old, new];
        edits = parse_edits(&repository.run(&mut repository.git(&count))?);
    }
    let files = differences.into_iter().map(|difference| {
        let path = difference.path.to_string_lossy().into_owned();
        let Edit { moved_to, has_fewer_lines } = edits.remove(&path).unwrap_or_default();
        let id_of = |entry: Entry| entry.id;
        ChangedFile { path, old: difference.old.map(id_of), new: difference.new.map(id_of), moved_to, has_fewer_lines }
    });
    Ok(files.collect())
}

#[derive(Default)]
struct Edit {
    moved_to: Option<String>,
    has_fewer_lines: bool,
}

/// Reads what `--numstat -z` printed, by each file's old path. A move has its two paths in fields of their own.
fn parse_edits(listing: &[u8]) -> HashMap<String, Edit> {
    let mut edits = HashMap::new();
    let mut fields = index::fields(listing).map(|field| String::from_utf8_lossy(field).into_owned());
    while let Some(line) = fields.next() {
        let [added, removed, path] = Vec::from_iter(line.splitn(3, '\t'))[..] else { continue };
        // A binary file has dashes for its counts.
        let has_fewer_lines = added.parse::<u64>().ok() < removed.parse::<u64>().ok();
        if path.is_empty() {
            let old_path = fields.next().unwrap_or_default();
            edits.insert(old_path, Edit { moved_to: fields.next(), has_fewer_lines });
        } else {
            edits.insert(path.to_owned(), Edit { moved_to: None, has_fewer_lines });
        }
    }
    edits
}

/// Makes the agent's index that of `tree`, and keeps the file times of the entries that are right.
pub fn add_to_index(repository: &Repository, tree: &str) -> anyhow::Result<()> {
    let compare = ["diff-index", "--cached", "-z", "--no-renames", "--ignore-submodules", tree, "--"];
    let differences = index::parse_differences(&repository.run(&mut repository.their_git(&compare))?);
    let updates = differences.into_iter().map(|difference| (difference.path, difference.old)).collect();
    repository.update_index(repository.their_git(&[]), &updates)
}

pub fn files(repository: &Repository, tree: &str) -> anyhow::Result<Vec<PathBuf>> {
    let listing = repository.run(&mut repository.git(&["ls-tree", "-r", "-z", "--name-only", tree]))?;
    Ok(index::fields(&listing).map(|path| index::as_path(path).to_owned()).collect())
}

pub fn graft(repository: &Repository, onto: &str, from: &str, paths: &BTreeSet<String>) -> anyhow::Result<String> {
    let mut updates = Updates::new();
    for difference in repository.differences(onto, from)? {
        if paths.contains(difference.path.to_string_lossy().as_ref()) {
            updates.insert(difference.path, difference.new);
        }
    }
    repository.load_temporary_index(onto)?;
    repository.update_index(repository.git_on_temporary_index(Filters::None, &[]), &updates)?;
    repository.line(&mut repository.git_on_temporary_index(Filters::None, &["write-tree"]))
}

/// A commit that the repository lacks is no ancestor.
pub fn is_ancestor(repository: &Repository, commit: &str, heads: &[String]) -> bool {
    heads.iter().any(|head| repository.run(&mut repository.git(&["merge-base", "--is-ancestor", commit, head])).is_ok())
}

pub fn touched(repository: &Repository, tree: &str, since: ChangeTime) -> anyhow::Result<Vec<String>> {
    let mut touched = Vec::new();
    for path in &files(repository, tree)? {
        // A folder is a submodule. A file that is missing shows in the next tree, unless the checkout is sparse.
        let file = repository.files.join(path).symlink_metadata();
        if file.is_ok_and(|file| !file.is_dir() && ChangeTime::of(&file) > since) {
            touched.push(repository.name(path));
        }
    }
    Ok(touched)
}

/// A folder stands for all that is in it, unless the tree has a file there.
pub fn ignored(repository: &Repository, tree: &str) -> anyhow::Result<Vec<String>> {
    repository.load_temporary_index(tree)?;
    let list = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"];
    let listing = repository.run(&mut repository.git_on_temporary_index(Filters::None, &list))?;
    Ok(index::fields(&listing).map(|path| repository.name(index::as_path(path))).collect())
}
