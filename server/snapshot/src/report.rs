//! What the caller is told: how far the work is, and what it left out.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;

use crate::path::TreePath;

const MAX_SKIPS: usize = 20;

/// What has been stored or restored so far. Both are 0 while a save looks for changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
}

/// Called often, from any thread, and maybe with the file rights of the tree's owner.
/// `Break` abandons the work with an error.
pub type ProgressCallback<'a> = &'a (dyn Fn(Progress) -> ControlFlow<()> + Sync);

pub struct Meter<'a> {
    on_progress: ProgressCallback<'a>,
    files: AtomicU64,
    bytes: AtomicU64,
}

impl<'a> Meter<'a> {
    pub fn new(on_progress: ProgressCallback<'a>) -> Self {
        Self { on_progress, files: AtomicU64::new(0), bytes: AtomicU64::new(0) }
    }

    pub fn silent() -> Self {
        Self::new(&|_| ControlFlow::Continue(()))
    }

    /// Calls the callback, and fails if it asks to stop.
    pub fn report_progress(&self) -> Result<()> {
        let progress = Progress { files: self.files.load(Relaxed), bytes: self.bytes.load(Relaxed) };
        ensure!((self.on_progress)(progress).is_continue(), "the work was abandoned");
        Ok(())
    }

    pub fn count_file(&self) -> Result<()> {
        self.files.fetch_add(1, Relaxed);
        self.report_progress()
    }

    pub fn count_bytes(&self, bytes: usize) -> Result<()> {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.report_progress()
    }
}

/// The first few paths that a save left out, and the number of the rest.
#[derive(Default)]
pub struct Skips {
    named: Mutex<Vec<String>>,
    unnamed: AtomicU64,
}

impl Skips {
    /// Fails if the fault is this process's and not the file's: a snapshot must not lose files under load.
    pub fn add(&self, path: &TreePath, error: io::Error) -> Result<()> {
        if let Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) = error.raw_os_error().map(Errno::from_raw) {
            return Err(error).with_context(|| format!("cannot read {path}"));
        }
        let mut named = self.named.lock().unwrap_or_else(PoisonError::into_inner);
        if named.len() < MAX_SKIPS {
            named.push(format!("{path}: {error}"));
        } else {
            self.unnamed.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    pub fn into_lines(self) -> Vec<String> {
        let mut lines = self.named.into_inner().unwrap_or_else(PoisonError::into_inner);
        lines.sort();
        let unnamed = self.unnamed.into_inner();
        if unnamed > 0 {
            lines.push(format!("and {unnamed} more"));
        }
        lines
    }
}
