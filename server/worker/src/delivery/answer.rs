//! A Git delivery's answer: the output for the graph, and the diagnostic for the next agent.

use serde_json::{Value, json};
use zeroshot_graph::GitWorker;
use zeroshot_protocol::diagnostic::DeliveryHeading;

use super::publish::Branch;

pub struct Verdict {
    pub outcome: &'static str,
    pub message: String,
    /// What stands in the way, without the details that differ each time that it does.
    pub obstacle: String,
}

impl Verdict {
    pub fn new(outcome: &'static str, message: String) -> Self {
        Self { outcome, obstacle: message.clone(), message }
    }

    /// The obstacle leaves out words with digits, since the remote's message may hold times and IDs.
    pub fn declined(reason: &str) -> Self {
        let stable = reason.split_whitespace().filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
        let message = format!("The remote declined the push: {reason}");
        Self { outcome: "repair_required", message, obstacle: stable.collect() }
    }

    pub fn success(worker: GitWorker, message: String) -> Self {
        Self::new(worker.success(), message)
    }
}

pub fn answer(branch: &Branch, worker: GitWorker, Verdict { outcome, message, .. }: Verdict) -> Value {
    let run = branch.context.run;
    let facts = branch.facts.borrow();
    let repository = &run.spec.source.repository;
    let base = &run.spec.source.branch;
    let mut output = json!({
        "version": worker.version, "mode": worker.mode, "outcome": outcome,
        "repository": repository, "targetBranch": base, "headRevision": facts.head,
    });
    for (field, value) in
        [("headBranch", &branch.name), ("pullRequestId", &facts.pull), ("mergeRevision", &facts.merge)]
    {
        if worker.fields.contains(&field) {
            output[field] = value.as_str().into();
        }
    }
    let heading = DeliveryHeading {
        source_revision: &run.spec.source.revision,
        review_base_revision: &facts.review_base,
        repository,
        target_branch: base,
        run_branch: &branch.name,
        head_revision: &facts.head,
        pull_request_id: &facts.pull,
    };
    let message = heading.prepend_to(&run.answer_redactor.mask(&message));
    json!({"output": output, "signals": {"delivery": outcome}, "diagnostic": {"message": message}})
}
