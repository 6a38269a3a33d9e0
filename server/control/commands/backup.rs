//! `backup`: a consistent copy of a storage that may be in use.
//!
//! The ledger is copied first, at one moment. A layer or patch is complete before the ledger refers to it, and never
//! changes, so the files can be copied afterwards. Only a discard can remove one in between.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use zeroshot_worker::host::remove_trees;

use crate::config::Backup;
use crate::readable;
use crate::storage::{Storage, StoredPatch, entries};
use crate::store::{Ledger, Role, StoredRun};
use crate::workspaces::{collect_pools, layers_of};

#[tokio::main(flavor = "current_thread")]
pub async fn backup(options: Backup) -> anyhow::Result<()> {
    let source = Storage::existing(options.storage.path.as_deref())?;
    let destination = options.destination;
    ensure!(entries(&destination)?.is_empty(), "{} is not empty", destination.display());
    let copy = Storage::at(destination.clone());
    let ledger = Ledger::open(&source, options.storage.database.as_ref(), Role::Command).await?;
    let runs = match write(&source, &ledger, &copy).await {
        Ok(runs) => runs,
        Err(error) => {
            let _ = remove_trees(entries(&destination)?);
            return Err(error.context(format!("cannot write a backup to {}", destination.display())));
        }
    };
    if source.secret_key().exists() {
        eprintln!("The copy lacks {}, without which its connections cannot be read.", source.secret_key().display());
    }
    Ok(writeln!(io::stdout(), "Copied {} to {}.", readable::runs(runs), destination.display())?)
}

async fn write(source: &Storage, ledger: &Ledger, copy: &Storage) -> anyhow::Result<usize> {
    copy.create_folders()?;
    // The ledger has another name until the end, so that an interrupted backup is not mistaken for a storage.
    let partial = copy.ledger().with_extension("partial");
    ledger.copy_to(&partial).await?;
    let copied = Ledger::in_file(&partial).await?;
    let runs = copied.runs().await?;

    for run in &runs {
        let id = run.attempt.id();
        let chain = run.attempt.chain;
        if run.finished_at.is_some() {
            copy_file(&source.patch(id), &copy.patch(id))?;
        }
        if run.state.has_unsaved_work() && !run.is_discarded {
            eprintln!("Run {id} has work that is not saved yet, so the copy ends at its last checkpoint.");
        }
        if run.successor.is_none() && !run.is_discarded {
            layers_of(source, &run.attempt).copy_to(&layers_of(copy, &run.attempt))?;
            // A discard is marked before anything is deleted, so without the mark the copy is complete.
            if ledger.run(id).await?.is_none_or(|current| current.is_discarded) {
                ensure!(copied.discard(id).await?, "run {id} finished and was discarded meanwhile; try again");
                remove_trees([copy.layers(chain)])?;
            }
        }
    }
    // A copied pool may have content of runs that were removed meanwhile.
    if let Err(error) = collect_pools(copy).await {
        eprintln!("The copy may be larger than it needs to be: {error:#}");
    }
    for run in copied.runs().await? {
        check_patch(&run, ledger, source, copy).await?;
        check_layers(&run, &copied, copy).await?;
    }
    copied.compact().await?;
    let folder = File::open(copy.path())?;
    nix::unistd::syncfs(&folder)?;
    fs::rename(&partial, copy.ledger())?;
    remove_trees(["partial-wal", "partial-shm"].map(|extension| partial.with_extension(extension)))?;
    nix::unistd::syncfs(&folder)?;
    Ok(runs.len())
}

/// Damage is reported but does not fail the backup, since the rest of the storage still needs to be copied.
async fn check_patch(run: &StoredRun, ledger: &Ledger, source: &Storage, copy: &Storage) -> anyhow::Result<()> {
    let id = run.attempt.id();
    let was_stored = run.finished_at.is_some() && run.state.patch.is_some();
    let fault = match copy.open_patch(id, run.state.patch.as_ref()).await? {
        StoredPatch::Damaged => "damaged",
        // The run may have been deleted meanwhile.
        StoredPatch::Missing if was_stored && ledger.run(id).await?.is_some() => "missing",
        StoredPatch::Missing | StoredPatch::Whole(_) | StoredPatch::Partial(_) => return Ok(()),
    };
    eprintln!("The patch of run {id} is {fault}: {}", source.patch(id).display());
    Ok(())
}

async fn check_layers(run: &StoredRun, copied: &Ledger, copy: &Storage) -> anyhow::Result<()> {
    let layers = layers_of(copy, &run.attempt);
    let checkpoints = copied.checkpoints(run).await?;
    let mut pending = Vec::from_iter(checkpoints.into_iter().map(|(checkpoint, _)| checkpoint.layer));
    let mut seen = BTreeSet::new();
    while let Some(layer) = pending.pop() {
        if !seen.insert(layer.clone()) {
            continue;
        }
        // A download of a live run makes a layer that no checkpoint names, and later ones build on it.
        pending.extend(layers.parent_of(&layer).ok().flatten());
        if let Err(error) = layers.verify(&layer) {
            eprintln!(
                "The layer {layer} of run {} is missing or damaged, or builds on such a one: {error:#}",
                run.attempt.id()
            );
        }
    }
    Ok(())
}

fn copy_file(from: &Path, to: &Path) -> anyhow::Result<()> {
    match fs::copy(from, to) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot copy {}", from.display())),
        Ok(_) => Ok(()),
    }
}
