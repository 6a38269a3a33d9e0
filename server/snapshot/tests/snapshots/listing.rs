//! Describes a tree with the standard library alone, so that it shares no mistake with the crate.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::support::{as_admin, chmod, is_root};

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Folder,
    File { size: u64, hash: u64 },
    Symlink(std::ffi::OsString),
    Fifo,
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub kind: Kind,
    pub mode: u32,
    pub mtime: (i64, i64),
    pub owner: (u32, u32),
    /// The first path that has this inode.
    pub first_link: PathBuf,
}

pub type Listing = BTreeMap<PathBuf, Entry>;

pub fn list(root: &Path) -> Listing {
    let mut listing = Listing::new();
    as_admin(|| add(root, Path::new(""), &mut listing, &mut HashMap::new()));
    listing
}

#[track_caller]
pub fn assert_same(actual: &Listing, expected: &Listing) {
    for path in actual.keys().chain(expected.keys()).collect::<BTreeSet<_>>() {
        assert_eq!(actual.get(path), expected.get(path), "{path:?}");
    }
}

/// A short path to an open folder, however deep that is.
pub fn alias(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

fn add(place: &Path, path: &Path, listing: &mut Listing, inodes: &mut HashMap<u64, PathBuf>) {
    let status = place.symlink_metadata().unwrap();
    let kind = match status.file_type() {
        kind if kind.is_dir() => readable(place, &status, 0o500, || {
            let folder = File::open(place).unwrap();
            let names = fs::read_dir(place).unwrap().map(|entry| entry.unwrap().file_name());
            for name in names.collect::<BTreeSet<_>>() {
                add(&alias(&folder).join(&name), &path.join(name), listing, inodes);
            }
            Kind::Folder
        }),
        kind if kind.is_file() => readable(place, &status, 0o400, || {
            let mut hasher = DefaultHasher::new();
            hasher.write(&fs::read(place).unwrap());
            Kind::File { size: status.len(), hash: hasher.finish() }
        }),
        kind if kind.is_symlink() => Kind::Symlink(place.read_link().unwrap().into()),
        kind if kind.is_fifo() => Kind::Fifo,
        _ => Kind::Other,
    };
    let entry = Entry {
        kind,
        mode: status.mode() & 0o7777,
        mtime: (status.mtime(), status.mtime_nsec()),
        owner: (status.uid(), status.gid()),
        first_link: inodes.entry(status.ino()).or_insert_with(|| path.into()).clone(),
    };
    listing.insert(path.into(), entry);
}

fn readable(place: &Path, status: &Metadata, rights: u32, read: impl FnOnce() -> Kind) -> Kind {
    if is_root() || status.mode() & rights == rights {
        return read();
    }
    chmod(place, status.mode() | rights);
    let kind = read();
    chmod(place, status.mode());
    kind
}
