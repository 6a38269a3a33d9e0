//! `prune`: disk use by run, and removal by age and state. A chain of attempts shares its files, and is removed as a
//! whole.

use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use zeroshot_protocol::event::RunResult;
use zeroshot_protocol::ids::RunId;

use crate::config::{FinalState, Prune};
use crate::readable;
use crate::storage::{Storage, bytes_in, entries};
use crate::store::{Ledger, Role, StoredRun, now};
use crate::workspaces::{
    RequiredPatch, attempt_without_patch, collect_pools, delete_history, delete_snapshots, orphaned_bytes,
};

struct DiskUse {
    /// Layers, and a workspace that is live or was not saved.
    snapshots: u64,
    patch: u64,
    history: u64,
}

#[tokio::main(flavor = "current_thread")]
pub async fn prune(options: Prune) -> anyhow::Result<()> {
    let storage = Storage::existing(options.storage.path.as_deref())?;
    let ledger = Ledger::open(&storage, options.storage.database.as_ref(), Role::Command).await?;
    let runs = ledger.runs().await?;
    let has_filter = options.older_than.is_some() || options.state.is_some();
    let mut selected: HashMap<RunId, &StoredRun> = runs
        .iter()
        .filter(|run| has_filter && is_selected(run, &options, &storage))
        .map(|last| (last.attempt.chain, last))
        .collect();

    let mut out = std::io::stdout();
    if !options.history {
        for chain in Vec::from_iter(selected.keys().copied()) {
            if let Some(id) = attempt_without_patch(&ledger, &storage, chain, RequiredPatch::Whole).await? {
                selected.remove(&chain);
                writeln!(
                    out,
                    "Run {id} is left alone: it has no stored patch, so its files are the last copy of its changes. \
                     Download its changes.patch, which stores that, or give --history."
                )?;
            }
        }
    }
    writeln!(
        out,
        "{:36}  {:9}  {:>6}  {:>9}  {:>9}  {:>9}  TITLE",
        "RUN", "STATE", "AGE", "SNAPSHOTS", "PATCH", "HISTORY"
    )?;
    let mut count = 0;
    let mut total = 0;
    for run in runs.iter().filter(|run| !has_filter || selected.contains_key(&run.attempt.chain)) {
        let DiskUse { snapshots, patch, history } = disk_use(run, &storage, &ledger).await?;
        count += 1;
        total += snapshots;
        if options.history || !has_filter {
            total += patch + history;
        }
        let id = run.attempt.id();
        let state = state_of(run);
        let age = age_of(run).map_or("-".to_owned(), format_age);
        let [snapshots, patch, history] = [snapshots, patch, history].map(readable::size);
        writeln!(
            out,
            "{id}  {state:9}  {age:>6}  {snapshots:>9}  {patch:>9}  {history:>9}  {}",
            run.attempt.meta.title
        )?;
    }

    let runs = readable::runs(count);
    let what = if options.history { "snapshots, patches and history" } else { "snapshots" };
    let orphaned_before = orphaned_bytes(&storage).await?;
    if !has_filter {
        total += orphaned_before;
        if orphaned_before > 0 {
            writeln!(out, "Of removed runs, {} stay for the runs that share them.", readable::size(orphaned_before))?;
        }
        let free = readable::size(storage.free_bytes().await);
        writeln!(
            out,
            "The files and history of {runs} use {}, and {free} are free. To remove some, give --older-than or --state.",
            readable::size(total)
        )?;
    } else if options.dry_run {
        writeln!(out, "Would remove the {what} of {runs}: {}, less what other runs share.", readable::size(total))?;
    } else {
        for (chain, last) in selected {
            if !delete_snapshots(&ledger, &storage, last).await? && !last.is_discarded {
                writeln!(out, "Run {} has just been resumed or discarded, and is left alone.", last.attempt.id())?;
            } else if options.history {
                delete_history(&ledger, &storage, chain).await?;
            }
        }
        if let Err(error) = collect_pools(&storage).await {
            eprintln!("Some room is not free yet: {error:#}");
        }
        // What other runs use of these runs' content stays, and what these were the last to use has gone too.
        let total = (total + orphaned_before).saturating_sub(orphaned_bytes(&storage).await?);
        if options.history {
            ledger.compact().await?;
        }
        writeln!(out, "Removed the {what} of {runs}: {}.", readable::size(total))?;
    }
    ledger.close().await;
    Ok(())
}

fn is_selected(run: &StoredRun, options: &Prune, storage: &Storage) -> bool {
    let chain = run.attempt.chain;
    let has_files = storage.layers(chain).exists() || storage.run_folder(chain).path().exists();
    let final_state = if matches!(run.state.result, Some(RunResult::Succeeded { .. })) {
        FinalState::Succeeded
    } else {
        FinalState::Failed
    };
    run.ends_its_chain()
        && (options.history || has_files)
        && options.state.is_none_or(|state| state == final_state)
        && age_of(run) >= options.older_than
}

async fn disk_use(run: &StoredRun, storage: &Storage, ledger: &Ledger) -> anyhow::Result<DiskUse> {
    let id = run.attempt.id();
    let chain = run.attempt.chain;
    let mut files = entries(&storage.layers(chain))?;
    files.retain(|layer| layer.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&id.to_string())));
    if run.successor.is_none() {
        files.push(storage.run_folder(chain).workspace());
    }
    let history = ledger.history_bytes(run.number).await?;
    Ok(DiskUse { snapshots: bytes_in(files), patch: bytes_in(vec![storage.patch(id)]), history })
}

fn state_of(run: &StoredRun) -> &'static str {
    match run.state.result {
        Some(RunResult::Succeeded { .. }) => "succeeded",
        Some(RunResult::Failed(_)) => "failed",
        None if run.state.waiting_for().is_some() => "waiting",
        None if run.state.graph_started => "running",
        None => "admitted",
    }
}

fn age_of(run: &StoredRun) -> Option<Duration> {
    Some(Duration::from_millis((now() - run.finished_at?).try_into().unwrap_or(0)))
}

fn format_age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
