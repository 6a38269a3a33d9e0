//! A run that an earlier server left unfinished: it goes on if its worker does, or if it was queued and needs only
//! stored secrets. Otherwise it is lost.

use std::sync::Arc;

use anyhow::{Context, ensure};
use tokio::task::spawn_blocking;
use tracing::info;
use zeroshot_graph::Program;
use zeroshot_protocol::event::{Event, Level, Reason, RunResult};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::submission::Submission;

use super::course::Course;
use super::ending::end_lost;
use super::{Handle, Services, Supervisor, Ticket, saving};
use crate::placement::{LaunchSpec, Worker};
use crate::store::{Journal, Ledger, Selection, StoredRun, StoredSubmission};

pub async fn take_over(
    run: StoredRun,
    mut journal: Journal,
    handle: Handle,
    slot: Option<Ticket>,
    ledger: Ledger,
    services: Arc<Services>,
) {
    if run.may_wait_on() {
        return requeue(run, journal, handle, slot, ledger, services).await;
    }
    let (worker, submission, course) = match rejoin(&run, &handle, &ledger, &services).await {
        Ok(rejoined) => rejoined,
        Err(error) => {
            let lost = Reason::RuntimeLost.because(format!("{error:#}"));
            return end_lost(run.attempt, journal, &services, &handle.stop, lost).await;
        }
    };
    info!("taken over");
    journal.push(&Event::log(Level::Debug, "The server has restarted, and has taken the run over"));
    let this = Supervisor {
        worker: Some(worker),
        slot,
        ..Supervisor::new(run.attempt, submission, journal, handle, services)
    };
    this.see_through(async |this| {
        if this.journal.state().graph_started {
            this.open_workspace();
        }
        this.command(Vec::new()).await;
        match this.journal.state().ending.clone() {
            Some(RunResult::Succeeded { output }) => return Ok(output),
            Some(RunResult::Failed(failure)) => return Err(failure),
            None if this.journal.state().graph_started => {}
            None => drop(this.prepare(None, this.journal.state().stage).await?),
        }
        this.execute(course).await
    })
    .await;
}

async fn requeue(
    run: StoredRun,
    mut journal: Journal,
    handle: Handle,
    slot: Option<Ticket>,
    ledger: Ledger,
    services: Arc<Services>,
) {
    let recalling = async {
        // Until its first events are stored, only its request knew what it takes over.
        ensure!(run.head.0 > 0 || run.attempt.resumed_from.is_none(), "it had only just been admitted");
        // Its worker may have been on the way.
        let folder = services.storage.run_folder(run.attempt.chain);
        services.placement.clear(&folder).await.and(services.placement.remove(&folder).await)?;
        let stored = ledger.submission_of(&run).await?;
        let has_default_environment = stored.has_default_environment();
        let (submission, program) = admitted_again(stored).await?;
        let (team, mut secrets) = (services.team.as_ref().context("the server is not hosted")?, Secrets::default());
        team.provide(run.attempt.owner.as_ref(), &submission, has_default_environment, &mut secrets).await?;
        let course = match run.head.0 {
            0 => Course::begin(program, Vec::new(), Default::default(), &mut journal),
            _ => Course::recall(program, ledger.reader(run.number, Selection::Lifecycle), &run.state).await?,
        };
        anyhow::Ok((submission, secrets, course, slot.context("it has no place in the queue")?))
    };
    match recalling.await {
        Ok((submission, secrets, course, slot)) => {
            let this = Supervisor::new(run.attempt, submission, journal, handle, services);
            this.see_through(async move |this| this.drive(course, secrets, slot).await).await;
        }
        Err(error) => {
            let lost =
                Reason::RuntimeLost.because(format!("The server restarted, and cannot queue the run again: {error:#}"));
            end_lost(run.attempt, journal, &services, &handle.stop, lost).await;
        }
    }
}

async fn admitted_again(stored: StoredSubmission) -> anyhow::Result<(Submission, Program)> {
    let admitting = spawn_blocking(move || {
        let submission = stored.parse()?;
        let program = zeroshot_graph::admit(&submission.graph, &submission.initial_input, &submission.runtime)?;
        Ok((submission, program))
    });
    admitting.await?
}

/// It needs no secret: the worker has them.
async fn rejoin(
    run: &StoredRun,
    handle: &Handle,
    ledger: &Ledger,
    services: &Services,
) -> anyhow::Result<(Worker, Submission, Course)> {
    ensure!(run.state.stage.is_some() || run.state.graph_started, "The server ended before the run had started");
    let order = LaunchSpec { run: Some(run.attempt.id()), ..saving::order(&run.attempt, None, services) };
    let worker = services.placement.rejoin(order, run.last_report, handle.stop.token()).await?;
    let recalling = async {
        let (submission, program) = admitted_again(ledger.submission_of(run).await?).await?;
        let course = Course::recall(program, ledger.reader(run.number, Selection::Lifecycle), &run.state).await?;
        anyhow::Ok((worker, submission, course))
    };
    recalling.await.context("The server cannot take the run over")
}
