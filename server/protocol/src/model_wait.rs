//! An agent whose next request to its model must wait: for the provider, or for a higher budget.
//!
//! The proxy holds the request, and the worker hands the wait to control. These types are part of the ledger's stored
//! format. Times are Unix milliseconds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spending::Cost;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelWait {
    pub execution: u64,
    pub obstacle: Obstacle,
    /// When the agent was first held back. A try that fails does not change it.
    pub since: i64,
    /// The time of the next try. Only a person can end a wait that has none.
    pub until: Option<i64>,
    /// The agent has been let go on, and its model has not answered yet.
    pub is_retrying: bool,
    pub progress: AgentProgress,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    Provider {
        cause: String,
    },
    RunBudget(Cost),
    /// The monthly budget of the run's owner.
    UserBudget(Cost),
}

impl Obstacle {
    pub fn is_budget(&self) -> bool {
        !matches!(self, Self::Provider { .. })
    }

    /// It follows the words "Waiting for".
    pub fn what(&self) -> String {
        match self {
            Self::Provider { cause } => format!("the model's provider ({cause})"),
            Self::RunBudget(limit) => format!("someone to raise its budget of {limit}"),
            Self::UserBudget(limit) => format!("an admin to raise its owner's monthly budget of {limit}"),
        }
    }
}

/// What a worker needs to go on with an execution that has waited, perhaps on another worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentProgress {
    /// How many waits the execution has reported.
    pub round: u32,
    /// What is left of the node's timeout, toward which waits do not count.
    pub time_left: Option<Duration>,
    /// Whether the model has answered in this execution, so that the conversation has the task.
    pub has_answered: bool,
    /// Whether the provider's address is known to be right.
    pub has_reached: bool,
    /// For how long the provider has not answered.
    pub outage: Duration,
}

/// Why a worker holds an agent back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blocked {
    Provider {
        cause: String,
        retry_in: Duration,
        /// See [`Allowance::backoffs`]. It is not stored.
        key: String,
        /// For how long other runs with the key would meet the same limit.
        backoff: Option<Duration>,
    },
    Budget,
}

/// What a worker's agents may ask of their models. Each replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    /// What the attempt has spent, as far as control knows.
    pub spent: Cost,
    /// No request starts once the attempt has spent this much.
    pub ceiling: Option<Cost>,
    /// For how long no request is to be sent, by a digest of the provider's address, the key and the model.
    pub backoffs: BTreeMap<String, Duration>,
}
