//! The storage's note of which placement it is served with. Each can reach only the workspaces that it made.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, bail};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::contained::SERVER_LABEL;
use crate::ledger::{Ledger, StoredRun};
use crate::options::PlacementKind;
use crate::storage::{Storage, fill_private};

/// Returns the ID by which this storage's containers are known.
///
/// The note has its own inode in it. A copy of the storage thus gets a new ID, and leaves the original's runs alone.
pub async fn settle_on(wanted: PlacementKind, storage: &Storage, ledger: &Ledger) -> anyhow::Result<String> {
    let file = storage.placement_mark();
    let mut mark = match tokio::fs::read_to_string(&file).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {}", file.display()))?,
    };
    if let [_, id, inode] = Vec::from_iter(mark.split_whitespace())[..]
        && inode != tokio::fs::metadata(&file).await?.ino().to_string()
    {
        tracing::warn!("this storage is a copy, so whatever is labelled {SERVER_LABEL}={id} is left alone");
        mark.clear();
    }
    let new_id = format!("{:012x}", Uuid::new_v4().as_u64_pair().1 >> 16);
    let mut words = mark.split_whitespace();
    let (earlier, id) = words.next().zip(words.next()).unwrap_or((PlacementKind::Process.word(), &new_id));
    if earlier == wanted.word() {
        return Ok(id.to_owned());
    }
    let is_left_there = |run: &StoredRun| match earlier == PlacementKind::Process.word() {
        true => run.state.has_unsaved_work() && storage.run_folder(run.attempt.chain).workspace().exists(),
        false => run.holds_its_workspace() || run.finished_at.is_none() && run.started_at.is_some(),
    };
    if let Some(run) = ledger.runs().await?.into_iter().find(is_left_there) {
        bail!(
            "run {} has work that only --placement {earlier} can reach. Start with that, and let the run end, or \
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
    writing.await?.with_context(|| format!("cannot write {}", storage.placement_mark().display()))?;
    Ok(id.to_owned())
}
