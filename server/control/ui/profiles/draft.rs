//! A profile's two texts as someone has typed or pasted them, and all that can be said about them.

use std::collections::BTreeSet;

use askama::Template;
use askama::filters::HtmlSafe;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use zeroshot_graph::{Effort, Figure, Graph, Lane, Name, Role, RuntimePlan};
use zeroshot_protocol::json;
use zeroshot_protocol::secrets::lane_connection;

use crate::ui::drawing::{Drawing, Looks};
use crate::ui::parts::{Mark, indented};

#[derive(Deserialize)]
pub struct Draft {
    pub graph: String,
    pub runtime: String,
}

/// What `zeroshot profile show` prints, or a submission.
#[derive(Deserialize)]
struct Both<'a> {
    #[serde(borrow)]
    graph: &'a RawValue,
    runtime: &'a RawValue,
}

#[derive(Default, Template)]
#[template(path = "profiles/review.html")]
pub struct Review {
    pub problems: Vec<String>,
    is_blank: bool,
    pub drawing: Option<Drawing>,
    pub agents: Vec<Agent>,
    /// The fields that a run's input must have.
    pub input: Vec<Name>,
    /// The variables that the client must have.
    pub variables: BTreeSet<String>,
}

impl HtmlSafe for Review {}

/// A node's binding, read leniently: the form is one way to mend a plan that is wrong.
pub struct Agent {
    pub node: Name,
    pub lane: Option<Lane>,
    pub model: String,
    pub effort: Option<Effort>,
}

impl Draft {
    /// Takes apart a text that holds both, and starts a plan for a graph that has none.
    pub fn tidied(self) -> Self {
        let clean = |text: String| text.trim_start_matches('\u{feff}').to_owned();
        let (graph, runtime) = (clean(self.graph), clean(self.runtime));
        let split = |text: &str| {
            let both: Both = serde_json::from_str(text).ok()?;
            Some(Self { graph: indented(both.graph.get()).ok()?, runtime: indented(both.runtime.get()).ok()? })
        };
        let mut draft = split(&graph).or_else(|| split(&runtime)).unwrap_or(Self { graph, runtime });
        if draft.runtime.trim().is_empty()
            && let Ok(graph) = serde_json::from_str(&draft.graph)
        {
            draft.runtime = format!("{:#}", first_plan(&Figure::of(&graph, &Value::Null)));
        }
        draft
    }

    pub fn review(&self) -> Review {
        let graph = json::parse::<Graph>("graph", &self.graph).map_err(|problem| match self.graph.trim() {
            "" => "there is no graph yet".to_owned(),
            _ => problem.to_string(),
        });
        let written: Value = serde_json::from_str(&self.runtime).unwrap_or_default();
        let plan = json::parse::<RuntimePlan>("runtime", &self.runtime).map_err(|problem| match written.get("model") {
            Some(_) => "runtime: this is a uniform runtime, and a profile binds each node. Clear the text to start \
                        such a plan, or have `zeroshot profile set` expand it"
                .to_owned(),
            None => problem.to_string(),
        });
        let mut problems = Vec::from_iter(graph.as_ref().err().cloned());
        problems.extend(plan.as_ref().err().filter(|_| !self.runtime.trim().is_empty()).cloned());
        let Ok(graph) = graph else {
            return Review { problems, is_blank: self.graph.trim().is_empty(), ..Review::default() };
        };
        if let Err(rejection) = zeroshot_graph::check(&graph, plan.as_ref().ok()) {
            problems.extend(rejection.into_problems());
        }

        let figure = Figure::of(&graph, &Value::Null);
        let nodes =
            figure.work().filter(|(_, role)| matches!(role, Role::Step | Role::Verifier) && written.is_object());
        let agents = Vec::from_iter(nodes.map(|(node, _)| Agent::bound_in(&written, node)));
        let named = agents.iter().filter(|agent| !agent.model.is_empty());
        let nodes = named.map(|agent| (agent.node.clone(), Mark::Idle.saying(&agent.model).into())).collect();
        let variables = plan.map(|plan| zeroshot_protocol::submission::connections_in(&plan)).unwrap_or_default();
        Review {
            problems,
            is_blank: false,
            drawing: Some(Drawing::new(&figure, &Looks { nodes, ..Looks::default() })),
            agents,
            input: graph.required_input().cloned().collect(),
            variables: variables.into_values().flatten().collect(),
        }
    }
}

impl Agent {
    fn bound_in(plan: &Value, node: &Name) -> Self {
        let binding = &plan["nodes"][node.as_str()];
        let default_lane = json!({"harness": plan["harness"], "provider": plan["provider"]});
        Self {
            node: node.clone(),
            lane: Lane::deserialize(if binding["lane"].is_null() { &default_lane } else { &binding["lane"] }).ok(),
            model: binding["model"].as_str().unwrap_or_default().to_owned(),
            effort: Effort::deserialize(&binding["effort"]).ok(),
        }
    }

    /// Each lane, the key of the connection that it uses, and whether it is this agent's.
    fn lanes(&self) -> impl Iterator<Item = (Lane, &'static str, bool)> {
        Lane::all().map(|lane| (lane, lane_connection(lane).0, self.lane == Some(lane)))
    }

    fn efforts(&self) -> [(Effort, bool); Effort::ALL.len()] {
        Effort::ALL.map(|effort| (effort, self.effort == Some(effort)))
    }
}

/// Lacks only the models.
fn first_plan(figure: &Figure) -> Value {
    let binding = |role| match role {
        Role::Step | Role::Verifier => json!({"kind": "agent", "model": ""}),
        Role::GitDelivery => json!({"kind": "git_delivery", "connections": {"github": ["GH_TOKEN"]}}),
        Role::CommentDelivery => json!({"kind": "comment_delivery", "connections": {"github": ["GH_TOKEN"]}}),
    };
    let nodes: Map<_, _> = figure.work().map(|(node, role)| (node.to_string(), binding(role))).collect();
    json!({"harness": "codex", "provider": "openai", "size": "medium", "nodes": nodes})
}
