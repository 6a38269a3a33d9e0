//! What the interpreter asks for, and what it is told.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::name::Name;
use crate::string_enum::string_enum;

/// A batch of actions is to be carried out in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Stop a running execution, whose outcome no longer matters. These come first in a batch.
    Cancel {
        execution: u64,
        reason: CancelReason,
    },
    /// Nothing is running and work is about to start: the workspace may be saved.
    Checkpoint(Boundary),
    Start(Execution),
    /// The last action of a run. Every execution has been settled or cancelled by then.
    Finish(Ending),
}

/// A point in a run at which nothing is running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boundary {
    /// The executable node, or the outermost `par` or `map`, that is about to start.
    pub node: Name,
    pub loop_iterations: Vec<u64>,
}

/// One attempt at one visit of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Execution {
    /// From 1, in the order of starting.
    pub number: u64,
    pub node: Name,
    /// Numbers the node with its map indices, from 1. Iterations and attempts share an instance.
    pub instance: u64,
    /// The item of each map around the node, outermost first, from 0.
    pub map_indices: Vec<u64>,
    /// The iteration of each loop around the node, outermost first, from 1.
    pub loop_iterations: Vec<u64>,
    pub attempt: u64,
    pub input: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// A value of the contract's response type.
    Answer(Value),
    Error(NodeError),
}

string_enum!(NodeError { Crash = "crash", Malformed = "malformed", Refusal = "refusal", Timeout = "timeout" });

string_enum!(CancelReason { ParallelJoin = "parallel_join", MapTerminal = "map_terminal" });

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Succeeded {
        output: Value,
    },
    Failed {
        node: Name,
        reason: Name,
    },
    /// The graph cannot go on, and reached no terminal node that could say so.
    Broken {
        cause: String,
    },
}
