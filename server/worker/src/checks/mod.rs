//! Runs a project's checks, and keeps their results where no agent can reach them: in this process, and in the ledger.
//!
//! The [`gate`] has them pass before a change goes on. An agent [`requests`] them with `zeroshot-check`.

mod attempt;
mod attribution;
mod findings;
mod gate;
mod known_files;
mod listener;
mod requests;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::{CheckPlan, CheckResult};
use zeroshot_protocol::event::{Level, Origin};
use zeroshot_protocol::link::Report;
use zeroshot_protocol::project::Check;

use self::attempt::Attempt;
use self::attribution::Unattributed;
pub use self::gate::{Failures, Verdict};
use self::known_files::KnownFiles;
pub use self::listener::Listener;
use crate::differ::{Action, Change, listed};
use crate::digest::digest;
use crate::file_times::ChangeTime;
use crate::home::Homes;
use crate::run::{Logger, Run};
use crate::workspace::{Reviews, differ};

pub struct Checks<'a> {
    run: &'a Run,
    homes: &'a Homes<'a>,
    reviews: &'a Reviews<'a>,
    /// Checks share the workspace, so one runs at a time.
    lock: Mutex<()>,
    /// This worker's results that can be reused.
    results: RefCell<Vec<CheckResult>>,
    /// By name, the latest attempt that an agent requested, and when it ended.
    requested: RefCell<HashMap<String, (Instant, Attempt)>>,
    known: RefCell<Option<KnownFiles>>,
    unattributed: RefCell<Vec<Unattributed>>,
    /// The gate's latest verdict and its tree, until an agent works again.
    verdict: RefCell<Option<(String, Verdict)>>,
    /// How many agents may still touch the files.
    agents: Cell<usize>,
    /// How often their CLIs have shown that they do something.
    activity: Cell<u64>,
    /// No file is newer than this.
    last_write: Cell<SystemTime>,
}

/// While this lives, the agent may touch the files.
pub struct AtWork<'a>(&'a Cell<usize>);

impl Drop for AtWork<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

/// What a result belongs to, beside its check.
struct Subject {
    change: Change,
    environment: String,
    is_on_old_code: bool,
}

impl Subject {
    fn tree(&self) -> &str {
        &self.change.root.tree
    }

    fn has(&self, check: &Check, result: &CheckResult) -> bool {
        is_of(check, self.tree(), result)
            && result.environment == self.environment
            && result.is_on_old_code == self.is_on_old_code
    }
}

fn is_of(check: &Check, tree: &str, result: &CheckResult) -> bool {
    result.tree == tree && result.name == check.name && result.command == digest(&check.run)
}

impl<'a> Checks<'a> {
    pub fn new(run: &'a Run, homes: &'a Homes<'a>, reviews: &'a Reviews<'a>) -> Self {
        Self {
            run,
            homes,
            reviews,
            lock: Mutex::new(()),
            results: RefCell::default(),
            requested: RefCell::default(),
            known: RefCell::default(),
            unattributed: RefCell::default(),
            verdict: RefCell::default(),
            agents: Cell::new(0),
            activity: Cell::new(0),
            last_write: Cell::new(UNIX_EPOCH),
        }
    }

    /// Must be called as soon as an agent is due to start, so that no other takes itself for the last.
    pub fn count_agent(&self) -> AtWork<'_> {
        self.verdict.take();
        self.agents.update(|count| count + 1);
        AtWork(&self.agents)
    }

    pub fn note_activity(&self) {
        self.activity.update(|count| count + 1);
    }

    /// A pass of each check on `tree`, by this worker or an earlier one.
    pub fn passes_on(&self, plan: &CheckPlan, tree: &str) -> Option<Vec<CheckResult>> {
        let pass_of = |check| self.find(plan, |result| is_of(check, tree, result) && !result.is_on_old_code);
        plan.checks.iter().map(pass_of).collect()
    }

    fn stored(&self, plan: &CheckPlan, check: &Check, subject: &Subject) -> Option<CheckResult> {
        self.find(plan, |result| subject.has(check, result))
    }

    fn find(&self, plan: &CheckPlan, is_wanted: impl Fn(&CheckResult) -> bool) -> Option<CheckResult> {
        plan.stored.iter().chain(self.results.borrow().iter()).rfind(|result| is_wanted(result)).cloned()
    }

    fn remember(&self, result: &CheckResult) {
        if result.is_reusable() {
            self.results.borrow_mut().push(result.clone());
        }
    }

    async fn record(&self, result: &CheckResult) {
        self.remember(result);
        self.run.report(Report::Checked(result.clone())).await;
    }

    /// An agent can put a program among the tools, so a result holds only while those stay as they were.
    async fn subject(&self, change: Change) -> anyhow::Result<Subject> {
        let folder = self.run.folder.tools().join("bin");
        let listing = self.run.as_user(move || {
            let mut tools = BTreeMap::new();
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let changed_at = fs::metadata(entry.path()).ok().map(|file| ChangeTime::of(&file));
                tools.insert(entry.file_name().to_string_lossy().into_owned(), changed_at);
            }
            Ok(tools)
        });
        let submodules = BTreeMap::from_iter(change.submodules.iter().map(|(place, staged)| (place, &staged.tree)));
        let facts = json!([self.run.spec.environment, self.run.settings.path, listing.await?, submodules]);
        Ok(Subject { environment: digest(&facts.to_string()), change, is_on_old_code: false })
    }

    async fn ask_differ<T: DeserializeOwned>(&self, action: Action, cancel: &CancellationToken) -> anyhow::Result<T> {
        differ::ask(self.run, action, cancel).await
    }

    /// Makes the files those of `change`, and returns the paths that differed. A stop does not cut this short.
    async fn reset_files(&self, change: &Change) -> anyhow::Result<Vec<String>> {
        self.ask_differ(Action::RollBack(change.clone()), &CancellationToken::new()).await
    }

    async fn undo_writes(&self, check: &Check, change: &Change) -> anyhow::Result<Vec<String>> {
        let undone = self.reset_files(change).await?;
        if !undone.is_empty() {
            self.last_write.set(SystemTime::now());
            self.log(&format!(
                "What {} wrote is no part of the change, and is undone: {}",
                check.name,
                listed(&undone)
            ))
            .await;
        }
        Ok(undone)
    }

    /// Python and other tools tell a file's versions apart by its size and its time in whole seconds. So each version
    /// gets a second of its own, or a check could run what was compiled from the one before.
    async fn switch_to(&self, change: &Change) -> anyhow::Result<()> {
        /// The clock of file times may be this far behind.
        const CLOCK_LAG: Duration = Duration::from_millis(20);
        let second = self.last_write.get().duration_since(UNIX_EPOCH)?.as_secs();
        let next_second = UNIX_EPOCH + Duration::from_secs(second + 1) + CLOCK_LAG;
        if let Ok(wait) = next_second.duration_since(SystemTime::now()) {
            tokio::time::sleep(wait.min(Duration::from_secs(1) + CLOCK_LAG)).await;
        }
        self.reset_files(change).await?;
        self.last_write.set(SystemTime::now());
        Ok(())
    }

    /// Does `work` on the files of `other`, and then puts those of `own` back, also after an error or a stop.
    async fn on_other_files<T>(
        &self,
        own: &Change,
        other: &Change,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        if own.root.tree == other.root.tree {
            return work.await;
        }
        let outcome = match self.switch_to(other).await {
            Ok(()) => work.await,
            Err(error) => Err(error),
        };
        self.switch_to(own).await?;
        outcome
    }

    async fn log(&self, text: &str) {
        Logger::new(self.run, Origin::Check, None).messages(vec![(Level::Info, format!("{text}\n"))]).await;
    }
}
