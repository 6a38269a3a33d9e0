//! The marker file that records which placement a storage is served with. A placement can reach only the workspaces
//! that it made.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, bail};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::common::SERVER_LABEL;
use crate::config::PlacementKind;
use crate::storage::{Storage, fill_private};
use crate::store::{Ledger, Phase, StoredRun};

/// Returns the ID by which this storage's containers are known.
///
/// The marker contains its own inode number. A copy of the storage thus gets a new ID, and leaves the original's runs
/// alone.
pub async fn check_marker(wanted: PlacementKind, storage: &Storage, ledger: &Ledger) -> anyhow::Result<String> {
    let file = storage.placement_marker();
    let mut marker = match tokio::fs::read_to_string(&file).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {}", file.display()))?,
    };
    let mut is_copy = false;
    if let [_, id, inode] = Vec::from_iter(marker.split_whitespace())[..]
        && inode != tokio::fs::metadata(&file).await?.ino().to_string()
    {
        tracing::warn!("this storage is a copy, so whatever is labelled {SERVER_LABEL}={id} is left alone");
        marker.clear();
        is_copy = true;
    }
    let new_id = format!("{:012x}", Uuid::new_v4().as_u64_pair().1 >> 16);
    let mut words = marker.split_whitespace();
    let (previous, id) = match (words.next(), words.next()) {
        (Some(previous), Some(id)) => (previous, id),
        _ => (PlacementKind::Process.word(), new_id.as_str()),
    };
    let is_change = previous != wanted.word();
    if !is_change && !is_copy {
        return Ok(id.to_owned());
    }
    let needs_previous = |run: &StoredRun| {
        let is_running = Phase::of(&run.state) == Phase::Active;
        let folder = storage.run_folder(run.attempt.chain);
        if previous == PlacementKind::Process.word() {
            (is_running && folder.path().exists()) || (run.state.has_unsaved_work() && folder.workspace().exists())
        } else {
            is_running || run.holds_its_workspace()
        }
    };
    if is_change && let Some(run) = ledger.runs().await?.into_iter().find(needs_previous) {
        bail!(
            "run {} has work that only --placement {previous} can reach. Start with that, and let the run end, or \
             download or discard its workspace; then change the placement",
            run.attempt.id()
        );
    }
    let line = format!("{} {id}", wanted.word());
    let writing = spawn_blocking(move || {
        fill_private(&file, |output| {
            let inode = output.metadata()?.ino();
            writeln!(output, "{line}\n{inode}")
        })
    });
    writing.await?.with_context(|| format!("cannot write {}", storage.placement_marker().display()))?;
    Ok(id.to_owned())
}
