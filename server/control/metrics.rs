//! `/metrics`, for Prometheus. Runs are counted when they end, from what the ledger has of them.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use zeroshot_protocol::event::{Event, Reason, RunResult, Stage};

use crate::storage::Storage;
use crate::store::{Ledger, Month, Phase, Selection, StoredRun, now};

type By<M, const LABELS: usize = 1> = Family<[(&'static str, &'static str); LABELS], M, fn() -> M>;

const PHASES: [&str; 10] =
    ["queue", "setup", "checkout", "restore", "install", "context", "startup", "graph", "waiting", "saving"];
const TOKEN_KINDS: [&str; 4] = ["input", "output", "cache_read", "cache_creation"];

pub struct Metrics {
    registry: Registry,
    unfinished: By<Gauge>,
    finished: By<Counter, 2>,
    phases: By<Histogram>,
    tokens: By<Counter>,
    cost: Counter<f64, AtomicU64>,
    month_cost: Gauge<f64, AtomicU64>,
    free_bytes: Gauge,
    ledger_bytes: Gauge,
}

impl Metrics {
    pub fn new(max_runs: u16) -> Self {
        let mut all = Self {
            registry: Registry::with_prefix("zeroshot"),
            unfinished: By::default(),
            finished: By::default(),
            // From a tenth of a second to seven hours.
            phases: By::new_with_constructor(|| Histogram::new(exponential_buckets(0.1, 4.0, 10))),
            tokens: By::default(),
            cost: Counter::default(),
            month_cost: Gauge::default(),
            free_bytes: Gauge::default(),
            ledger_bytes: Gauge::default(),
        };
        let slots: Gauge = Gauge::default();
        slots.set(max_runs.into());
        all.registry.register("runs", "Runs that are queued, working or waiting", all.unfinished.clone());
        all.registry.register("run_slots", "How many runs may work at once", slots);
        all.registry.register("runs_finished", "Runs that have ended", all.finished.clone());
        all.registry.register("phase_duration_seconds", "How long the phases of those runs took", all.phases.clone());
        all.registry.register("tokens", "What those runs' agents have used", all.tokens.clone());
        all.registry.register(
            "cost_dollars",
            "What those of their models that have a price have cost",
            all.cost.clone(),
        );
        all.registry.register(
            "month_cost_dollars",
            "What all runs have cost so far this month",
            all.month_cost.clone(),
        );
        all.registry.register("storage_free_bytes", "Room on the storage's file system", all.free_bytes.clone());
        all.registry.register("ledger_bytes", "The size of the history", all.ledger_bytes.clone());

        // Prometheus sees no increase in a series whose first value is one, so each starts at zero.
        let failures = Reason::ALL.map(Reason::word).into_iter().chain(["graph"]).map(|reason| ("failed", reason));
        for (outcome, reason) in failures.chain([("succeeded", "")]) {
            all.finished.get_or_create_owned(&[("outcome", outcome), ("reason", reason)]);
        }
        for phase in PHASES {
            all.phases.get_or_create_owned(&[("phase", phase)]);
        }
        for kind in TOKEN_KINDS {
            all.tokens.get_or_create_owned(&[("kind", kind)]);
        }
        all
    }

    pub async fn count(&self, run: &StoredRun, ledger: &Ledger) -> anyhow::Result<()> {
        let mut phase = "queue";
        let mut began = run.submitted_at;
        let mut events = ledger.reader(run.number, Selection::Lifecycle);
        while let Some(page) = events.next_page().await? {
            for stored in page {
                let Some(next) = phase_after(&stored.event).filter(|next| *next != phase) else { continue };
                let seconds = (stored.recorded_at - began).max(0) as f64 / 1000.0;
                self.phases.get_or_create(&[("phase", phase)]).observe(seconds);
                phase = next;
                began = stored.recorded_at;
            }
        }
        let (tokens, _) = run.state.tokens_and_cost();
        let counts = [tokens.input, tokens.output, tokens.cache_read, tokens.cache_write];
        for (kind, count) in TOKEN_KINDS.into_iter().zip(counts) {
            self.tokens.get_or_create(&[("kind", kind)]).inc_by(count);
        }
        self.cost.inc_by(run.state.spending.priced.dollars());
        let (outcome, reason) = match &run.state.result {
            // A graph's own reasons share one label, since its author can make up any number of them.
            Some(RunResult::Failed(failure)) => (
                "failed",
                Reason::ALL.map(Reason::word).into_iter().find(|word| *word == failure.reason).unwrap_or("graph"),
            ),
            _ => ("succeeded", ""),
        };
        self.finished.get_or_create(&[("outcome", outcome), ("reason", reason)]).inc();
        Ok(())
    }

    pub async fn text(&self, ledger: &Ledger, storage: &Storage) -> anyhow::Result<String> {
        for (state, phase) in [("queued", Phase::Queued), ("working", Phase::Active), ("waiting", Phase::Waiting)] {
            let count = ledger.count_in_phase(phase).await?;
            self.unfinished.get_or_create(&[("state", state)]).set(count);
        }
        self.free_bytes.set(storage.free_bytes().await.try_into().unwrap_or(i64::MAX));
        self.month_cost.set(ledger.cost_since(Month::at(now())?.first_day, None).await?.dollars());
        self.ledger_bytes.set(ledger.bytes().await?);
        let mut text = String::new();
        encode(&mut text, &self.registry)?;
        Ok(text)
    }
}

fn phase_after(event: &Event) -> Option<&'static str> {
    Some(match event {
        Event::StageStarted(Stage::Setup) => "setup",
        Event::StageStarted(Stage::Checkout) => "checkout",
        Event::StageStarted(Stage::Restore) => "restore",
        Event::StageStarted(Stage::Install) => "install",
        Event::StageStarted(Stage::Context) => "context",
        Event::StageStarted(Stage::Startup) => "startup",
        Event::GraphStarted
        | Event::Woken
        | Event::ModelAnswered { .. }
        | Event::ExecutionStarted(_)
        | Event::ExecutionEnded { .. } => "graph",
        Event::Waiting(_) | Event::Held(_) | Event::ModelWaiting(_) => "waiting",
        Event::Ending(_) => "saving",
        Event::Finished(_) => "",
        _ => return None,
    })
}
