//! How large a change may be. Git reads every byte of a file, the holes of a sparse one included.

use std::path::Path;

use anyhow::ensure;

use super::Staged;

/// `git apply` takes no more.
pub const MAX_PATCH_BYTES: u64 = 1 << 30;
/// About what Git can store within the differ's time limit.
pub const MAX_TREE_BYTES: u64 = 16 << 30;

/// A missing file has the size 0.
pub fn of_file(root: &Path, path: &Path) -> u64 {
    root.join(path).symlink_metadata().map_or(0, |found| found.len())
}

/// Takes the largest files out of `paths` until the rest have at most `max_bytes`. Returns the size of all files, and
/// the paths that it took out.
pub fn take_out_largest<'a>(root: &Path, paths: &mut Vec<&'a Path>, max_bytes: u64) -> (u64, Vec<&'a Path>) {
    let mut files = Vec::from_iter(paths.iter().map(|path| (of_file(root, path), *path)));
    files.sort();
    let mut total: u64 = 0;
    let mut too_large = Vec::new();
    for (size, path) in files {
        total = total.saturating_add(size);
        if total > max_bytes {
            too_large.push(path);
        }
    }
    too_large.sort();
    paths.retain(|path| too_large.binary_search(path).is_err());
    (total, too_large)
}

pub fn check_fits_a_patch(staged: &Staged) -> anyhow::Result<()> {
    ensure!(
        staged.bytes <= MAX_PATCH_BYTES,
        "the change is too large for a patch: its files have {} MiB, and the limit is {} MiB",
        staged.bytes >> 20,
        MAX_PATCH_BYTES >> 20
    );
    Ok(())
}
