//! The nodes that the server answers at once from what it knows, so that no model decides how a change is reviewed.

use serde_json::json;
use zeroshot_graph::{Execution, Rule};
use zeroshot_protocol::checks::Finding;
use zeroshot_protocol::event::{Completion, Event, Failure, Reason};

use super::checks::Objection;
use super::{Machine, Next, Transition, fail};

impl Machine {
    /// `None` if the graph goes on.
    pub(super) fn apply_rule(&mut self, transition: &mut Transition, execution: Execution, rule: Rule) -> Option<Next> {
        let completion = match rule {
            Rule::Critical => self.critical_paths(),
            Rule::Tally => match self.tally() {
                Ok(completion) => completion,
                Err(failure) => return Some(fail(failure)),
            },
        };
        let number = execution.number;
        transition.record(Event::ExecutionStarted(execution));
        self.on_ended(transition, number, Some(completion));
        None
    }

    /// The gate has had the files assessed if the project names any critical path.
    fn critical_paths(&self) -> Completion {
        let findings = self.progress.evidence.findings();
        let finding = findings.iter().find(|finding| matches!(finding, Finding::CriticalPaths(_)));
        let merged_base = self.progress.delivery_state.merged_base.as_ref();
        Completion::Answer(json!({
            "signals": {"change": if finding.is_some() { "critical" } else { "ordinary" }},
            "output": {"base": merged_base.unwrap_or(&self.config.submission.source.revision)},
            "diagnostic": {"message": finding.map(|finding| finding.describe(str::to_owned)).unwrap_or_default()},
        }))
    }

    /// Another round of work would not help a reviewer that cannot answer, so that ends the run.
    fn tally(&self) -> Result<Completion, Failure> {
        let mut findings = Vec::new();
        for (node, objection) in &self.progress.evidence.objections {
            match objection {
                Objection::Rejected(message) => findings.push(format!("## {node}\n\n{message}")),
                Objection::NoAnswer => {
                    let failure = self.progress.failure_summary.latest_failure();
                    let cause = failure.map(|failure| format!(". {failure}")).unwrap_or_default();
                    return Err(Reason::ReviewUnanswered.because(format!("The review {node} has no verdict{cause}")));
                }
            }
        }
        Ok(Completion::Answer(json!({
            "signals": {"reviews": if findings.is_empty() { "clear" } else { "rejected" }},
            "output": {"findings": findings.join("\n\n")},
            "diagnostic": {"message": ""},
        })))
    }
}
