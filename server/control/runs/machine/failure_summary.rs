//! Explains why a graph came to a `fail` node, whose own reason is one word.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde_json::Value;
use zeroshot_graph::{Contract, Execution, Name};
use zeroshot_protocol::diagnostic::DeliveryHeading;
use zeroshot_protocol::event::{Completion, Failure};
use zeroshot_protocol::text::abridge;

const SHOWN_VERDICTS: usize = 3;
const MAX_VERDICT_BYTES: usize = 3000;

#[derive(Default)]
pub struct FailureSummary {
    running: HashMap<u64, Running>,
    /// By node instance: its latest outcome, if that was a failure or a verifier's verdict.
    latest: HashMap<u64, Entry>,
    count: u64,
}

struct Running {
    instance: u64,
    node: Name,
    is_verifier: bool,
}

struct Entry {
    /// Later outcomes have higher numbers.
    order: u64,
    is_failure: bool,
    text: String,
}

impl FailureSummary {
    pub fn started(&mut self, execution: &Execution, contract: &Contract) {
        let is_verifier = matches!(contract, Contract::Verifier { .. });
        let running = Running { instance: execution.instance, node: execution.node.clone(), is_verifier };
        self.running.insert(execution.number, running);
    }

    pub fn ended(&mut self, execution: u64, completion: &Completion) {
        let Some(Running { instance, node, is_verifier }) = self.running.remove(&execution) else { return };
        let text = match completion {
            Completion::Failure { error, cause } => format!("Node {node} failed: {error}: {cause}"),
            Completion::Answer(answer) if is_verifier => {
                let message = diagnostic_message(&answer["diagnostic"]);
                let verdict = format!("{node} last answered {}: {message}", answer["signals"]);
                abridge(&verdict, MAX_VERDICT_BYTES).into_owned()
            }
            Completion::Answer(_) => {
                self.latest.remove(&instance);
                return;
            }
        };
        self.count += 1;
        let is_failure = matches!(completion, Completion::Failure { .. });
        self.latest.insert(instance, Entry { order: self.count, is_failure, text });
    }

    /// The latest failure that no later answer has replaced.
    pub fn latest_failure(&self) -> Option<&str> {
        let failures = self.latest.values().filter(|entry| entry.is_failure);
        failures.max_by_key(|entry| entry.order).map(|entry| entry.text.as_str())
    }

    /// Its cause is the latest failure that no later answer has replaced, or else the latest verdicts.
    pub fn failure_at(&self, fail_node: &Name, reason: &Name) -> Failure {
        let mut entries = Vec::from_iter(self.latest.values());
        entries.sort_by_key(|entry| Reverse(entry.order));
        let mut cause = format!("The graph ended at its node {fail_node}");
        if let Some(failure) = self.latest_failure() {
            cause += &format!(". {failure}");
        } else {
            for verdict in entries.iter().take(SHOWN_VERDICTS) {
                cause += &format!("; {}", verdict.text);
            }
        }
        Failure { reason: reason.to_string(), cause }
    }
}

/// A diagnostic in words, without the heading with which a delivery's begins.
pub fn diagnostic_message(diagnostic: &Value) -> String {
    match diagnostic["message"].as_str() {
        Some(text) => DeliveryHeading::strip(text).to_owned(),
        None => diagnostic.to_string(),
    }
}
