//! A profile's two texts as someone has typed or pasted them, and all that can be said about them.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use zeroshot_agents::connections_in;
use zeroshot_graph::{Diagram, Edition, Graph, GraphErrors, Name, Role, RuntimePlan};
use zeroshot_protocol::json;
use zeroshot_protocol::submission::check_name_count;

use crate::readable::indented;

/// A longer one was pasted, so laying it out moves nobody's cursor.
const MAX_TYPED_LINE_BYTES: usize = 300;

#[derive(Deserialize)]
pub struct Draft {
    pub graph: String,
    pub runtime: String,
    #[serde(default)]
    pub edition: Edition,
}

/// What `zeroshot profile show` prints, or a submission.
#[derive(Deserialize)]
struct Both<'a> {
    #[serde(borrow)]
    graph: &'a RawValue,
    runtime: &'a RawValue,
}

pub struct Findings {
    pub problems: Vec<String>,
    /// If it could be read.
    pub graph: Option<Graph>,
    /// The plan as bare JSON, which a form can mend even where it is wrong.
    pub written_plan: Value,
    /// Those that its connections need.
    pub variables: BTreeSet<String>,
}

impl Draft {
    /// Takes apart a text that holds both, lays out what came on one line, and starts a plan for a graph without one.
    pub fn tidied(self) -> Self {
        let clean = |text: String| {
            let text = text.trim_start_matches('\u{feff}');
            let is_packed = text.len() > MAX_TYPED_LINE_BYTES && !text.trim().contains('\n');
            is_packed.then(|| indented(text).ok()).flatten().unwrap_or_else(|| text.to_owned())
        };
        let (graph, runtime, edition) = (clean(self.graph), clean(self.runtime), self.edition);
        let split = |text: &str| {
            let both: Both = serde_json::from_str(text).ok()?;
            Some(Self { graph: indented(both.graph.get()).ok()?, runtime: indented(both.runtime.get()).ok()?, edition })
        };
        let draft = split(&graph).or_else(|| split(&runtime)).unwrap_or(Self { graph, runtime, edition });
        if draft.runtime.trim().is_empty() { draft.fitted() } else { draft }
    }

    /// With a binding for each of the graph's nodes, and no other. New ones lack their models.
    pub fn fitted(self) -> Self {
        let Ok(graph) = serde_json::from_str(&self.graph) else { return self };
        let written = serde_json::from_str(&self.runtime).ok().filter(|plan: &Value| plan["nodes"].is_object());
        let mut plan = written.unwrap_or_else(|| json!({"harness": "codex", "provider": "openai", "size": "medium"}));
        let figure = Diagram::of(&graph, &Value::Null);
        let binding = |(node, role): (&Name, Role)| {
            (node.to_string(), plan["nodes"].get(node.as_str()).cloned().unwrap_or_else(|| first_binding(role)))
        };
        plan["nodes"] = Value::Object(figure.work().map(binding).collect());
        Self { runtime: format!("{plan:#}"), ..self }
    }

    pub fn examine(&self) -> Findings {
        let written_plan: Value = serde_json::from_str(&self.runtime).unwrap_or_default();
        let (plan, mut problems) = self.plan(&written_plan);
        let mut graph = json::parse::<Graph>("graph", &self.graph)
            .inspect_err(|problem| problems.insert(0, problem.to_string()))
            .ok();
        graph.iter_mut().for_each(|graph| graph.edition = self.edition);
        let rejection = graph.as_ref().and_then(|graph| zeroshot_graph::check(graph, plan.as_ref()).err());
        let variables = BTreeSet::from_iter(plan.iter().flat_map(|plan| connections_in(plan).into_values().flatten()));
        problems.extend(rejection.into_iter().flat_map(GraphErrors::into_problems));
        problems.extend(check_name_count(variables.iter().map(String::as_str)).err());
        problems.extend(plan.iter().flat_map(zeroshot_agents::problems_in));
        Findings { problems, graph, written_plan, variables }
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

fn first_binding(role: Role) -> Value {
    match role {
        Role::Step | Role::Verifier => json!({"kind": "agent", "model": ""}),
        Role::GitDelivery => json!({"kind": "git_delivery", "connections": {"github": ["GH_TOKEN"]}}),
        Role::CommentDelivery => json!({"kind": "comment_delivery", "connections": {"github": ["GH_TOKEN"]}}),
    }
}
