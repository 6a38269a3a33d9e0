//! Which results stand in for a run of a check, and which earlier checks must run before one.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs;

use serde_json::json;
use zeroshot_protocol::checks::{CheckPlan, CheckResult};
use zeroshot_protocol::project::Check;

use crate::differ::Change;
use crate::digest::digest;
use crate::file_times::ChangeTime;
use crate::run::Run;

/// What a result belongs to, beside its check.
pub(super) struct Subject {
    pub change: Change,
    pub environment: String,
    pub is_on_old_code: bool,
}

impl Subject {
    /// An agent can put a program among the tools, so a result holds only while those stay as they were.
    pub async fn of(run: &Run, change: Change) -> anyhow::Result<Self> {
        let folder = run.folder.tools().join("bin");
        let listing = run.as_user(move || {
            let mut tools = BTreeMap::new();
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let changed_at = fs::metadata(entry.path()).ok().map(|file| ChangeTime::of(&file));
                tools.insert(entry.file_name().to_string_lossy().into_owned(), changed_at);
            }
            Ok(tools)
        });
        let submodules = BTreeMap::from_iter(change.submodules.iter().map(|(place, staged)| (place, &staged.tree)));
        let facts = json!([run.spec.environment, run.settings.path, listing.await?, submodules]);
        Ok(Self { environment: digest(&facts.to_string()), change, is_on_old_code: false })
    }

    pub fn tree(&self) -> &str {
        &self.change.root.tree
    }
}

#[derive(Default)]
pub struct Results {
    /// This worker's that can be reused.
    reusable: RefCell<Vec<CheckResult>>,
    /// By the check's name.
    last_runs: RefCell<HashMap<String, LastRun>>,
}

struct LastRun {
    tree: String,
    /// Whether it wrote anything in the workspace, such as a build that later checks use.
    has_output: bool,
}

impl Results {
    /// A pass of each check on `tree`, in any environment of this run: a worker that only merges has none of its own.
    pub fn passes_on(&self, plan: &CheckPlan, tree: &str) -> Option<Vec<CheckResult>> {
        plan.checks.iter().map(|check| self.find(plan, check, tree, |result| !result.is_on_old_code)).collect()
    }

    pub(super) fn stored(&self, plan: &CheckPlan, check: &Check, subject: &Subject) -> Option<CheckResult> {
        self.find(plan, check, subject.tree(), |result| {
            result.environment == subject.environment && result.is_on_old_code == subject.is_on_old_code
        })
    }

    fn find(
        &self,
        plan: &CheckPlan,
        check: &Check,
        tree: &str,
        is_wanted: impl Fn(&CheckResult) -> bool,
    ) -> Option<CheckResult> {
        let command = digest(&check.run);
        let is_of_check = |result: &CheckResult| result.name == check.name && result.command == command;
        let own = self.reusable.borrow();
        let mut results = plan.stored.iter().chain(own.iter());
        results.rfind(|result| result.tree == tree && is_of_check(result) && is_wanted(result)).cloned()
    }

    pub(super) fn remember(&self, result: &CheckResult) {
        if result.is_reusable() {
            self.reusable.borrow_mut().push(result.clone());
        }
    }

    pub(super) fn note_run(&self, check: &Check, subject: &Subject, has_output: bool) {
        self.last_runs.borrow_mut().insert(check.name.clone(), LastRun { tree: subject.tree().to_owned(), has_output });
    }

    /// The earlier checks that must run first, or `check` could test a build of other files, or find none.
    pub(super) fn prerequisites<'a>(&self, plan: &'a CheckPlan, check: &Check, subject: &Subject) -> Vec<&'a Check> {
        let last_runs = self.last_runs.borrow();
        let is_needed = |earlier: &&Check| match last_runs.get(&earlier.name) {
            Some(last) if last.tree == subject.tree() => false,
            // A check that has tests is a suite, and no build.
            Some(last) if last.has_output && earlier.tests.is_empty() => true,
            _ => !subject.is_on_old_code && self.stored(plan, earlier, subject).is_none(),
        };
        plan.checks.iter().take_while(|earlier| earlier.name != check.name).filter(is_needed).collect()
    }
}
