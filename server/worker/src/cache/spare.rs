//! A *spare* is a copy of an entry's files that control unpacks before a run asks for it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{panic, thread};

use anyhow::{Context, ensure};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::fchownat;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::CacheKind;
use zeroshot_snapshot::{HashedFiles, hash_files};

use super::walk::walk;
use super::{tree_at, unpack_entry};
use crate::file_times::ChangeTime;
use crate::folder::RunFolder;
use crate::process::User;

/// The hashes of the files that belong in the workspace, for the run's first checkpoint.
const HASHES: &str = "hashes";

/// Makes a spare of the entry in `folder`, as the new folder `to`.
pub fn unpack_spare(folder: &Path, kind: CacheKind, to: &Path) -> anyhow::Result<()> {
    unpack_entry(folder, to, None, &CancellationToken::new())?;
    let workspace = RunFolder::new(to.to_owned()).workspace();
    let mut hashes = Vec::new();
    if workspace.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        if kind == CacheKind::Checkout {
            date_now(to)?;
        }
        hashes = hash_files(&tree_at(&workspace, None))?;
    }
    let mut file = File::create_new(to.join(HASHES))?;
    Ok(file.write_all(&hashes)?)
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
    let unpacked_at = ChangeTime::at(unpacked_at)?;
    let hashes = fs::read(spare.join(HASHES))?;
    let mut linked = Vec::new();
    let mut level = vec![spare.to_owned()];
    while !level.is_empty() {
        let (first, second) = level.split_at(level.len() / 2);
        let halves = thread::scope(|scope| {
            let helper = thread::Builder::new().spawn_scoped(scope, || adopt_children(first, unpacked_at, owner))?;
            let own = adopt_children(second, unpacked_at, owner);
            anyhow::Ok([own?, helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?])
        })?;
        level.clear();
        for half in halves {
            level.extend(half.folders);
            linked.extend(half.linked);
        }
    }
    for path in linked {
        lchown(&path, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
    }
    HashedFiles::unchanged_until_now(&hashes)
}

#[derive(Default)]
struct Children {
    folders: Vec<PathBuf>,
    /// Files with several names. They are given away last, or they would look changed under their other names.
    linked: Vec<PathBuf>,
}

fn adopt_children(folders: &[PathBuf], unpacked_at: ChangeTime, owner: Option<User>) -> anyhow::Result<Children> {
    let mut children = Children::default();
    for path in folders {
        let cannot_list = || format!("cannot list {}", path.display());
        let folder = File::open(path).with_context(cannot_list)?;
        for entry in fs::read_dir(path).with_context(cannot_list)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            ensure!(ChangeTime::of(&metadata) <= unpacked_at, "{} has changed", entry.path().display());
            if metadata.is_dir() {
                children.folders.push(entry.path());
            }
            let Some(User { uid, gid }) = owner else { continue };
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
