//! A Git delivery's answer: the receipt for the graph, and the diagnostic for the next agent.

use serde_json::{Value, json};
use zeroshot_graph::GitWorker;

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

    /// The remote's words may have times and the IDs of commits and requests in them.
    pub fn declined(words: &str) -> Self {
        let steady = words.split_whitespace().filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
        let message = format!("The remote declined the push: {words}");
        Self { outcome: "repair_required", message, obstacle: steady.collect() }
    }

    pub fn success(worker: GitWorker, message: String) -> Self {
        Self::new(worker.success(), message)
    }
}

pub fn answer(branch: &Branch, worker: GitWorker, Verdict { outcome, message, .. }: Verdict) -> Value {
    let (run, facts) = (branch.errand.run, branch.facts.borrow());
    let (repository, base) = (&run.spec.source.repository, &run.spec.source.branch);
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
    // The templates' instructions refer to the first two labels.
    let message = format!(
        "sourceRevision: {}\nreviewBaseRevision: {}\nrepository: {repository}\ntargetBranch: {base}\nrunBranch: {}\n\
         headRevision: {}\npullRequestId: {}\n\n{}",
        run.spec.source.revision,
        facts.review_base,
        branch.name,
        facts.head,
        facts.pull,
        run.answer_redactor.mask(&message),
    );
    json!({"output": output, "signals": {"delivery": outcome}, "diagnostic": {"message": message}})
}
