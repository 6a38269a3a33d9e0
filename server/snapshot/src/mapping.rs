//! Makes sure that a later write through a shared memory mapping is noticed.
//!
//! Linux dates such a write only if it makes a clean page dirty. So a file that someone may have mapped is flushed
//! before it is read. A file system in memory has no clean pages, and its files are compared by their digests.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc::{self, c_int, dev_t};
use nix::sys::statfs::{FsType, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, fstatfs};
use nix::unistd::syncfs;

use crate::stamp::Tick;

const RAMFS_MAGIC: FsType = FsType(0x8584_58F6_u32 as _);
/// From `fcntl.h`. The crate `libc` lacks it.
const F_SETSIG: c_int = 10;

/// How a write to a file will show.
#[derive(Clone, Copy, PartialEq)]
pub enum Tracking {
    /// In its times, if it is made from this tick on.
    Times(Tick),
    /// Maybe only in its contents.
    Contents,
    /// The file could not be flushed, so it must count as changed.
    None,
}

/// Caches what it learns of each file system, so each save needs a new tracker.
#[derive(Default)]
pub struct Tracker {
    types: HashMap<dev_t, FsType>,
    flushed: HashMap<dev_t, Tracking>,
}

impl Tracker {
    /// `tick` is from before the call, and the file's stamp must be taken after it.
    pub fn track(&mut self, file: &File, device: dev_t, tick: Tick) -> io::Result<Tracking> {
        let file_system = match self.types.get(&device) {
            Some(&known) => known,
            None => *self.types.entry(device).or_insert(fstatfs(file)?.filesystem_type()),
        };
        if keeps_no_clean_pages(file_system) {
            return Ok(Tracking::Contents);
        }
        let after_flush = |is_flushed| if is_flushed { Tracking::Times(tick) } else { Tracking::None };
        // A mapping holds the file beneath an overlay, where a lease does not see it.
        let has_writer = if file_system == OVERLAYFS_SUPER_MAGIC { None } else { has_writer(file) };
        Ok(match has_writer {
            Some(false) => Tracking::Times(tick),
            Some(true) => after_flush(file.sync_data().is_ok()),
            // One flush of the file system costs far less than one of each file.
            None => *self.flushed.entry(device).or_insert_with(|| after_flush(syncfs(file).is_ok())),
        })
    }
}

pub fn is_in_memory(file: &File) -> io::Result<bool> {
    Ok(keeps_no_clean_pages(fstatfs(file)?.filesystem_type()))
}

fn keeps_no_clean_pages(file_system: FsType) -> bool {
    file_system == TMPFS_MAGIC || file_system == RAMFS_MAGIC
}

/// Whether any process has the file open or mapped for writing, for then the kernel refuses a read lease.
/// `None` for another user's file and on a file system without leases.
pub fn has_writer(file: &File) -> Option<bool> {
    // A writer that comes during the lease has the kernel signal us. SIGIO would end this process; SIGURG is ignored.
    fcntl(file, F_SETSIG, libc::SIGURG).ok()?;
    match fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => fcntl(file, libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
        Err(Errno::EAGAIN) => Some(true),
        Err(_) => None,
    }
}

#[allow(unsafe_code, reason = "nix has no call for leases")]
fn fcntl(file: &File, command: c_int, argument: c_int) -> nix::Result<()> {
    // SAFETY: the descriptor is open, and both commands take a number, not a pointer.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }).map(drop)
}
