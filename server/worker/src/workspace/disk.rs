//! Keeps a run, and the saving of its work, from taking the last room on a disk that other runs share.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{MinFree, RequestError};

use crate::process::orphans::descendants;
use crate::run::{Run, blocking};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(25);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// The next check comes before a writer of this speed could use up what is free above the minimum.
const FASTEST_BYTES_PER_MILLISECOND: u64 = 4 << 20;

/// Returns, with the cause, when the run's own programs are filling the disk.
pub async fn until_run_fills_it(run: &Run, min_free: MinFree) -> String {
    let folder = &run.folder;
    // What the run wrote while the disk had room does not count against it.
    let mut last_had_room = SystemTime::now();
    let mut baseline = None;
    let mut last_free = u64::MAX;
    let mut last_taken = 0;
    loop {
        let now = SystemTime::now();
        let mut free = free_bytes_for(folder.path()).await;
        if free >= min_free.0 {
            last_had_room = now;
            baseline = None;
            last_taken = 0;
        } else if free < last_free {
            let usage = usage_of(run, last_had_room).await;
            let taken = usage.total.saturating_sub(*baseline.get_or_insert(usage.total - usage.in_new_files));
            free = free_bytes_for(folder.path()).await;
            // A run that has stopped growing is not ended for what another run writes.
            if taken > last_taken && min_free.is_violated(taken, free) {
                return format!(
                    "The run was filling the disk: it had just written {} MiB or more, and {} MiB of disk space were \
                     left for the other runs (--min-free-mib)",
                    taken >> 20,
                    free >> 20
                );
            }
            last_taken = taken;
        }
        last_free = free;
        sleep(interval(min_free, free)).await;
    }
}

#[derive(Clone, Copy)]
pub enum Writes {
    OnlyTheFile,
    MoreFiles,
}

/// Runs `work`, which writes `file`, and cancels `stop` if that takes too much of the disk. What other runs write
/// meanwhile does not count against work that writes nothing else.
pub async fn within_limit<T>(
    file: &Path,
    min_free: MinFree,
    writes: Writes,
    stop: &CancellationToken,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let free_at_start = free_bytes_for(file).await;
    let violation = async {
        let mut free = free_at_start;
        let mut written = 0;
        while !min_free.is_violated(written, free) {
            sleep(interval(min_free, free)).await;
            free = free_bytes_for(file).await;
            written = match writes {
                Writes::OnlyTheFile => tokio::fs::metadata(file).await.map_or(0, |metadata| metadata.len()),
                Writes::MoreFiles => free_at_start.saturating_sub(free),
            };
        }
    };
    let mut work = pin!(work);
    tokio::select! {
        outcome = &mut work => return outcome,
        () = violation => stop.cancel(),
    }
    // The work removes its partial file as it ends. Its error would only say that it was stopped.
    work.await.map_err(|_| RequestError::too_little_room().into())
}

fn interval(min_free: MinFree, free: u64) -> Duration {
    let spare_bytes = free.saturating_sub(min_free.0);
    Duration::from_millis(spare_bytes / FASTEST_BYTES_PER_MILLISECOND).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}

/// The free space on the file system of `path`, or `u64::MAX` if the file system does not report it.
pub fn free_bytes(path: &Path) -> u64 {
    let sizes = nix::sys::statvfs::statvfs(path).ok().filter(|sizes| sizes.blocks() > 0);
    sizes.map_or(u64::MAX, |sizes| sizes.blocks_available().saturating_mul(sizes.fragment_size()))
}

/// `path` need not exist yet.
async fn free_bytes_for(path: &Path) -> u64 {
    let path = path.to_owned();
    let free = blocking(move || Ok(path.ancestors().find(|path| path.exists()).map(free_bytes))).await;
    free.ok().flatten().unwrap_or(u64::MAX)
}

/// In bytes.
#[derive(Default)]
struct Usage {
    total: u64,
    in_new_files: u64,
}

/// The room that a run's files take on its folder's file system. Files made after `moment` are new. The count stops
/// when the future is dropped.
async fn usage_of(run: &Run, moment: SystemTime) -> Usage {
    // A file's times come from a clock that lags by up to one tick of the kernel.
    let moment = moment - SHORTEST_INTERVAL;
    let folder = run.folder.path().to_owned();
    let user = run.user;
    let mut pending = vec![folder.clone(), run.tmp.clone()];
    let abandoned = CancellationToken::new();
    let _abandon_on_drop = abandoned.clone().drop_guard();
    let counting = blocking(move || {
        let device = fs::metadata(folder)?.dev();
        let mut usage = Usage::default();
        let mut count = |file: &fs::Metadata| {
            let bytes = if file.dev() == device { file.blocks() * 512 / file.nlink().max(1) } else { 0 };
            usage.total += bytes;
            usage.in_new_files += if file.created().is_ok_and(|created| created >= moment) { bytes } else { 0 };
        };
        deleted_open_files().values().for_each(&mut count);
        // A run with a user of its own shares the machine's temporary folders.
        let is_own =
            |path: &PathBuf| path.symlink_metadata().is_ok_and(|file| Some(file.uid()) == user.map(|user| user.uid));
        pending.extend(["/tmp", "/var/tmp"].into_iter().flat_map(entries_of).filter(is_own));
        while !abandoned.is_cancelled()
            && let Some(path) = pending.pop()
        {
            // Files come and go in a live workspace.
            let Ok(file) = path.symlink_metadata() else { continue };
            count(&file);
            if file.is_dir() && file.dev() == device {
                pending.extend(entries_of(path));
            }
        }
        Ok(usage)
    });
    counting.await.unwrap_or_default()
}

/// The deleted files that the run's processes hold open, such as temporary files, by device and inode.
fn deleted_open_files() -> HashMap<(u64, u64), fs::Metadata> {
    let descriptors = descendants(Pid::this()).into_iter().flat_map(|pid| entries_of(format!("/proc/{pid}/fd")));
    let files = descriptors.filter_map(|descriptor| descriptor.metadata().ok());
    files.filter(|file| file.is_file() && file.nlink() == 0).map(|file| ((file.dev(), file.ino()), file)).collect()
}

fn entries_of(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
