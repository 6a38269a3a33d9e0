//! How large a change may be. Git reads every byte of a file, the holes of a sparse one included.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::ensure;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

use super::Staged;

/// `git apply` takes no more.
pub const MAX_PATCH_BYTES: u64 = 1 << 30;
/// About what Git can store within the differ's time limit.
pub const MAX_TREE_BYTES: u64 = 16 << 30;

/// One sample is read for each so many bytes of a change, so a smaller change has none.
const SAMPLE_SPACING: u64 = 8 << 20;
const SAMPLE_BYTES: usize = 32 << 10;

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

/// Whether nearly all the bytes of these files are compressed already, as those of archives, media and models are.
pub fn are_incompressible(root: &Path, paths: &[&Path]) -> bool {
    let mut sampled = 0;
    let mut compressed = 0;
    let mut next_offset = SAMPLE_SPACING;
    for path in paths {
        let size = of_file(root, path);
        while next_offset < size {
            let mut sample = vec![0; SAMPLE_BYTES];
            // A service may have put a link or a named pipe in the file's place.
            let file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(root.join(path));
            let length = file.and_then(|file| file.read_at(&mut sample, next_offset)).unwrap_or(0);
            sampled += length;
            compressed += zstd::bulk::compress(&sample[..length], 1).map_or(0, |bytes| bytes.len());
            next_offset += SAMPLE_SPACING;
        }
        next_offset -= size;
    }
    sampled > 0 && compressed * 100 > sampled * 97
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

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn only_a_large_change_that_is_nearly_all_noise_is_incompressible() {
        let folder = tempfile::tempdir().unwrap();
        for (name, source, mib) in
            [("small", "/dev/urandom", 1), ("noise", "/dev/urandom", 17), ("zeros", "/dev/zero", 17)]
        {
            let mut file = File::create(folder.path().join(name)).unwrap();
            std::io::copy(&mut File::open(source).unwrap().take(mib << 20), &mut file).unwrap();
        }
        let judge = |names: &[&str]| are_incompressible(folder.path(), &Vec::from_iter(names.iter().map(Path::new)));

        assert!(judge(&["small", "noise", "missing"]));
        assert!(!judge(&["small"]) && !judge(&["zeros"]) && !judge(&["noise", "zeros"]));
    }
}
