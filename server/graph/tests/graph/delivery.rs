//! The contracts of the workers that need a forge. They are not cases, since a case cannot choose its source.

use serde_json::{Value, json};

use crate::build::*;
use crate::support::{admit, default_plan};

fn admit_delivery(worker: &str, fields: &[&str], outcomes: &[&str], feedback: &str) -> Result<(), String> {
    let (mode, version) = worker.split_once('@').unwrap();
    let labels = |values: &[&str]| json!({"kind": "enum", "values": values});
    let labels =
        [("mode", labels(&[mode])), ("version", labels(&[&format!("v{version}")])), ("outcome", labels(outcomes))];
    let strings = ["repository", "targetBranch", "headRevision"].iter().chain(fields).map(|name| (*name, string()));
    let contract = json!({
        "worker": format!("builtin.git-delivery.{worker}"), "instructions": Value::Null, "attempts": 1,
        "output": record(strings.chain(labels)), "signals": {"delivery": outcomes},
        "diagnostic": record([("message", string())]),
    });
    let graph = graph([with(verifier("deliver"), contract)]);
    let mut plan = default_plan(&graph);
    plan["nodes"]["deliver"] = json!({"kind": "git_delivery", "pullRequestFeedback": feedback});
    admit(&graph, &input(0, ""), &plan).map(drop)
}

#[test]
fn each_forge_worker_has_its_own_contract() {
    let opened = &["pullRequestId"][..];
    let merged = &["pullRequestId", "mergeRevision"][..];
    let merge_outcomes = &["merged", "conflict", "ci_failed"][..];
    let workers = [
        ("pr@1", opened, &["opened"][..], false),
        ("pr@2", opened, &["ready", "conflict", "ci_failed"][..], true),
        ("merge@1", opened, merge_outcomes, false),
        ("merge@2", merged, merge_outcomes, false),
        ("merge@3", merged, merge_outcomes, true),
    ];

    for (worker, fields, outcomes, reads_feedback) in workers {
        assert_eq!(admit_delivery(worker, fields, outcomes, "consider"), Ok(()));
        assert_eq!(admit_delivery(worker, fields, &[outcomes, &["repair_required"]].concat(), "consider"), Ok(()));
        assert_eq!(admit_delivery(worker, fields, outcomes, "ignore").is_ok(), reads_feedback, "{worker}");
        let refusal = admit_delivery(worker, &fields[1..], outcomes, "consider").unwrap_err();
        assert!(refusal.contains("exactly the types of"), "{refusal}");
    }
}
