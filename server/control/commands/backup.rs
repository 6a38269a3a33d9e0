//! `backup`: a consistent copy of a storage that may be in use.
//!
//! The ledger is copied first, at one moment. A layer or patch is whole before the ledger tells of it, and never
//! changes, so all that the copy names can be copied afterwards. Only a discard can come between.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use zeroshot_snapshot::Layers;
use zeroshot_worker::remove_trees;

use crate::ledger::{Ledger, Role};
use crate::options::Backup;
use crate::readable;
use crate::storage::{Storage, entries};

#[tokio::main(flavor = "current_thread")]
pub async fn backup(options: Backup) -> anyhow::Result<()> {
    let (source, destination) = (Storage::existing(options.storage.path.as_deref())?, options.destination);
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
    Ok(writeln!(std::io::stdout(), "Copied {} to {}.", readable::runs(runs), destination.display())?)
}

async fn write(source: &Storage, ledger: &Ledger, copy: &Storage) -> anyhow::Result<usize> {
    copy.create_folders()?;
    // Under another name until the end, so that a backup that was cut short does not pass for a storage.
    let partial = copy.ledger().with_extension("partial");
    ledger.copy_to(&partial).await?;
    let copied = Ledger::in_file(&partial).await?;
    let runs = copied.runs().await?;

    for run in &runs {
        let (id, chain) = (run.attempt.id(), run.attempt.chain);
        if run.finished_at.is_some() {
            copy_file(&source.patch(id), &copy.patch(id))?;
        }
        if run.state.has_unsaved_work() && !run.is_discarded {
            eprintln!("Run {id} has work that is not saved yet, so the copy ends at its last checkpoint.");
        }
        if run.successor.is_none() && !run.is_discarded {
            fs::create_dir(copy.layers(chain))?;
            for layer in entries(&source.layers(chain))?.iter().filter(|file| file.extension() == Some("zst".as_ref()))
            {
                copy_file(layer, &copy.layers(chain).join(layer.file_name().unwrap_or_default()))?;
            }
            // A discard is marked before anything is deleted, so without the mark we have it all.
            if ledger.run(id).await?.is_none_or(|now| now.is_discarded) {
                ensure!(copied.discard(id).await?, "run {id} finished and was discarded meanwhile; try again");
                remove_trees([copy.layers(chain)])?;
            }
        }
    }
    for run in copied.runs().await? {
        let layers = Layers::new(copy.layers(run.attempt.chain));
        let has_layer = |layer: &str| layers.path(layer).is_ok_and(|file| file.exists());
        if copied.checkpoints(&run).await?.iter().any(|(checkpoint, _)| !has_layer(&checkpoint.layer)) {
            eprintln!("Run {} has checkpoints whose layers are missing from the storage.", run.attempt.id());
        }
    }
    copied.compact().await?;
    let folder = File::open(copy.path())?;
    nix::unistd::syncfs(&folder)?;
    fs::rename(&partial, copy.ledger())?;
    remove_trees(["partial-wal", "partial-shm"].map(|ending| partial.with_extension(ending)))?;
    nix::unistd::syncfs(&folder)?;
    Ok(runs.len())
}

fn copy_file(from: &Path, to: &Path) -> anyhow::Result<()> {
    match fs::copy(from, to) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        copied => copied.map(drop).with_context(|| format!("cannot copy {}", from.display())),
    }
}
