//! Puts a repository's files, index and `HEAD` back as they were when it was staged. Ignored files stay as they are.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Context;

use super::index::{self, Difference, Entry, Updates};
use super::repository::Repository;
use super::settings::Filters;
use super::size::MAX_TREE_BYTES;
use super::{Staged, staging};
use crate::folder::remove_trees;

/// A `.gitignore` that is put back can uncover another.
const MAX_PASSES: u32 = 4;

/// Returns the names of what differed.
pub fn roll_back(
    repository: &Repository,
    mut now: Staged,
    earlier: &Staged,
    since: Option<SystemTime>,
) -> anyhow::Result<Vec<String>> {
    let mut undone = Vec::new();
    if now.parents != earlier.parents {
        restore_parents(repository, &earlier.parents)?;
        undone.push(repository.name(Path::new("HEAD")));
    }
    for _ in 0..MAX_PASSES {
        let mut differences = repository.differences(&now.tree, &earlier.tree)?;
        // The tree lacks the content of the files that were left out, so the copy on disk is the only one.
        differences.retain(|difference| !earlier.left_out.contains(difference.path.to_string_lossy().as_ref()));
        // Rules go first, or the files that they ignored would be removed as new ones.
        let is_rule = |difference: &Difference| index::is_named(&difference.path, ".gitignore");
        let has_rules = differences.iter().any(is_rule);
        if has_rules {
            differences.retain(is_rule);
        }
        restore_files(repository, &earlier.tree, &differences, since)?;
        undone.extend(differences.iter().map(|difference| repository.name(&difference.path)));
        if !has_rules {
            for folder in now.inner.difference(&earlier.inner).map(Path::new) {
                remove_repository(repository, &earlier.tree, folder)?;
                undone.push(repository.name(folder));
            }
            break;
        }
        now = staging::stage(repository, Some(earlier), MAX_TREE_BYTES)?.staged;
    }
    undone.sort();
    undone.dedup();
    Ok(undone)
}

fn restore_parents(repository: &Repository, parents: &[String]) -> anyhow::Result<()> {
    let Some((head, merging)) = parents.split_first() else { return Ok(()) };
    if repository.parents().first() != Some(head) {
        repository.run(&mut repository.their_git(&["update-ref", "--no-deref", "HEAD", head]))?;
    }
    let file = repository.theirs.join("MERGE_HEAD");
    let _ = fs::remove_file(&file);
    if !merging.is_empty() {
        fs::write(&file, merging.join("\n") + "\n")?;
    }
    Ok(())
}

fn restore_files(
    repository: &Repository,
    tree: &str,
    differences: &[Difference],
    since: Option<SystemTime>,
) -> anyhow::Result<()> {
    let is_file = |entry: &Option<Entry>| entry.as_ref().is_some_and(|entry| !entry.is_gitlink());
    let added = differences.iter().filter(|difference| is_file(&difference.old) && difference.new.is_none());
    let added = Vec::from_iter(added.map(|difference| difference.path.as_path()));
    // An ignored file that was added by force was there before, and only leaves the index.
    let ignored = repository.ignored(&added)?;
    for path in added.into_iter().filter(|path| !ignored.iter().any(|(ignored, _)| ignored == path)) {
        remove(&repository.files, path, since).with_context(|| format!("cannot remove {}", repository.name(path)))?;
    }

    let wanted = Vec::from_iter(differences.iter().filter(|difference| difference.new.is_some()));
    if !wanted.is_empty() {
        repository.load_temporary_index(tree)?;
        let mut checkout =
            repository.git_on_temporary_index(Filters::Smudge, &["checkout-index", "--force", "-z", "--stdin"]);
        checkout.env("GIT_LFS_SKIP_DOWNLOAD_ERRORS", "1");
        repository
            .run_with_retries(&mut checkout, &index::path_list(wanted.iter().map(|difference| &difference.path)))?;
    }
    let updates =
        Updates::from_iter(differences.iter().map(|difference| (difference.path.clone(), difference.new.clone())));
    repository.update_index(repository.their_git(&[]), &updates)
}

/// Removes a repository that was made in `folder`, and the folder too unless `tree` has files there.
fn remove_repository(repository: &Repository, tree: &str, folder: &Path) -> anyhow::Result<()> {
    let mut list = repository.git(&["--literal-pathspecs", "ls-tree", tree, "--"]);
    let has_files = !repository.run(list.arg(folder))?.is_empty();
    let folder = repository.files.join(folder);
    Ok(remove_trees([if has_files { folder.join(".git") } else { folder }])?)
}

/// Also removes the folders that this leaves empty, as Git does, unless they were made before `since`.
fn remove(root: &Path, path: &Path, since: Option<SystemTime>) -> std::io::Result<()> {
    let file = root.join(path);
    match (fs::remove_file(&file), file.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::PermissionDenied => {
            fs::set_permissions(folder, PermissionsExt::from_mode(folder.metadata()?.permissions().mode() | 0o700))?;
            fs::remove_file(&file)?;
        }
        (Err(error), _) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    for folder in path.ancestors().skip(1).filter(|folder| *folder != Path::new("")).map(|folder| root.join(folder)) {
        let made_at = folder.metadata().and_then(|folder| folder.created()).ok();
        let is_older = made_at.is_some() && made_at < since;
        if is_older || fs::remove_dir(folder).is_err() {
            break;
        }
    }
    Ok(())
}
