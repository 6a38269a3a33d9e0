//! Finds the files that Git would call changed though nobody has touched them.
//!
//! Git turns a file back into a blob by today's attributes and filters, which need not undo what the checkout did: a
//! file was committed before its `eol` or LFS rule, a rule has been edited since, or a filter encrypts with a nonce.
//! So a file keeps its blob if it still has the bytes that a checkout of that blob gives.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::Staged;
use super::index::{self, Entry};
use super::repository::{Repository, resolve};
use super::settings::Filters;
use crate::lfs::{MAX_POINTER_BYTES, Pointer};
use crate::memory_file;

/// The commit that delivery last merged into the workspace.
pub const MERGED: &str = "refs/zeroshot/merged";

/// Returns the entry of each of `paths` that is untouched.
pub fn find(
    repository: &Repository,
    paths: &[&Path],
    parents: &[String],
    earlier: Option<&Staged>,
) -> anyhow::Result<BTreeMap<PathBuf, Entry>> {
    // The base comes before `HEAD`, since an agent's `git add` may have committed just such a false change.
    let mut origins = Vec::from_iter(resolve(&repository.theirs, MERGED));
    for origin in [Some(&repository.base), earlier.map(|staged| &staged.tree), parents.first()].into_iter().flatten() {
        if !origins.contains(origin) {
            origins.push(origin.clone());
        }
    }

    let mut blobs = BTreeMap::new();
    let mut open = Vec::from_iter(paths.iter().copied().filter(|path| !repository.files.join(path).is_symlink()));
    for path in &open {
        if let Some(blob) = repository.filtered.blob_of(&repository.files, path) {
            blobs.insert(path.to_path_buf(), blob.to_owned());
        }
    }
    for origin in origins {
        open.retain(|path| !blobs.contains_key(*path));
        // An agent may have removed any commit but the base.
        if open.is_empty() || repository.load_temporary_index(&origin).is_err() {
            continue;
        }
        blobs.extend(matching_checkout(repository, Filters::None, &open)?);
        if repository.settings.has_filters() {
            open.retain(|path| !blobs.contains_key(*path));
            blobs.extend(matching_checkout(repository, Filters::Smudge, &open)?);
        }
    }
    let entries = blobs.into_iter().map(|(path, id)| {
        let entry = Entry { mode: mode_of(&repository.files.join(&path)).to_owned(), id };
        (path, entry)
    });
    Ok(entries.collect())
}

/// Checks `paths` out of the temporary index into a folder of ours, and returns the blobs of those that match the disk.
pub fn matching_checkout(
    repository: &Repository,
    filters: Filters,
    paths: &[&Path],
) -> anyhow::Result<BTreeMap<PathBuf, String>> {
    let origin = index::parse(&repository.run(&mut repository.git_on_temporary_index(Filters::None, &index::LIST))?);
    let mut known = Vec::from_iter(paths.iter().filter_map(|path| Some((*path, &origin.get(*path)?.0))));
    known.retain(|(_, entry)| entry.is_regular_file());
    if known.is_empty() {
        return Ok(BTreeMap::new());
    }

    let folder = repository.ours.join("checkout");
    fs::create_dir(&folder)?;
    let mut checkout = repository.git_on_temporary_index(filters, &["checkout-index", "-z", "--stdin"]);
    checkout.current_dir(&folder).env("GIT_WORK_TREE", &folder).env("GIT_LFS_SKIP_SMUDGE", "1");
    checkout.stdin(memory_file::holding(&index::path_list(known.iter().map(|(path, _)| path)))?);
    if filters == Filters::None {
        repository.run(&mut checkout)?;
    } else {
        // A file whose filter fails has no copy, and so no match.
        repository.attempt(&mut checkout)?;
    }
    known.retain(|(path, _)| has_content_of(&repository.files.join(path), &folder.join(path)).unwrap_or(false));
    fs::remove_dir_all(&folder)?;
    Ok(known.into_iter().map(|(path, entry)| (path.to_owned(), entry.id.clone())).collect())
}

/// Whether `file` has the bytes of `original`, or those that it points to.
fn has_content_of(file: &Path, original: &Path) -> io::Result<bool> {
    let size = original.metadata()?.len();
    if size == file.metadata()?.len() && sha256_of(file)? == sha256_of(original)? {
        return Ok(true);
    }
    if size > MAX_POINTER_BYTES {
        return Ok(false);
    }
    match Pointer::parse(&fs::read(original)?) {
        Some(pointer) => Ok(pointer.id == sha256_of(file)?),
        None => Ok(false),
    }
}

/// The SHA-256 of a file, in hex.
pub fn sha256_of(path: &Path) -> io::Result<String> {
    crate::digest::sha256_of(File::open(path)?)
}

fn mode_of(file: &Path) -> &'static str {
    let is_executable = file.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o100 != 0);
    if is_executable { "100755" } else { "100644" }
}
