//! A profile's two texts as someone has typed or pasted them, and all that can be said about them.

use std::collections::BTreeSet;

use askama::Template;
use askama::filters::HtmlSafe;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use zeroshot_graph::{Effort, Figure, Graph, Lane, Name, Rejection, Role, RuntimePlan};
use zeroshot_protocol::json;
use zeroshot_protocol::secrets::lane_connection;
use zeroshot_protocol::submission::{check_name_count, connections_in};

use crate::supervisor::unsupported_in;
use crate::ui::drawing::{Drawing, Looks};
use crate::ui::parts::{Mark, indented};

/// A longer one was pasted, so laying it out moves nobody's cursor.
const MAX_TYPED_LINE_BYTES: usize = 300;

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
    /// The plan is for other nodes than the graph has.
    is_misfit: bool,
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
    /// Takes apart a text that holds both, lays out what came on one line, and starts a plan for a graph without one.
    pub fn tidied(self) -> Self {
        let clean = |text: String| {
            let text = text.trim_start_matches('\u{feff}');
            let is_packed = text.len() > MAX_TYPED_LINE_BYTES && !text.trim().contains('\n');
            is_packed.then(|| indented(text).ok()).flatten().unwrap_or_else(|| text.to_owned())
        };
        let (graph, runtime) = (clean(self.graph), clean(self.runtime));
        let split = |text: &str| {
            let both: Both = serde_json::from_str(text).ok()?;
            Some(Self { graph: indented(both.graph.get()).ok()?, runtime: indented(both.runtime.get()).ok()? })
        };
        let draft = split(&graph).or_else(|| split(&runtime)).unwrap_or(Self { graph, runtime });
        if draft.runtime.trim().is_empty() { draft.fitted() } else { draft }
    }

    /// With a binding for each of the graph's nodes, and no other. New ones lack their models.
    pub fn fitted(self) -> Self {
        let Ok(graph) = serde_json::from_str(&self.graph) else { return self };
        let written = serde_json::from_str(&self.runtime).ok().filter(|plan: &Value| plan["nodes"].is_object());
        let mut plan = written.unwrap_or_else(|| json!({"harness": "codex", "provider": "openai", "size": "medium"}));
        let figure = Figure::of(&graph, &Value::Null);
        let binding = |(node, role): (&Name, Role)| {
            (node.to_string(), plan["nodes"].get(node.as_str()).cloned().unwrap_or_else(|| first_binding(role)))
        };
        plan["nodes"] = Value::Object(figure.work().map(binding).collect());
        Self { runtime: format!("{plan:#}"), ..self }
    }

    pub fn review(&self) -> Review {
        let written: Value = serde_json::from_str(&self.runtime).unwrap_or_default();
        let (plan, mut problems) = self.plan(&written);
        let graph = match json::parse::<Graph>("graph", &self.graph) {
            Ok(graph) => graph,
            Err(problem) => {
                problems.insert(0, problem.to_string());
                return Review { problems, is_blank: self.graph.trim().is_empty(), ..Review::default() };
            }
        };
        let variables = BTreeSet::from_iter(plan.iter().flat_map(|plan| connections_in(plan).into_values().flatten()));
        problems
            .extend(zeroshot_graph::check(&graph, plan.as_ref()).err().into_iter().flat_map(Rejection::into_problems));
        problems.extend(check_name_count(variables.iter().map(String::as_str)).err());
        problems.extend(plan.iter().flat_map(unsupported_in));

        let figure = Figure::of(&graph, &Value::Null);
        let bound = written["nodes"].as_object().map(|nodes| BTreeSet::from_iter(nodes.keys().map(String::as_str)));
        let is_agent = |role| matches!(role, Role::Step | Role::Verifier) && bound.is_some();
        let nodes = figure.work().filter(|(_, role)| is_agent(*role));
        let agents = Vec::from_iter(nodes.map(|(node, _)| Agent::bound_in(&written, node)));
        let named = agents.iter().filter(|agent| !agent.model.is_empty());
        let nodes = named.map(|agent| (agent.node.clone(), Mark::Idle.saying(&agent.model).into())).collect();
        Review {
            problems,
            is_blank: false,
            is_misfit: bound.is_some_and(|bound| bound != figure.work().map(|(node, _)| node.as_str()).collect()),
            drawing: Some(Drawing::new(&figure, &Looks { nodes, ..Looks::default() })),
            agents,
            input: graph.required_input().cloned().collect(),
            variables,
        }
    }

    /// Reading stops at the first fault, so models that are yet to be chosen are told of apart.
    fn plan(&self, written: &Value) -> (Option<RuntimePlan>, Vec<String>) {
        if written.get("model").is_some() {
            let problem = "runtime: this is a uniform runtime, and a profile binds each node. Clear the text to start \
                           such a plan, or have `zeroshot profile set` expand it";
            return (None, vec![problem.to_owned()]);
        }
        let (mut completed, mut problems) = (written.clone(), Vec::new());
        let bindings = completed.get_mut("nodes").and_then(Value::as_object_mut).into_iter().flatten();
        for (node, binding) in bindings.filter(|(_, binding)| binding["model"] == "") {
            problems.push(format!("node {node}: choose a model for it"));
            binding["model"] = "any".into();
        }
        let plan =
            json::parse("runtime", &if problems.is_empty() { self.runtime.clone() } else { completed.to_string() });
        problems.extend(plan.as_ref().err().filter(|_| !self.runtime.trim().is_empty()).map(ToString::to_string));
        (plan.ok(), problems)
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

    /// Each lane, the variables that may hold its key, and whether it is this agent's.
    fn lanes(&self) -> impl Iterator<Item = (Lane, String, bool)> {
        Lane::all()
            .filter(|lane| zeroshot_worker::can_drive(lane.harness) || self.lane == Some(*lane))
            .map(|lane| (lane, lane_connection(lane).1.concat().join(" "), self.lane == Some(lane)))
    }

    fn efforts(&self) -> [(Effort, bool); Effort::ALL.len()] {
        Effort::ALL.map(|effort| (effort, self.effort == Some(effort)))
    }
}

fn first_binding(role: Role) -> Value {
    match role {
        Role::Step | Role::Verifier => json!({"kind": "agent", "model": ""}),
        Role::GitDelivery => json!({"kind": "git_delivery", "connections": {"github": ["GH_TOKEN"]}}),
        Role::CommentDelivery => json!({"kind": "comment_delivery", "connections": {"github": ["GH_TOKEN"]}}),
    }
}
