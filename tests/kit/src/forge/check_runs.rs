//! A commit's checks as GitHub's GraphQL API shows them.
//!
//! Checked against GitHub's schema: a check run with its annotations, suite and workflow. That a held workflow has a
//! suite and no check runs is what users report.

use serde_json::{Value, json};

use super::model::{Check, Ci, Model};
use super::{REPOSITORY, Site};

pub fn contexts(site: Site, model: &Model, commit: &str) -> Vec<Value> {
    let mut contexts = Vec::new();
    for check in model.checks(commit) {
        let plain = context(site, &check);
        match model.ci {
            _ if check.name != "test" => contexts.push(plain),
            _ if model.skips_ci(commit) => {}
            Ci::Held => {}
            Ci::Superseded => {
                contexts.push(ended(plain.clone(), "test", "CANCELLED"));
                contexts.push(ended(plain, "all-green", "FAILURE"));
            }
            _ if model.is_test_external => contexts.push(from_another_app(plain)),
            _ => contexts.push(plain),
        }
    }
    contexts
}

/// An app that runs nothing has a suite too, which stays queued.
pub fn suites(model: &Model) -> Vec<Value> {
    let mut suites = vec![json!({"status": "QUEUED", "conclusion": null, "workflowRun": null})];
    match model.ci {
        Ci::Held => suites.push(suite(1, "COMPLETED", Some("ACTION_REQUIRED"))),
        Ci::Superseded => suites.extend([suite(1, "COMPLETED", Some("CANCELLED")), suite(2, "QUEUED", None)]),
        _ => {}
    }
    suites
}

/// The overall state of a commit's checks, once `test` has finished.
pub fn state(model: &Model, commit: &str) -> Option<Value> {
    let passed = model.test_result(commit).filter(|_| !model.skips_ci(commit))?;
    Some(json!({"state": if passed { "SUCCESS" } else { "FAILURE" }}))
}

fn suite(run: u64, status: &str, conclusion: Option<&str>) -> Value {
    json!({"status": status, "conclusion": conclusion, "workflowRun": workflow_run(run)})
}

fn workflow_run(id: u64) -> Value {
    json!({"databaseId": id, "event": "pull_request", "workflow": {"databaseId": 1, "name": "CI"}})
}

fn context(site: Site, check: &Check) -> Value {
    let url = format!("{}/{REPOSITORY}/actions/runs/1/job/{}", site.base(), check.id);
    let conclusion = check.passed.map(|passed| if passed { "SUCCESS" } else { "FAILURE" });
    // One check reports the older way, as a commit status.
    if check.name == "benchmark" {
        return json!({
            "__typename": "StatusContext", "context": check.name, "state": conclusion.unwrap_or("PENDING"),
            "targetUrl": null, "description": null, "isRequired": check.is_required,
        });
    }
    json!({
        "__typename": "CheckRun", "name": check.name, "databaseId": check.id, "isRequired": check.is_required,
        "status": conclusion.map_or("IN_PROGRESS", |_| "COMPLETED"), "conclusion": conclusion,
        "detailsUrl": url, "title": null, "summary": null, "text": null, "annotations": {"nodes": []},
        "checkSuite": {"workflowRun": workflow_run(1)},
    })
}

fn ended(mut check: Value, name: &str, conclusion: &str) -> Value {
    check["name"] = name.into();
    check["status"] = "COMPLETED".into();
    check["conclusion"] = conclusion.into();
    check
}

fn from_another_app(mut check: Value) -> Value {
    let annotation = json!({"path": "greeting.txt", "message": "Say hello", "location": {"start": {"line": 1}}});
    check["checkSuite"]["workflowRun"] = Value::Null;
    check["detailsUrl"] = "https://ci.test/builds/1".into();
    check["title"] = "One test".into();
    check["summary"] = "The greeting was compared".into();
    check["annotations"]["nodes"] = json!([annotation]);
    check
}
