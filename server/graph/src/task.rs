//! What an executable node asks of its worker.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::name::{Labels, Name};
use crate::types::Type;

/// The worker of a verifier that reads only the task. No check holds it back, since the work is still to come.
pub(crate) const CONDUCTOR_WORKER: &str = "workflow.conductor@1";

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    /// Present for agents, absent for delivery.
    pub instructions: Option<String>,
    pub contract: Contract,
    /// The time that each attempt may take.
    pub timeout_ms: Option<u64>,
}

/// The shape of a worker's answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind")]
pub enum Contract {
    #[serde(rename = "worker")]
    Step { output: Type },
    #[serde(rename = "verifier")]
    Verifier { output: Type, signals: BTreeMap<Name, Labels>, diagnostic: Type },
}

impl Contract {
    /// A step's output, or a verifier's record of `output`, `signals` and `diagnostic`.
    pub fn response_type(&self) -> Type {
        match self {
            Self::Step { output } => output.clone(),
            Self::Verifier { output, signals, diagnostic } => Type::record([
                (Name::known("output"), output.clone()),
                (Name::known("signals"), signals_type(signals)),
                (Name::known("diagnostic"), diagnostic.clone()),
            ]),
        }
    }
}

pub(crate) fn signals_type(signals: &BTreeMap<Name, Labels>) -> Type {
    Type::record(signals.iter().map(|(name, labels)| (name.clone(), Type::Enum { values: labels.clone() })))
}
