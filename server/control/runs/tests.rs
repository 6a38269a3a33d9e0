//! Runs the scheduler and its drivers in this process, on a real ledger, with a scripted worker.

pub(super) mod fixtures;
mod scripted;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use zeroshot_graph::Edition;
use zeroshot_protocol::event::{Reason, RunResult};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::submission::RunRequest;

use self::scripted::ScriptedPlacement;
use super::{Budgets, Limits, NewRun, Runs, Services, TimeLimits};
use crate::config::CacheOptions;
use crate::storage::Storage;
use crate::store::{InboxItem, Ledger, Phase, Role, StoredRun};
use crate::team::Caller;
use crate::workspaces::caches::Caches;
use crate::workspaces::{Mirrors, Workspaces};
use zeroshot_protocol::link::MinFree;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A server with one slot. Dropping it is a kill: its tasks end wherever they are.
struct Server {
    runs: Arc<Runs>,
    placement: Arc<ScriptedPlacement>,
    runtime: Runtime,
}

impl Server {
    fn start(folder: &TempDir) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let storage = Storage::created(Some(folder.path())).unwrap();
        let placement = Arc::new(ScriptedPlacement::default());
        let runs = runtime.block_on(async {
            let ledger = Ledger::open(&storage, None, Role::Server).await.unwrap();
            let mirrors = Mirrors::open(fixtures::settings(), storage.clone(), false, Duration::ZERO).unwrap();
            let time_limits = TimeLimits { hook: TIMEOUT, preparation: TIMEOUT };
            let limits = Limits { budgets: Budgets::default(), time_limits, max_runs: 1, min_free_bytes: 0 };
            let caches =
                Caches::open(storage.clone(), CacheOptions { cache_mib: 0, keep_caches: TIMEOUT }, None, 0, None)
                    .unwrap();
            let workspaces =
                Workspaces::new(ledger.clone(), storage.clone(), placement.clone(), mirrors, caches, MinFree(0));
            let services =
                Services::new(ledger.clone(), storage, None, placement.clone(), workspaces, Default::default(), limits);
            let runs = Arc::new(Runs::new(ledger, services, None));
            runs.start_scheduler().await.unwrap();
            runs
        });
        Self { runs, placement, runtime }
    }

    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await.expect("it should be done by now") })
    }

    fn submit(&self, submission: Value) -> RunId {
        let request = RunRequest::parse(&fixtures::request(submission), Edition::default()).unwrap();
        let new_run = NewRun::submitted(request, Caller::Anyone, "http://127.0.0.1".to_owned());
        self.run(self.runs.submit(new_run)).unwrap()
    }

    fn wait_until(&self, id: RunId, condition: impl Fn(&StoredRun) -> bool) -> StoredRun {
        self.run(async {
            let mut commits = self.runs.ledger.changes();
            loop {
                let run = self.runs.get(id).await.unwrap();
                if condition(&run) {
                    return run;
                }
                commits.changed().await.unwrap();
            }
        })
    }

    /// The reason of a failure, or `succeeded`.
    fn result_of(&self, id: RunId) -> String {
        self.run(self.runs.finished(id));
        match self.run(self.runs.get(id)).unwrap().state.result.unwrap() {
            RunResult::Succeeded { .. } => "succeeded".to_owned(),
            RunResult::Failed(failure) => failure.reason,
        }
    }

    fn force(&self, id: RunId) {
        self.run(async { self.runs.force_stop(&Caller::Anyone, &self.runs.get(id).await?).await }).unwrap();
    }

    /// Its agent works until it is stopped.
    fn start_endless_run(&self) -> RunId {
        let id = self.submit(fixtures::steps(&[scripted::ENDLESS]));
        self.wait_until(id, |run| !run.state.active.is_empty());
        id
    }
}

fn sealed_files(folder: &TempDir) -> Vec<Vec<u8>> {
    let files = std::fs::read_dir(folder.path().join("run-secrets")).unwrap();
    files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect()
}

#[test]
fn queued_runs_start_in_the_order_of_their_admission() {
    let folder = TempDir::new().unwrap();
    let server = Server::start(&folder);
    let first = server.start_endless_run();
    let queued = ["a", "b", "c"].map(|name| server.submit(fixtures::steps(&[name])));

    server.force(first);

    assert_eq!(queued.map(|id| server.result_of(id)), ["succeeded"; 3]);
    assert_eq!(server.placement.nodes_run(), [scripted::ENDLESS, "a", "b", "c"]);
}

#[test]
fn a_queued_run_outlives_a_kill_with_its_secrets_sealed_until_it_ends() {
    let folder = TempDir::new().unwrap();
    let server = Server::start(&folder);
    let working = server.start_endless_run();
    let queued = server.submit(fixtures::steps(&["later"]));
    drop(server);
    let sealed = sealed_files(&folder);
    assert_eq!(sealed.len(), 2);
    assert!(sealed.iter().all(|bytes| !String::from_utf8_lossy(bytes).contains(fixtures::MODEL_KEY)));

    let server = Server::start(&folder);

    assert_eq!(server.result_of(working), Reason::RuntimeLost.word());
    assert_eq!(server.result_of(queued), "succeeded");
    assert_eq!(server.placement.model_keys(), [fixtures::MODEL_KEY]);
    assert_eq!(sealed_files(&folder).len(), 0);
}

#[test]
fn a_queued_run_whose_secrets_are_gone_is_lost_and_can_be_resumed() {
    let folder = TempDir::new().unwrap();
    let server = Server::start(&folder);
    server.start_endless_run();
    let queued = server.submit(fixtures::steps(&["later"]));
    drop(server);
    std::fs::remove_dir_all(folder.path().join("run-secrets")).unwrap();

    let server = Server::start(&folder);

    assert_eq!(server.result_of(queued), Reason::RuntimeLost.word());
    assert!(server.run(server.runs.get(queued)).unwrap().is_recoverable());
    assert_eq!(server.placement.nodes_run(), [""; 0]);
}

#[test]
fn a_stop_in_the_inbox_is_carried_out_by_the_next_server() {
    let folder = TempDir::new().unwrap();
    let server = Server::start(&folder);
    server.start_endless_run();
    let queued = server.submit(fixtures::steps(&["never"]));
    let number = server.run(server.runs.get(queued)).unwrap().number;
    server.run(server.runs.ledger.add_to_inbox(number, &InboxItem::Stop)).unwrap();
    drop(server);

    let server = Server::start(&folder);

    assert_eq!(server.result_of(queued), Reason::ForceStopped.word());
    assert_eq!(server.placement.nodes_run(), [""; 0]);
    assert_eq!(server.run(server.runs.ledger.inboxes()).unwrap().len(), 0);
}

#[test]
fn a_waiting_run_gives_up_its_slot_outlives_a_kill_and_can_be_stopped() {
    let folder = TempDir::new().unwrap();
    let forge = fixtures::SilentForge::start();
    let server = Server::start(&folder);
    let waiting = server.submit(fixtures::shipping(&forge.base()));
    server.wait_until(waiting, |run| run.state.forge_wait().is_some());

    let next = server.submit(fixtures::steps(&["next"]));

    assert_eq!(server.result_of(next), "succeeded");
    drop(server);
    let server = Server::start(&folder);
    let run = server.run(server.runs.get(waiting)).unwrap();
    assert_eq!(Phase::of(&run.state), Phase::Waiting);
    server.force(waiting);
    assert_eq!(server.result_of(waiting), Reason::ForceStopped.word());
    let checkpoint = server.run(server.runs.get(waiting)).unwrap().state.checkpoint.unwrap();
    assert_eq!((checkpoint.is_final, checkpoint.layer), (true, run.state.checkpoint.unwrap().layer));
    assert_eq!(server.placement.nodes_run(), [""; 0]);
}

#[test]
fn a_stopping_server_suspends_a_waiting_run() {
    let folder = TempDir::new().unwrap();
    let forge = fixtures::SilentForge::start();
    let server = Server::start(&folder);
    let waiting = server.submit(fixtures::shipping(&forge.base()));
    server.wait_until(waiting, |run| run.state.forge_wait().is_some());

    server.run(server.runs.shut_down());

    assert_eq!(Phase::of(&server.run(server.runs.get(waiting)).unwrap().state), Phase::Waiting);
}
