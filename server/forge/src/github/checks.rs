//! A commit's check runs and statuses.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::shared::waiting;
use crate::{FailedCheck, Readiness};

#[derive(Deserialize)]
#[serde(tag = "__typename", rename_all_fields = "camelCase")]
pub enum Context {
    CheckRun {
        database_id: Option<u64>,
        name: String,
        status: String,
        conclusion: Option<String>,
        details_url: Option<String>,
        #[serde(default)]
        check_suite: serde_json::Value,
        is_required: bool,
    },
    StatusContext {
        context: String,
        state: String,
        target_url: Option<String>,
        is_required: bool,
    },
}

#[derive(PartialEq)]
enum Verdict {
    Passed,
    Failed,
    Pending,
}

struct Check<'a> {
    name: &'a str,
    url: &'a Option<String>,
    run: Option<u64>,
    /// Its workflow and the event that started it, since jobs of one name may be in several.
    workflow: [Option<&'a str>; 2],
    is_required: bool,
    verdict: Verdict,
}

impl<'a> From<&'a Context> for Check<'a> {
    fn from(context: &'a Context) -> Self {
        match context {
            Context::CheckRun { database_id, name, status, conclusion, details_url, check_suite, is_required } => {
                let run = &check_suite["workflowRun"];
                let workflow = [run["workflow"]["name"].as_str(), run["event"].as_str()];
                let verdict = match conclusion.as_deref().filter(|_| status == "COMPLETED") {
                    None => Verdict::Pending,
                    Some("SUCCESS" | "NEUTRAL" | "SKIPPED") => Verdict::Passed,
                    Some(_) => Verdict::Failed,
                };
                Self { name, url: details_url, run: *database_id, workflow, is_required: *is_required, verdict }
            }
            Context::StatusContext { context, state, target_url, is_required } => {
                let verdict = match state.as_str() {
                    "SUCCESS" => Verdict::Passed,
                    "ERROR" | "FAILURE" => Verdict::Failed,
                    _ => Verdict::Pending,
                };
                Self {
                    name: context,
                    url: target_url,
                    run: None,
                    workflow: [None; 2],
                    is_required: *is_required,
                    verdict,
                }
            }
        }
    }
}

/// `None` if every required check has passed. `expected` has those that the base branch asks for by name.
pub fn obstacle<'a>(contexts: &'a [Context], expected: impl Iterator<Item = &'a str>) -> Option<Readiness> {
    let checks = newest(contexts);
    let with = |verdict| checks.iter().filter(move |check| check.verdict == verdict);
    if with(Verdict::Failed).any(|check| check.is_required) {
        let failed = with(Verdict::Failed).map(|check| FailedCheck {
            name: check.name.to_owned(),
            url: check.url.clone().unwrap_or_default(),
            is_required: check.is_required,
            job: check.run,
        });
        return Some(Readiness::ChecksFailed(failed.collect()));
    }
    let silent = expected.filter(|name| !checks.iter().any(|check| check.is_required && check.name == *name));
    let pending = with(Verdict::Pending).filter(|check| check.is_required).map(|check| check.name);
    let mut names = Vec::from_iter(pending.chain(silent));
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then(|| waiting(format!("required checks: {}", names.join(", "))))
}

/// A workflow that runs twice on a commit leaves both results. IDs grow with time.
fn newest(contexts: &[Context]) -> Vec<Check<'_>> {
    let mut checks = Vec::from_iter(contexts.iter().map(Check::from));
    checks.sort_by_key(|check| check.run);
    let mut newest = BTreeMap::new();
    for check in checks {
        newest.insert((check.name, check.workflow, check.run.is_some(), check.is_required), check);
    }
    newest.into_values().collect()
}
