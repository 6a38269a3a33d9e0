//! Gets a run's work out of its workspace: into checkpoints, and into its patch.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::event::{Checkpoint, Event, Level, Position};
use zeroshot_protocol::link::{Brief, Chore, ChoreError, Command, Report, Step, StepError};
use zeroshot_worker::RunFolder;

use super::Facilities;
use super::recording::attend;
use crate::ledger::{Attempt, Journal};
use crate::placement::{Link, Order};

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Whole,
    /// The workspace went before it was saved.
    PartlyLost,
}

pub const LOSS: &str =
    "The workspace is gone, and with it whatever changed after the last checkpoint. A resume starts from that";

/// For a worker that runs none of the run's own code.
pub fn order(attempt: &Attempt, base_layer: Option<String>, facilities: &Facilities) -> Order {
    Order {
        run: None,
        size: attempt.heading.size.clone(),
        folder: facilities.storage.run_folder(attempt.chain),
        layers: facilities.storage.layers(attempt.chain),
        base_layer,
        brief: Brief::source_only(attempt.heading.source.clone()),
        delays: Default::default(),
    }
}

/// Layers are named after their run, which is how `prune` knows whose they are.
pub fn new_layer(attempt: &Attempt) -> Chore {
    Chore::Save { layer: format!("{}.{}", attempt.id(), Uuid::now_v7().simple()) }
}

/// Saves the workspace and records that at the run's position. Nothing, if the worker has gone.
pub async fn checkpoint(
    attempt: &Attempt,
    link: &mut Link,
    journal: &mut Journal,
    is_final: bool,
) -> Option<Result<(), ChoreError>> {
    let saved = attend(link, journal, new_layer(attempt)).await?;
    Some(saved.map(|layer| record(journal, journal.state().position.clone(), layer, is_final)))
}

/// Takes the final checkpoint, and makes the patch. Nothing, if the worker has gone.
pub async fn save_last(
    attempt: &Attempt,
    link: &mut Link,
    journal: &mut Journal,
    facilities: &Facilities,
) -> Option<Result<(), ChoreError>> {
    if let Err(error) = checkpoint(attempt, link, journal, true).await? {
        return Some(Err(error));
    }
    // Without this file, the patch is made from the checkpoint when someone asks for it.
    let patch = Chore::Patch { file: facilities.storage.patch(attempt.id()) };
    if let Some(Err(error)) = attend(link, journal, patch).await
        && journal.state().result.is_none()
    {
        journal.push(&Event::note(Level::Warn, format!("The run's patch could not be made: {error}")));
    }
    Some(Ok(()))
}

/// Brings a run that has no worker to the point where a final checkpoint holds its files.
///
/// This one path covers a killed server, a killed worker, a disk that was full, and a backup of a live run.
pub async fn salvage(attempt: &Attempt, journal: &mut Journal, facilities: &Facilities) -> anyhow::Result<Work> {
    let folder = facilities.storage.run_folder(attempt.chain);
    // One that has been saved may be half removed, and must not give the patch.
    if journal.state().has_unsaved_work() && facilities.placement.has_workspace(&folder).await? {
        let order = order(attempt, attempt.last_layer(journal.state()), facilities);
        let mut worker = facilities.placement.start(order, &CancellationToken::new()).await?;
        journal.last_report = 0;
        let saved = save_last(attempt, &mut worker.link, journal, facilities).await;
        let exit = worker.destroy().await;
        saved.with_context(|| exit.err().map_or("its worker was stuck".to_owned(), |error| format!("{error:#}")))??;
    }
    // With no workspace to save, the run ends on the files that it last saved, or was to start on.
    let work = if journal.state().has_unsaved_work() { Work::PartlyLost } else { Work::Whole };
    match (journal.state().checkpoint.clone(), attempt.base_layer.clone()) {
        (Some(last), _) if !last.is_final => record(journal, last.position, last.layer, true),
        // One that was lost before it had stored its position has no true place for a checkpoint.
        (None, Some(base)) if journal.state().position != Position::default() => {
            record(journal, journal.state().position.clone(), base, true)
        }
        _ => {}
    }
    Ok(work)
}

/// The final checkpoint is on disk before the workspace goes.
pub async fn remove_folder(attempt: &Attempt, journal: &mut Journal, facilities: &Facilities) -> anyhow::Result<()> {
    if journal.state().graph_started {
        journal.commit().await;
    }
    facilities.placement.remove(&facilities.storage.run_folder(attempt.chain)).await
}

/// Makes the patch of a layer, in a folder of its own: the chain's may be in use.
pub async fn patch_of_layer(
    attempt: &Attempt,
    layer: String,
    file: PathBuf,
    facilities: &Facilities,
) -> anyhow::Result<()> {
    let folder = RunFolder::new(facilities.storage.temporary());
    let order = Order { folder: folder.clone(), ..order(attempt, None, facilities) };
    let outcome = async {
        let mut worker = facilities.placement.start(order, &CancellationToken::new()).await?;
        let made = async {
            restore(&mut worker.link, layer).await?;
            worker.link.errand(Chore::Patch { file }).await.map(drop)
        };
        made.await.and(worker.destroy().await)
    };
    outcome.await.and(facilities.placement.remove(&folder).await)
}

/// Makes the patch of a workspace that has no worker and could not be saved.
pub async fn patch_of_workspace(attempt: &Attempt, file: PathBuf, facilities: &Facilities) -> anyhow::Result<()> {
    let mut worker = facilities.placement.start(order(attempt, None, facilities), &CancellationToken::new()).await?;
    worker.link.errand(Chore::Patch { file }).await.and(worker.destroy().await)
}

async fn restore(link: &mut Link, layer: String) -> anyhow::Result<()> {
    link.send(vec![Command::Prepare { step: Step::Restore { layer }, budget: Duration::MAX }]).await;
    match link.next_beyond_the_log().await? {
        Report::Prepared { outcome: Err(StepError::Failed { cause } | StepError::OutOfMemory { cause }), .. } => {
            bail!(cause)
        }
        _ => Ok(()),
    }
}

fn record(journal: &mut Journal, position: Position, layer: String, is_final: bool) {
    journal.push(&Event::CheckpointSaved(Checkpoint { id: Uuid::now_v7().to_string(), position, layer, is_final }));
}
