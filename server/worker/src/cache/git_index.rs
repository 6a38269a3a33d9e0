//! Tells a Git index that a copy of its files is unchanged. Git itself would read each of them to find that out.
//!
//! The format is in `gitformat-index(5)`.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

const SIGNATURE_AND_VERSION: &[u8] = b"DIRC\0\0\0\x02";
const HEADER_BYTES: usize = 12;
/// An entry starts with ten numbers of four bytes, from `stat`. An object's ID, flags and the path follow.
const STAT_BYTES: usize = 40;
const FLAGS_BYTES: usize = 2;
const ENTRY_ALIGNMENT: usize = 8;
const CUT_SHORT: &str = "it is cut short";

/// Records each file's present times, inode and owner. `id_bytes` is the length of the repository's object IDs.
pub fn mark_unchanged(repository: &Path, id_bytes: usize) -> anyhow::Result<()> {
    let path = repository.join(".git/index");
    let mut index = fs::read(&path)?;
    let checksum_start = index.len().checked_sub(id_bytes).context(CUT_SHORT)?;
    let (content, checksum) = index.split_at_mut(checksum_start);
    let (header, mut rest) = content.split_at_mut_checked(HEADER_BYTES).context(CUT_SHORT)?;
    let count = header.strip_prefix(SIGNATURE_AND_VERSION).context("its version is not 2")?;

    let name_start = STAT_BYTES + id_bytes + FLAGS_BYTES;
    for _ in 0..u32::from_be_bytes(count.try_into()?) {
        let name = rest.get(name_start..).and_then(|bytes| bytes.split(|byte| *byte == 0).next()).context(CUT_SHORT)?;
        let file = repository.join(OsStr::from_bytes(name)).symlink_metadata()?;
        let length = (name_start + name.len() + 1).next_multiple_of(ENTRY_ALIGNMENT);
        let entry = rest.split_off_mut(..length).context(CUT_SHORT)?;
        write_stat(entry, &file);
    }

    let algorithm = if id_bytes == SHA256.output_len() { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY };
    ensure!(algorithm.output_len() == id_bytes, "its hash function is unknown");
    checksum.copy_from_slice(digest(algorithm, content).as_ref());
    Ok(fs::write(path, index)?)
}

/// Git keeps the low 32 bits of each number. The mode stays, since it is the tracked one.
fn write_stat(entry: &mut [u8], file: &Metadata) {
    let numbers = [
        Some(file.ctime() as u32),
        Some(file.ctime_nsec() as u32),
        Some(file.mtime() as u32),
        Some(file.mtime_nsec() as u32),
        Some(file.dev() as u32),
        Some(file.ino() as u32),
        None,
        Some(file.uid()),
        Some(file.gid()),
        Some(file.len() as u32),
    ];
    for (field, number) in entry.as_chunks_mut().0.iter_mut().zip(numbers) {
        if let Some(number) = number {
            *field = number.to_be_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn git(repository: &Path, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(repository).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let done = shell.output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        String::from_utf8(done.stdout).unwrap()
    }

    #[test]
    fn git_takes_a_copy_for_unchanged_without_reading_it() {
        for (format, id_bytes) in [("sha1", 20), ("sha256", 32)] {
            let folder = tempfile::tempdir().unwrap();
            let copy = folder.path().join("copy");
            git(
                folder.path(),
                &format!(
                    "git init -q --object-format={format} original; cd original; mkdir é; ln -s nowhere link
                    for name in a ab abc abcd abcde abcdef abcdefg abcdefgh é/x; do echo $name >$name; done
                    chmod +x a; git add .; cp -r . ../copy"
                ),
            );
            assert_eq!(git(&copy, "git diff-files --name-only").lines().count(), 10);

            mark_unchanged(&copy, id_bytes).unwrap();

            assert_eq!(git(&copy, "git diff-files --name-only; git fsck --no-dangling"), "");
            assert_eq!(git(&copy, "echo more >>ab; git diff-files --name-only"), "ab\n");
        }
    }
}
