//! Compares and combines trees that have been staged.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::index::{self, Updates};
use super::repository::Repository;
use super::settings::Filters;
use crate::file_times::ChangeTime;

#[derive(Serialize, Deserialize)]
pub struct ChangedFile {
    pub path: String,
    /// The IDs of its content. A file that is added has no old one, and one that is deleted no new one.
    pub old: Option<String>,
    pub new: Option<String>,
    pub has_fewer_lines: bool,
}

pub fn compare(repository: &Repository, old: &str, new: &str) -> anyhow::Result<Vec<ChangedFile>> {
    let differences = repository.differences(old, new)?;
    let mut have_fewer_lines = HashMap::new();
    if differences.iter().any(|difference| difference.old.is_some() && difference.new.is_some()) {
        let count = ["diff-tree", "-r", "-z", "--numstat", "--diff-filter=M", old, new];
        for line in index::fields(&repository.run(&mut repository.git(&count))?) {
            // A binary file has dashes for its counts.
            if let [added, removed, path] = Vec::from_iter(String::from_utf8_lossy(line).splitn(3, '\t'))[..]
                && let (Ok(added), Ok(removed)) = (added.parse::<u64>(), removed.parse::<u64>())
            {
                have_fewer_lines.insert(path.to_owned(), added < removed);
            }
        }
    }
    let files = differences.into_iter().map(|difference| {
        let path = difference.path.to_string_lossy().into_owned();
        ChangedFile {
            old: difference.old.map(|entry| entry.id),
            new: difference.new.map(|entry| entry.id),
            has_fewer_lines: have_fewer_lines.get(&path) == Some(&true),
            path,
        }
    });
    Ok(files.collect())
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
    let listing = repository.run(&mut repository.git(&["ls-tree", "-r", "-z", "--name-only", tree]))?;
    let mut touched = Vec::new();
    for path in index::fields(&listing).map(index::as_path) {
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
