//! The server's own workflows. Their graphs are put together from the pieces in `data/`.

mod expand;
mod outline;
mod pieces;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use zeroshot_graph::{Diagram, Graph, Role};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Workflow {
    #[default]
    Auto,
    Quick,
    Reviewed,
    Careful,
    Debug,
}

/// What becomes of the change: nothing, a branch, a pull request, or a merged one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Delivery {
    None,
    Push,
    Pr,
    Merge,
}

impl Workflow {
    pub const ALL: [Self; 5] = [Self::Auto, Self::Quick, Self::Reviewed, Self::Careful, Self::Debug];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Quick => "quick",
            Self::Reviewed => "reviewed",
            Self::Careful => "careful",
            Self::Debug => "debug",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Auto => "One short call reads the task and picks one of the other workflows.",
            Self::Quick => "One agent and the project's checks, for small and plain edits.",
            Self::Reviewed => "One agent makes the change, and two independent reviewers judge it.",
            Self::Careful => "Plans first, and adds a security review.",
            Self::Debug => "Reproduces the fault with a failing test, mends it, and has that reviewed.",
        }
    }

    /// Its input is `{"task": TEXT}`.
    pub fn graph(self, delivery: Delivery) -> Value {
        let graph = pieces::outline_of(self, delivery).and_then(|outline| expand::graph(&outline));
        graph.expect("the data files are part of the program, and a test builds every graph")
    }
}

impl Delivery {
    pub const ALL: [Self; 4] = [Self::None, Self::Push, Self::Pr, Self::Merge];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Push => "push",
            Self::Pr => "pr",
            Self::Merge => "merge",
        }
    }
}

/// The runtime plan in which `agent`, a `{harness, provider, model, connections?}`, does all of a graph's work. `token`
/// is the key and the field of the connection that delivery uses. A graph that cannot be read gets no bindings.
pub fn runtime_for(graph: &Value, agent: &Value, token: Option<(&str, &str)>) -> Value {
    let mut for_agent = json!({"kind": "agent", "model": agent["model"]});
    if !agent["connections"].is_null() {
        for_agent["connections"] = agent["connections"].clone();
    }
    let connections = token.map_or(json!({}), |(key, field)| json!({key: [field]}));
    let mut nodes = Map::new();
    if let Ok(graph) = Graph::deserialize(graph) {
        for (node, role) in Diagram::of(&graph, &Value::Null).work() {
            let binding = match role {
                Role::GitDelivery => json!({"kind": "git_delivery", "connections": connections}),
                Role::CommentDelivery => json!({"kind": "comment_delivery", "connections": connections}),
                // Client 10.19 knows no other binding for the nodes that the server answers.
                Role::Step | Role::Verifier | Role::Conductor | Role::Request | Role::Rule => for_agent.clone(),
            };
            nodes.insert(node.to_string(), binding);
        }
    }
    json!({"harness": agent["harness"], "provider": agent["provider"], "size": "medium", "nodes": nodes})
}
