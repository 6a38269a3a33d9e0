//! Explains why a graph came to a `fail` node, whose own reason is one word.

use std::collections::HashMap;

use serde_json::Value;
use zeroshot_graph::{Contract, Execution, Name};
use zeroshot_protocol::event::Completion;
use zeroshot_protocol::text::abridge;

const SHOWN_VERDICTS: usize = 3;

/// Each node instance's last word, if that was a failure or a verdict.
#[derive(Default)]
pub struct Evidence {
    running: HashMap<u64, Witness>,
    last_words: HashMap<u64, (u64, Word)>,
    heard: u64,
}

struct Witness {
    instance: u64,
    node: Name,
    is_verifier: bool,
}

enum Word {
    Failure(String),
    Verdict(String),
}

impl Evidence {
    pub fn started(&mut self, execution: &Execution, contract: &Contract) {
        let is_verifier = matches!(contract, Contract::Verifier { .. });
        let witness = Witness { instance: execution.instance, node: execution.node.clone(), is_verifier };
        self.running.insert(execution.number, witness);
    }

    pub fn ended(&mut self, execution: u64, completion: &Completion) {
        let Some(Witness { instance, node, is_verifier }) = self.running.remove(&execution) else { return };
        let word = match completion {
            Completion::Failure { error, cause } => Word::Failure(format!("Node {node} failed: {error}: {cause}")),
            Completion::Answer(answer) if is_verifier => {
                let verdict = format!(
                    "{node} last answered {}: {}",
                    answer["signals"],
                    diagnostic_message(&answer["diagnostic"])
                );
                Word::Verdict(abridge(&verdict, 3000).into_owned())
            }
            Completion::Answer(_) => return drop(self.last_words.remove(&instance)),
        };
        self.heard += 1;
        self.last_words.insert(instance, (self.heard, word));
    }

    /// The latest failure that was not made good, or else the latest verdicts.
    pub fn cause(self, fail_node: &Name) -> String {
        let mut words = Vec::from_iter(self.last_words.into_values());
        words.sort_by_key(|(order, word)| std::cmp::Reverse((matches!(word, Word::Failure(_)), *order)));
        let mut cause = format!("The graph ended at its node {fail_node}");
        for (_, word) in words.into_iter().take(SHOWN_VERDICTS) {
            match word {
                Word::Failure(failure) => return format!("{cause}. {failure}"),
                Word::Verdict(verdict) => cause += &format!("; {verdict}"),
            }
        }
        cause
    }
}

/// A diagnostic in words, without the heading with which a delivery's begins.
pub fn diagnostic_message(diagnostic: &Value) -> String {
    match diagnostic["message"].as_str() {
        Some(text) if text.starts_with("sourceRevision: ") => {
            text.split_once("\n\n").map_or(text, |(_, rest)| rest).to_owned()
        }
        Some(text) => text.to_owned(),
        None => diagnostic.to_string(),
    }
}
