//! Reaches into a tree that its owner may be changing: with that user's rights, and never through a link.
//!
//! Every call names one child of a folder that is held by descriptor, so there is no path to redirect.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::{panic, thread};

use anyhow::{Result, ensure};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat, fstatat};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use crate::Tree;

/// Runs `work` with the file rights of the tree's owner. Threads that it starts inherit them.
pub fn as_owner<T: Send>(tree: &Tree, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let Some((uid, gid)) = tree.owner else { return work() };
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            // These calls report no failure, only the ID that was in force before them.
            setfsgid(gid);
            setfsuid(uid);
            ensure!(setfsgid(gid) == gid && setfsuid(uid) == uid, "cannot act as user {uid}, group {gid}");
            work()
        })?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

pub fn kind(stat: &FileStat) -> SFlag {
    SFlag::from_bits_truncate(stat.st_mode & SFlag::S_IFMT.bits())
}

fn open(folder: impl AsFd, name: &OsStr, flags: OFlag) -> nix::Result<OwnedFd> {
    let safe_flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    openat(folder, name, flags | safe_flags, Mode::S_IRUSR | Mode::S_IWUSR)
}

/// A device, and an inode's number on it.
pub type Inode = (nix::libc::dev_t, nix::libc::ino_t);

/// An `O_PATH` descriptor of one inode. Opening it needs no permission on the inode itself.
pub struct Handle {
    fd: OwnedFd,
    /// From before any temporary mode was set.
    pub stat: FileStat,
    temporary_mode: Option<u32>,
}

impl Handle {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { stat: fstat(&fd)?, fd, temporary_mode: None })
    }

    pub fn root(tree: &Tree) -> io::Result<Self> {
        // A final slash would make the kernel follow a link.
        let path: PathBuf = tree.path.components().collect();
        Self::enter(AT_FDCWD, path.as_os_str())
    }

    pub fn folder(&self, name: &OsStr) -> io::Result<Self> {
        Self::enter(self, name)
    }

    /// `None` unless `..` still leads to the folder from which this folder was entered.
    pub fn parent(&self, expected: Inode) -> Option<Self> {
        let parent = Self::new(open(self, "..".as_ref(), OFlag::O_PATH | OFlag::O_DIRECTORY).ok()?).ok()?;
        (parent.inode() == expected).then(|| parent.made_readable())
    }

    pub fn inode(&self) -> Inode {
        (self.stat.st_dev, self.stat.st_ino)
    }

    fn enter(parent: impl AsFd, name: &OsStr) -> io::Result<Self> {
        Ok(Self::new(open(parent, name, OFlag::O_PATH | OFlag::O_DIRECTORY)?)?.made_readable())
    }

    fn made_readable(mut self) -> Self {
        if self.stat.st_mode & 0o500 != 0o500 && self.open(".".as_ref(), OFlag::O_RDONLY).is_err() {
            // Another user's folder stays unreadable, which the next call on it reports.
            let _ = self.add_temporary_rights(0o500);
        }
        self
    }

    /// Adds to the mode until the handle is dropped.
    fn add_temporary_rights(&mut self, rights: u32) -> io::Result<()> {
        let mode = self.stat.st_mode | rights;
        self.set_mode(mode)?;
        self.temporary_mode = Some(mode);
        Ok(())
    }

    fn set_mode(&self, mode: u32) -> io::Result<()> {
        fs::set_permissions(self.proc_path(), Permissions::from_mode(mode & 0o7777))
    }

    /// A path to the inode that is held. `fchmod` refuses an `O_PATH` descriptor.
    fn proc_path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn stat_child(&self, name: &OsStr) -> io::Result<FileStat> {
        Ok(fstatat(self, name, AtFlags::AT_SYMLINK_NOFOLLOW)?)
    }

    pub fn open(&self, name: &OsStr, flags: OFlag) -> io::Result<File> {
        Ok(open(self, name, flags)?.into())
    }

    /// Opens a file whose owner has denied itself the right to read it. Its ctime changes.
    pub fn open_unreadable(&self, name: &OsStr) -> io::Result<File> {
        let mut file = Self::new(open(self, name, OFlag::O_PATH)?)?;
        if kind(&file.stat) != SFlag::S_IFREG || file.add_temporary_rights(0o400).is_err() {
            return Err(Errno::EACCES.into());
        }
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        Ok(nix::fcntl::open(file.proc_path().as_str(), flags, Mode::empty())?.into())
    }

    pub fn names(&self) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
        let listing = Dir::from_fd(open(self, ".".as_ref(), OFlag::O_RDONLY | OFlag::O_DIRECTORY)?)?;
        let names = listing.into_iter().map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).into()));
        Ok(names.filter(|name| !matches!(name, Ok(name) if name == "." || name == "..")))
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // A mode that the owner has set meanwhile stays.
        if self.temporary_mode.is_some_and(|temporary| fstat(&self.fd).is_ok_and(|now| now.st_mode == temporary)) {
            let _ = self.set_mode(self.stat.st_mode);
        }
    }
}
