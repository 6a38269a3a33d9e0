//! A run that is on hold: only a person or the clock can let it go on.
//!
//! These types are part of the ledger's stored format. Times are Unix milliseconds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zeroshot_graph::{Contract, Labels, Name, Type, ValueMismatch};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    /// The node that waits, or for a pause the one that is held back.
    pub node: String,
    /// The execution that waits. A pause has none.
    pub execution: Option<u64>,
    pub since: i64,
    /// When a question expires, or a wait for a time ends.
    pub until: Option<i64>,
    pub kind: HoldKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HoldKind {
    /// Of the Git tree that a delivery is about to push.
    Approval {
        tree: String,
    },
    Question(Box<Question>),
    Time,
    Pause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub text: String,
    pub signals: BTreeMap<Name, Labels>,
    pub output: Type,
}

impl Hold {
    /// Unique among a run's attempts.
    pub fn id(&self) -> String {
        format!("hold-{}-{}", self.since, self.execution.unwrap_or(0))
    }

    pub fn question(&self) -> Option<&Question> {
        match &self.kind {
            HoldKind::Question(question) => Some(question),
            _ => None,
        }
    }

    /// Whether later clients see the run as `suspended`, and can let it go on.
    pub fn is_suspension(&self) -> bool {
        matches!(self.kind, HoldKind::Question(_) | HoldKind::Pause)
    }
}

impl Question {
    /// Checks an answer, and returns its signals and output. Either may be `null` where it would be empty.
    pub fn accept(&self, signals: &Value, output: &Value) -> Result<(Value, Value), ValueMismatch> {
        let signals = if signals.is_null() { json!({}) } else { signals.clone() };
        let output = match (&self.output, output) {
            (Type::Record { .. }, Value::Null) => json!({}),
            (Type::Null, Value::Object(fields)) if fields.is_empty() => Value::Null,
            _ => output.clone(),
        };
        let contract =
            Contract::Verifier { output: self.output.clone(), signals: self.signals.clone(), diagnostic: Type::Null };
        contract.response_type().check(&json!({"signals": signals, "output": output, "diagnostic": null}))?;
        Ok((signals, output))
    }
}
