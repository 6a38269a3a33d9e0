//! Lets Git go on when one of its own files, such as a `.gitignore`, is a named pipe. Git would wait for a writer for
//! ever. It gets a writer that writes nothing, so the pipe counts as an empty file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;

/// The search reads the whole workspace, so it is only for a differ that is slow to end.
const FIRST_SEARCH_AFTER: Duration = Duration::from_secs(1);
const SEARCH_INTERVAL: Duration = Duration::from_secs(10);
const OPEN_INTERVAL: Duration = Duration::from_millis(10);

const GIT_FILES: [&str; 5] = [".git", ".gitignore", ".gitattributes", ".gitmodules", ".lfsconfig"];

/// Opens such pipes below the current folder for as long as the process lives.
pub fn release_readers() -> io::Result<()> {
    let releasing = thread::Builder::new().spawn(|| {
        thread::sleep(FIRST_SEARCH_AFTER);
        loop {
            let pipes = find();
            let found_at = Instant::now();
            while found_at.elapsed() < SEARCH_INTERVAL {
                for pipe in &pipes {
                    // This fails unless a reader is waiting.
                    let _ = File::options().write(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(pipe);
                }
                thread::sleep(OPEN_INTERVAL);
            }
        }
    });
    releasing.map(drop)
}

fn find() -> Vec<PathBuf> {
    let mut pipes = Vec::new();
    let mut folders = vec![PathBuf::from(".")];
    while let Some(folder) = folders.pop() {
        // Git cannot open what we cannot list either, or it has gone.
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(kind) = entry.file_type() else { continue };
            if kind.is_dir() {
                folders.push(entry.path());
            } else if !kind.is_file() && is_git_pipe(&entry.path()) {
                pipes.push(entry.path());
            }
        }
    }
    pipes
}

fn is_git_pipe(path: &Path) -> bool {
    let is_git_file = path.iter().any(|name| GIT_FILES.iter().any(|own| name == *own));
    is_git_file && path.metadata().is_ok_and(|found| found.file_type().is_fifo())
}
