//! A *spare* is a copy of an entry's files that control unpacks before a run asks for it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::fchownat;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::CacheKind;
use zeroshot_snapshot::{HashedFiles, hash_files, in_halves};

use super::walk::walk;
use super::{go_on, tree_at, unpack_entry};
use crate::file_times::ChangeTime;
use crate::folder::RunFolder;
use crate::process::User;

/// The hashes of the files that belong in the workspace, for the run's first checkpoint.
const HASHES: &str = "hashes";

/// Makes a spare of the entry in `folder`, as the new folder `to`. What it holds is for `owner`, who cannot enter it yet.
pub fn unpack_spare(
    folder: &Path,
    kind: CacheKind,
    to: &Path,
    owner: Option<User>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    unpack_entry(folder, to, None, stop)?;
    let workspace = RunFolder::new(to.to_owned()).workspace();
    let mut hashes = Vec::new();
    if workspace.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        if kind == CacheKind::Checkout {
            date_now(to)?;
        }
        hashes = hash_files(&tree_at(&workspace, None), &|_| go_on(stop))?;
    }
    let mut file = File::create_new(to.join(HASHES))?;
    file.write_all(&hashes)?;
    give_away(to, owner, None)
}

/// Sources must be newer than what an install has built, as those of a new checkout are. A folder comes before its files.
fn date_now(tree: &Path) -> anyhow::Result<()> {
    walk(tree, |path, _| {
        utimensat(AT_FDCWD, path, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW, UtimensatFlags::NoFollowSymlink)?;
        Ok(true)
    })
}

/// Gives what the spare holds to `owner`. It fails if anything in it has changed since it was unpacked.
pub fn adopt(spare: &Path, unpacked_at: SystemTime, owner: Option<User>) -> anyhow::Result<HashedFiles> {
    let hashes = fs::read(spare.join(HASHES))?;
    give_away(spare, owner, Some(ChangeTime::at(unpacked_at)?))?;
    HashedFiles::unchanged_until_now(&hashes)
}

/// Gives `owner` all that is below `root`. It fails on anything that has changed since `unchanged_since`.
fn give_away(root: &Path, owner: Option<User>, unchanged_since: Option<ChangeTime>) -> anyhow::Result<()> {
    let mut linked = Vec::new();
    let mut level = vec![root.to_owned()];
    while !level.is_empty() {
        let halves = in_halves(&level, |folders| give_children_away(folders, owner, unchanged_since))?;
        level.clear();
        for half in halves {
            level.extend(half.folders);
            linked.extend(half.linked);
        }
    }
    for path in linked {
        lchown(&path, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
    }
    Ok(())
}

#[derive(Default)]
struct Children {
    folders: Vec<PathBuf>,
    /// Files with several names. They are given away last, or they would look changed under their other names.
    linked: Vec<PathBuf>,
}

fn give_children_away(
    folders: &[PathBuf],
    owner: Option<User>,
    unchanged_since: Option<ChangeTime>,
) -> anyhow::Result<Children> {
    let mut children = Children::default();
    for path in folders {
        let cannot_list = || format!("cannot list {}", path.display());
        let folder = File::open(path).with_context(cannot_list)?;
        for entry in fs::read_dir(path).with_context(cannot_list)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            let has_changed = unchanged_since.is_some_and(|time| ChangeTime::of(&metadata) > time);
            ensure!(!has_changed, "{} has changed", entry.path().display());
            if metadata.is_dir() {
                children.folders.push(entry.path());
            }
            let new_owner = owner.filter(|owner| (owner.uid, owner.gid) != (metadata.uid(), metadata.gid()));
            let Some(User { uid, gid }) = new_owner else { continue };
            if !metadata.is_dir() && metadata.nlink() > 1 {
                children.linked.push(entry.path());
            } else {
                fchownat(
                    &folder,
                    &*entry.file_name(),
                    Some(uid.into()),
                    Some(gid.into()),
                    AtFlags::AT_SYMLINK_NOFOLLOW,
                )?;
            }
        }
    }
    Ok(children)
}
