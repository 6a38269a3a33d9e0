//! A small file system that a test may fill.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::machine::{public_folder, skip_test};
use super::process::{Process, stdout_of};

const SIZE_MIB: u64 = 128;

/// Create it before the server that uses it, so that it is unmounted after that has stopped.
pub struct SmallDisk(TempDir);

impl SmallDisk {
    /// `None` where the test is skipped.
    pub fn mount() -> Option<Self> {
        let folder = public_folder();
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", &format!("size={SIZE_MIB}m,mode=755"), "tmpfs"]).arg(folder.path());
        if !mount.output().is_ok_and(|output| output.status.success()) {
            skip_test("root, and the right to mount a tmpfs");
            return None;
        }
        Some(Self(folder))
    }

    pub fn storage(&self) -> PathBuf {
        self.0.path().join("storage")
    }

    /// Takes whatever space is left.
    pub fn fill(&self) {
        let mut filler = File::options().append(true).create(true).open(self.filler()).unwrap();
        let copied = io::copy(&mut io::repeat(1).take(SIZE_MIB << 21), &mut filler);
        assert_eq!(copied.unwrap_err().kind(), ErrorKind::StorageFull);
    }

    /// Leaves so much free, and no more.
    pub fn fill_but_for(&self, free_mib: u64) {
        self.fill();
        let filler = File::options().write(true).open(self.filler()).unwrap();
        filler.set_len(filler.metadata().unwrap().len() - (free_mib << 20)).unwrap();
    }

    pub fn make_room(&self) {
        fs::remove_file(self.filler()).unwrap();
    }

    /// Mounts the disk over `folder`, as `worker` sees it, for as long as `work` takes.
    pub fn in_place_of<T>(&self, folder: &Path, worker: &Process, work: impl FnOnce() -> T) -> T {
        let namespace = ["--namespace", &worker.pid.to_string()];
        stdout_of(Command::new("mount").args(namespace).arg("--bind").arg(self.0.path()).arg(folder));
        let outcome = work();
        stdout_of(Command::new("umount").args(namespace).arg("--lazy").arg(folder));
        outcome
    }

    fn filler(&self) -> PathBuf {
        self.0.path().join("filler")
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).output();
    }
}
