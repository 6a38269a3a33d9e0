//! Which of a commit's checks count, and what they mean for a delivery.

use super::contexts::{Check, Outcome, WorkflowRun};
use crate::shared::{one_line, waiting};
use crate::{FailedCheck, Readiness};

const MAX_REASON: usize = 200;

pub struct Checks {
    /// The checks that no newer check has replaced.
    current: Vec<Check>,
    /// The required checks that have not reported.
    missing: Vec<String>,
    counts_all: bool,
}

impl Checks {
    /// `runs` has one check for each workflow run. `required` has the names that the base branch asks for, and
    /// `requires_unnamed` tells that it also asks for results which GitHub does not mark as required.
    pub fn new(checks: &[Check], runs: &[Check], required: &[String], requires_unnamed: bool) -> Self {
        let mut current = Vec::new();
        for (position, check) in checks.iter().enumerate() {
            if !is_repeated(checks, position) {
                current.extend(after_newer_runs(check, checks, runs));
            }
        }
        for run in runs.iter().filter(|run| says_more_than_its_jobs(run, checks, runs)) {
            current.extend(after_newer_runs(run, checks, runs));
        }
        let has_reported = |name: &str| {
            current.iter().any(|check| check.is_required && check.name.to_lowercase() == name.to_lowercase())
        };
        let missing = required.iter().filter(|name| !has_reported(name)).cloned().collect();
        let requires_none = required.is_empty() && !checks.iter().any(|check| check.is_required);
        Self { current, missing, counts_all: requires_none || requires_unnamed }
    }

    pub fn counts_all(&self) -> bool {
        self.counts_all
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_empty()
    }

    /// `None` if every check that counts has passed.
    pub fn obstacle(&self) -> Option<Readiness> {
        if self.with(Outcome::Failed).any(|check| self.blocks(check)) {
            let failed = self.with(Outcome::Failed).map(|check| FailedCheck {
                name: check.name.clone(),
                url: check.url.clone(),
                is_blocking: self.blocks(check),
                details: check.details.clone(),
                job: check.id.filter(|_| check.has_log),
            });
            return Some(Readiness::ChecksFailed(failed.collect()));
        }
        if let Some(names) = listed(self.awaited(Outcome::Running).map(|check| check.name.clone())) {
            return Some(Readiness::ChecksRunning(format!("checks: {names}")));
        }
        if let Some(names) = listed(self.awaited(Outcome::Held).map(name_and_reason)) {
            return Some(waiting(format!("someone to approve or act on checks: {names}")));
        }
        if let Some(names) = listed(self.awaited(Outcome::Cancelled).map(name_and_reason)) {
            return Some(waiting(format!("another run of checks that were cancelled or did not start: {names}")));
        }
        let names = listed(self.missing.iter().cloned())?;
        Some(waiting(format!("required checks that have not reported: {names}")))
    }

    fn with(&self, outcome: Outcome) -> impl Iterator<Item = &Check> {
        self.current.iter().filter(move |check| check.outcome == outcome)
    }

    fn counts(&self, check: &Check) -> bool {
        self.counts_all || check.is_required
    }

    /// A job has no check until the jobs before it end, so any workflow may yet bring a missing check.
    fn awaited(&self, outcome: Outcome) -> impl Iterator<Item = &Check> {
        self.with(outcome).filter(|check| self.counts(check) || (!self.missing.is_empty() && check.run.is_some()))
    }

    /// An optional job that fails can cancel a required job of its matrix.
    fn blocks(&self, failed: &Check) -> bool {
        let is_sibling = |other: &Check| other.run.is_some() && other.run == failed.run;
        self.counts(failed) || self.with(Outcome::Cancelled).any(|other| other.is_required && is_sibling(other))
    }
}

/// A workflow that runs twice on a commit leaves both results of each job.
fn is_repeated(checks: &[Check], position: usize) -> bool {
    fn identity(check: &Check) -> impl PartialEq {
        let trigger = check.run.as_ref().map(|run| (&run.workflow, &run.event));
        (&check.name, trigger, check.id.is_some(), check.is_required)
    }
    let check = &checks[position];
    checks
        .iter()
        .enumerate()
        .any(|(at, other)| (other.id, at) > (check.id, position) && identity(other) == identity(check))
}

/// A run shows what its jobs cannot: that it is held or queued, could not start, or has more jobs to come.
fn says_more_than_its_jobs(run: &Check, checks: &[Check], runs: &[Check]) -> bool {
    if runs.iter().any(|other| replaces(other, run, false)) {
        return false;
    }
    let mut jobs = checks.iter().filter(|check| check.run == run.run);
    match run.outcome {
        Outcome::Running | Outcome::Held => !jobs.any(|job| matches!(job.outcome, Outcome::Running | Outcome::Held)),
        _ => jobs.next().is_none(),
    }
}

/// A newer run of a workflow cancels the older one, and a job that always runs then fails there. Neither result
/// says anything of the code.
fn after_newer_runs(check: &Check, checks: &[Check], runs: &[Check]) -> Option<Check> {
    if matches!(check.outcome, Outcome::Passed | Outcome::Running) {
        return Some(check.clone());
    }
    let was_cancelled = check.outcome == Outcome::Cancelled
        || runs.iter().any(|run| run.run == check.run && run.outcome == Outcome::Cancelled);
    let newer = Vec::from_iter(checks.iter().chain(runs).filter(|other| replaces(other, check, was_cancelled)));
    if newer.iter().any(|other| other.outcome == Outcome::Running) {
        Some(Check { outcome: Outcome::Running, ..check.clone() })
    } else if was_cancelled && !newer.is_empty() {
        None
    } else {
        Some(check.clone())
    }
}

/// Runs for different events may test different things, but one can cancel the other.
fn replaces(newer: &Check, older: &Check, across_events: bool) -> bool {
    let (Some(WorkflowRun { database_id, event, workflow }), Some(older)) = (&newer.run, &older.run) else {
        return false;
    };
    *workflow == older.workflow && *database_id > older.database_id && (across_events || *event == older.event)
}

fn name_and_reason(check: &Check) -> String {
    match one_line(&check.details, MAX_REASON) {
        reason if reason.is_empty() => check.name.clone(),
        reason => format!("{} ({reason})", check.name),
    }
}

fn listed(names: impl Iterator<Item = String>) -> Option<String> {
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then(|| names.join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::super::contexts::{Context, Suite};
    use super::*;

    /// `state` is a conclusion, or the status of a check that has none yet.
    fn suite(run: u64, state: &str) -> Value {
        let is_over = !matches!(state, "QUEUED" | "WAITING");
        json!({
            "status": if is_over { "COMPLETED" } else { state }, "conclusion": is_over.then_some(state),
            "workflowRun": {"databaseId": run, "event": "pull_request", "workflow": {"name": "CI"}},
        })
    }

    fn job(run: u64, name: &str, state: &str) -> Value {
        let suite = suite(run, state);
        json!({
            "__typename": "CheckRun", "databaseId": run * 10, "name": name, "isRequired": false,
            "status": suite["status"], "conclusion": suite["conclusion"], "checkSuite": suite,
        })
    }

    fn with(mut value: Value, pointer: &str, part: Value) -> Value {
        let (parent, field) = pointer.rsplit_once('/').unwrap();
        value.pointer_mut(parent).unwrap()[field] = part;
        value
    }

    fn required(job: Value) -> Value {
        with(job, "/isRequired", true.into())
    }

    fn annotated(job: Value, message: &str) -> Value {
        with(job, "/annotations", json!({"nodes": [null, {"path": ".github", "message": message}]}))
    }

    #[track_caller]
    fn check(jobs: &[Value], suites: &[Value], names: &[&str], expected: &str) {
        let checks = Vec::from_iter(jobs.iter().map(|job| from_value::<Context>(job.clone()).unwrap().into()));
        let runs = suites.iter().filter_map(|suite| from_value::<Suite>(suite.clone()).unwrap().into_check());
        let names = Vec::from_iter(names.iter().map(|name| name.to_string()));
        let obstacle = format!("{:?}", Checks::new(&checks, &Vec::from_iter(runs), &names, false).obstacle());
        assert!(obstacle.contains(expected), "{obstacle}");
    }

    #[test]
    fn all_checks_count_unless_some_are_required() {
        check(&[job(1, "lint", "FAILURE"), job(1, "test", "QUEUED")], &[], &[], "ChecksFailed");
        check(&[job(1, "lint", "SKIPPED"), job(1, "test", "QUEUED")], &[], &[], "ChecksRunning(\"checks: test");
        check(&[job(1, "lint", "FAILURE"), required(job(1, "test", "SUCCESS"))], &[], &[], "None");
        check(&[job(1, "lint", "FAILURE")], &[], &["test"], "not reported: test");
        check(&[required(job(1, "test", "TIMED_OUT"))], &[], &["test"], "ChecksFailed");
    }

    #[test]
    fn a_required_name_matches_in_any_case_but_only_from_the_required_source() {
        let status = json!({"__typename": "StatusContext", "context": "ci", "state": "SUCCESS", "isRequired": true});
        check(&[status], &[], &["CI"], "None");
        check(&[job(1, "test", "SUCCESS")], &[], &["test"], "not reported: test");
    }

    #[test]
    fn the_newest_result_of_a_job_counts() {
        check(&[job(2, "test", "SUCCESS"), job(1, "test", "FAILURE")], &[], &[], "None");
        check(&[job(2, "test", "FAILURE"), job(1, "test", "SUCCESS")], &[], &[], "ChecksFailed");
        let status = json!({"__typename": "StatusContext", "context": "test", "state": "ERROR", "isRequired": false});
        check(&[status, job(1, "test", "SUCCESS")], &[], &[], "ChecksFailed");
    }

    #[test]
    fn a_run_that_was_cancelled_for_a_newer_one_is_no_failure() {
        let (test, gate) = (job(1, "test (matrix)", "CANCELLED"), job(1, "gate", "FAILURE"));
        let cancelled = suite(1, "CANCELLED");
        check(&[test.clone(), gate.clone()], &[cancelled.clone(), suite(2, "QUEUED")], &[], "ChecksRunning");
        check(&[test.clone(), gate.clone(), job(2, "test", "QUEUED")], &[], &[], "ChecksRunning");
        check(&[test.clone(), gate.clone(), job(2, "gate", "SUCCESS")], &[], &[], "None");

        let on_push = with(job(2, "gate", "SUCCESS"), "/checkSuite/workflowRun/event", "push".into());
        check(&[test, gate.clone(), on_push.clone()], &[cancelled], &[], "None");
        check(&[gate, on_push], &[suite(1, "FAILURE")], &[], "ChecksFailed");
    }

    #[test]
    fn what_no_change_can_mend_is_awaited() {
        for (state, expected) in
            [("CANCELLED", "cancelled"), ("STALE", "cancelled"), ("ACTION_REQUIRED", "approve"), ("WAITING", "approve")]
        {
            check(&[job(1, "test", state)], &[suite(1, state)], &[], expected);
        }
        let unpaid = annotated(job(1, "test", "FAILURE"), "The job was not started because of a spending limit");
        check(&[unpaid], &[], &[], "did not start: test (.github: The job was not started because of a spending");
    }

    #[test]
    fn a_cancellation_that_the_code_caused_is_a_failure() {
        let hung = annotated(job(1, "test", "CANCELLED"), "The job has exceeded the maximum execution time of 5m");
        check(&[hung], &[suite(1, "CANCELLED")], &[], "ChecksFailed");
        check(&[required(job(1, "stable", "CANCELLED")), job(1, "beta", "FAILURE")], &[], &[], "ChecksFailed");
    }

    #[test]
    fn a_workflow_run_counts_before_it_has_jobs() {
        check(&[], &[suite(1, "ACTION_REQUIRED")], &[], "approve or act on checks: CI");
        check(&[], &[suite(1, "ACTION_REQUIRED")], &["test"], "approve or act on checks: CI");
        check(&[], &[suite(1, "STARTUP_FAILURE")], &[], "ChecksFailed");
        check(&[job(1, "build", "SUCCESS")], &[suite(1, "QUEUED")], &[], "ChecksRunning");
        check(&[job(2, "test", "SUCCESS")], &[suite(1, "STARTUP_FAILURE"), suite(2, "SUCCESS")], &[], "None");
        check(&[], &[json!({"status": "QUEUED", "workflowRun": null})], &[], "None");
    }
}
