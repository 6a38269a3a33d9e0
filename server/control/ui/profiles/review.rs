//! A draft as its pages show it: the drawing, the form, and its errors.

use std::collections::BTreeSet;

use askama::Template;
use askama::filters::HtmlSafe;
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_graph::{Diagram, Effort, Lane, Name, Role};

use crate::profiles::{Draft, Findings};
use crate::ui::components::Status;
use crate::ui::drawing::{Drawing, NodeStates};

#[derive(Default, Template)]
#[template(path = "profiles/review.html")]
pub struct Review {
    problems: Vec<String>,
    is_blank: bool,
    /// Whether the runtime plan binds other nodes than the graph has.
    has_node_mismatch: bool,
    pub drawing: Option<Drawing>,
    pub agents: Vec<Agent>,
    /// The fields that a run's input must have.
    pub input: Vec<Name>,
    /// The variables that a run needs.
    pub variables: BTreeSet<String>,
}

impl HtmlSafe for Review {}

impl Review {
    pub fn of(draft: &Draft) -> Self {
        let Findings { problems, graph, written_plan, variables } = draft.check();
        let Some(graph) = graph else {
            return Self { problems, is_blank: draft.graph.trim().is_empty(), ..Self::default() };
        };
        let diagram = Diagram::of(&graph, &Value::Null);
        let bound =
            written_plan["nodes"].as_object().map(|nodes| BTreeSet::from_iter(nodes.keys().map(String::as_str)));
        let nodes = diagram
            .work()
            .filter(|(_, role)| matches!(role, Role::Step | Role::Verifier | Role::Request) && bound.is_some());
        let agents = Vec::from_iter(nodes.map(|(node, _)| Agent::from_plan(&written_plan, node)));
        let named = agents.iter().filter(|agent| !agent.model.is_empty());
        let nodes = named.map(|agent| (agent.node.clone(), Status::Idle.badge(&agent.model).into())).collect();
        Self {
            problems,
            is_blank: false,
            has_node_mismatch: bound
                .is_some_and(|bound| bound != diagram.work().map(|(node, _)| node.as_str()).collect()),
            drawing: Some(Drawing::new(&diagram, &NodeStates { nodes, ..NodeStates::default() })),
            agents,
            input: graph.required_input().cloned().collect(),
            variables,
        }
    }

    /// The required input fields with empty values, for the user to fill in.
    pub fn blank_input(&self) -> String {
        format!("{:#}", Value::from_iter(self.input.iter().map(|field| (field.as_str(), ""))))
    }
}

/// A node's binding, read leniently: the form must also be able to correct an invalid plan.
pub struct Agent {
    pub node: Name,
    pub lane: Option<Lane>,
    pub model: String,
    pub effort: Option<Effort>,
}

impl Agent {
    fn from_plan(plan: &Value, node: &Name) -> Self {
        let binding = &plan["nodes"][node.as_str()];
        let default_lane = json!({"harness": plan["harness"], "provider": plan["provider"]});
        let lane = if binding["lane"].is_null() { &default_lane } else { &binding["lane"] };
        Self {
            node: node.clone(),
            lane: Lane::deserialize(lane).ok().filter(|lane| zeroshot_agents::lanes().any(|offered| offered == *lane)),
            model: binding["model"].as_str().unwrap_or_default().to_owned(),
            effort: Effort::deserialize(&binding["effort"]).ok(),
        }
    }

    /// Each lane, the variables that may hold its key, and whether it is this agent's.
    fn lanes(&self) -> impl Iterator<Item = (Lane, String, bool)> {
        zeroshot_agents::lanes().map(|lane| {
            let variables = zeroshot_agents::fields_of(&lane).concat().join(" ");
            let is_chosen = self.lane.as_ref() == Some(&lane);
            (lane, variables, is_chosen)
        })
    }

    fn efforts(&self) -> [(Effort, bool); Effort::ALL.len()] {
        Effort::ALL.map(|effort| (effort, self.effort == Some(effort)))
    }
}
