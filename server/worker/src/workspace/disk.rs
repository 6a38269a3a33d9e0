//! Keeps a run, and the saving of its work, from taking the last room on a disk that other runs share.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, SystemTime};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{ChoreError, MinFree};

use crate::run::{Run, blocking};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(25);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// The next check comes before a writer of this speed could use up what is free above the minimum.
const FASTEST_BYTES_PER_MILLISECOND: u64 = 4 << 20;

/// Returns, with the cause, when the run's own programs are filling the disk.
pub async fn until_run_fills_it(run: &Run, min_free: MinFree) -> String {
    let folder = &run.folder;
    let own_folders =
        [folder.workspace(), folder.tools(), folder.context(), folder.scratch(), folder.internal(), run.tmp.clone()];
    // What the run wrote while the disk had room does not count against it.
    let mut last_had_room = SystemTime::now();
    let mut last_free = u64::MAX;
    let mut last_taken = 0;
    loop {
        let now = SystemTime::now();
        let mut free = free_bytes(folder.path()).await;
        if free >= min_free.0 {
            last_had_room = now;
            last_taken = 0;
        } else if free < last_free {
            let taken = bytes_changed_since(last_had_room, folder.path(), own_folders.to_vec(), min_free.0).await;
            free = free_bytes(folder.path()).await;
            // A run that has stopped growing is not ended for what another one writes.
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

/// Runs `work`, which writes `file`, and cancels `stop` if that takes too much of the disk. `written_at_most` bounds
/// the work's own share of what the disk has lost meanwhile.
pub async fn within_limit<T>(
    file: &Path,
    min_free: MinFree,
    written_at_most: impl Fn() -> u64,
    stop: &CancellationToken,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let free_at_start = free_bytes(file).await;
    let violation = async {
        let mut free = free_at_start;
        while !min_free.is_violated(free_at_start.saturating_sub(free).min(written_at_most()), free) {
            sleep(interval(min_free, free)).await;
            free = free_bytes(file).await;
        }
    };
    let mut work = pin!(work);
    tokio::select! {
        outcome = &mut work => return outcome,
        () = violation => stop.cancel(),
    }
    // The work removes its partial file as it ends. Its error would only say that it was stopped.
    work.await.map_err(|_| ChoreError::too_little_room().into())
}

fn interval(min_free: MinFree, free: u64) -> Duration {
    let spare_bytes = free.saturating_sub(min_free.0);
    Duration::from_millis(spare_bytes / FASTEST_BYTES_PER_MILLISECOND).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}

/// `path` need not exist yet. Where the file system does not say, there is room.
async fn free_bytes(path: &Path) -> u64 {
    let path = path.to_owned();
    let sizes = blocking(move || Ok(path.ancestors().find_map(|path| nix::sys::statvfs::statvfs(path).ok()))).await;
    match sizes {
        Ok(Some(sizes)) if sizes.blocks() > 0 => sizes.blocks_available().saturating_mul(sizes.fragment_size()),
        _ => u64::MAX,
    }
}

/// The room that files below `pending` take on the file system of `disk`, if they have changed since `moment`. It
/// stops counting at `enough`, or when its future is dropped.
async fn bytes_changed_since(moment: SystemTime, disk: &Path, mut pending: Vec<PathBuf>, enough: u64) -> u64 {
    // A file's times come from a clock that lags by up to one tick of the kernel.
    let since = moment.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().saturating_sub(SHORTEST_INTERVAL);
    let since = (since.as_secs() as i64, i64::from(since.subsec_nanos()));
    let disk = disk.to_owned();
    let abandoned = CancellationToken::new();
    let _abandon_on_drop = abandoned.clone().drop_guard();
    let counting = blocking(move || {
        let device = fs::metadata(disk)?.dev();
        let mut total = 0;
        while total < enough
            && !abandoned.is_cancelled()
            && let Some(folder) = pending.pop()
        {
            // Files come and go in a live workspace.
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let Some(metadata) = entry.metadata().ok().filter(|metadata| metadata.dev() == device) else {
                    continue;
                };
                if (metadata.ctime(), metadata.ctime_nsec()) >= since {
                    total += metadata.blocks() * 512 / metadata.nlink().max(1);
                }
                if metadata.is_dir() {
                    pending.push(entry.path());
                }
            }
        }
        Ok(total)
    });
    counting.await.unwrap_or(0)
}
