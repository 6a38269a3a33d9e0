//! Prints a tree as a patch for `git apply`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::index::{self, Entry, Updates};
use super::repository::{Repository, git_in, read_small};
use super::settings::Filters;
use crate::lfs::Pointer;

pub fn print(repository: &Repository, tree: &str, output: &File) -> anyhow::Result<()> {
    let tree = with_lfs_content(repository, tree)?;
    let prefix = |flag: &str| OsString::from(Path::new(flag).join(&repository.place).join(""));
    let mut diff = repository.git(&["diff-tree", "--binary", "--patch", "--ignore-submodules=none"]);
    diff.args([prefix("--src-prefix=a"), prefix("--dst-prefix=b")]).args([&repository.base, &tree]);
    // With an index, Git would read a blob's file in its place, which may be changing or decrypted.
    diff.env("GIT_INDEX_FILE", repository.ours.join("no-index"));
    repository.run(diff.stdout(output.try_clone()?)).map(drop)
}

/// A pointer to an LFS object that no server has would be of no use, so changed files go in whole.
fn with_lfs_content(repository: &Repository, tree: &str) -> anyhow::Result<String> {
    let stores = [&repository.ours, &repository.theirs];
    if !stores.iter().any(|store| store.join("lfs").is_dir()) {
        return Ok(tree.to_owned());
    }
    repository.load_temporary_index(tree)?;
    let spare = |arguments: &[&str]| repository.git_on_temporary_index(Filters::None, arguments);
    let changed = ["diff-index", "-z", "--cached", &repository.base, "--", ":(attr:filter=lfs)"];
    let mut updates = Updates::new();
    for difference in index::parse_differences(&repository.run(&mut spare(&changed))?) {
        let Some(Entry { mode, id }) = difference.new.filter(Entry::is_regular_file) else { continue };
        let Some(pointer) = Pointer::parse(&repository.run(&mut spare(&["cat-file", "blob", &id]))?) else { continue };
        // An object that a merge brought may never have been fetched.
        if let Some(object) = stores.iter().map(|store| store.join(pointer.object_path())).find(|file| file.is_file()) {
            let id = repository.line(spare(&["hash-object", "-w", "--no-filters"]).arg(object))?;
            updates.insert(difference.path, Some(Entry { mode, id }));
        }
    }
    repository.update_index(spare(&[]), &updates)?;
    repository.line(&mut spare(&["write-tree"]))
}

/// Warns of work that the patch lacks: an open merge, other branches and the stash.
pub fn warn_of_other_work(repository: &Repository) {
    let git_folder = &repository.theirs;
    let has = |name: &str| git_folder.join(name).exists();
    if has("MERGE_HEAD") {
        eprintln!("a merge is unfinished, so there may be conflict markers");
    }
    let has_no_branch = fs::read_dir(git_folder.join("refs/heads")).is_ok_and(|mut heads| heads.next().is_none());
    let packed = read_small(&git_folder.join("packed-refs")).unwrap_or_default();
    if has_no_branch && !has("refs/stash") && !packed.contains(" refs/heads/") && !packed.contains(" refs/stash") {
        return;
    }
    let notice = "--format=%(refname) is not checked out, so its commits are only in the archive";
    let mut unmerged = git_in(git_folder, &["for-each-ref", "--no-merged=HEAD", notice, "refs/heads", "refs/stash"]);
    // The patch does not depend on the state of their references.
    let _ = unmerged.stdout(io::stderr()).output();
}
