//! The short form in which the data files write a graph. It leaves out the types and the bindings, which follow from
//! the names of the state's fields.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Node {
    Seq {
        name: String,
        children: Vec<Node>,
    },
    /// It waits for all its children.
    Par {
        name: String,
        children: Vec<Node>,
    },
    Loop {
        name: String,
        rounds: u64,
        until: Option<Guard>,
        children: Vec<Node>,
    },
    /// Without an `otherwise`, the graph goes on if no guard holds.
    Choice {
        name: String,
        branches: Vec<Branch>,
        otherwise: Option<Box<Node>>,
    },
    /// A choice with one branch.
    If {
        name: String,
        when: Condition,
        then: Box<Node>,
    },
    /// It does nothing.
    Skip {
        name: String,
    },
    Step(Agent),
    Verifier(Agent),
    /// A verifier that accepts or rejects the change, and is tried twice.
    Review(Agent),
    Delivery(GitDelivery),
    /// After a delivery, its output is the receipt, in place of `reads`.
    Succeed {
        name: String,
        reads: Vec<String>,
    },
    Fail {
        reason: String,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Agent {
    pub name: String,
    /// By default `workflow.NAME@1`.
    pub worker: Option<String>,
    /// The files in `prompts/` that make up its instructions.
    pub prompts: Vec<String>,
    /// The state's fields that are its input.
    #[serde(default)]
    pub reads: Vec<String>,
    /// The state's fields that are its output.
    #[serde(default)]
    pub writes: Vec<String>,
    #[serde(default)]
    pub signals: BTreeMap<String, Vec<String>>,
    pub timeout_ms: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct GitDelivery {
    pub name: String,
    pub worker: String,
    pub reads: Vec<String>,
    /// The state's field that gets its diagnostic.
    pub message_to: String,
    /// What follows it, and may read its receipt.
    pub then: Box<Node>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Branch {
    pub when: Guard,
    pub then: Node,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Condition {
    Always,
    #[serde(untagged)]
    Guard(Guard),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Guard {
    /// The node has any error.
    Error(String),
    /// A node, one of its signals, and a label.
    Signal([String; 3]),
    /// A group, its control, and a label.
    Group([String; 3]),
    Any(Vec<Guard>),
    Not(Box<Guard>),
}
