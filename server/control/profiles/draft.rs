//! A profile's two texts as someone has typed or pasted them, and the problems found in them.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use zeroshot_agents::connections_in;
use zeroshot_graph::{Diagram, Edition, Graph, Name, Role, RuntimePlan};
use zeroshot_protocol::json;
use zeroshot_protocol::submission::check_name_count;

use crate::readable::indented;

/// A longer line must have been pasted, so reformatting it disturbs nobody's typing.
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
struct GraphAndRuntime<'a> {
    #[serde(borrow)]
    graph: &'a RawValue,
    runtime: &'a RawValue,
}

pub struct Findings {
    pub problems: Vec<String>,
    /// `None` if the graph could not be parsed.
    pub graph: Option<Graph>,
    /// The plan as bare JSON, which a form can edit even if it is invalid.
    pub written_plan: Value,
    /// The variables that the plan's connections need.
    pub variables: BTreeSet<String>,
}

impl Draft {
    /// Splits a text that holds both graph and plan, pretty-prints JSON that came on one line, and adds a missing plan.
    pub fn normalized(self) -> Self {
        let clean = |text: String| {
            let text = text.trim_start_matches('\u{feff}');
            let is_minified = text.len() > MAX_TYPED_LINE_BYTES && !text.trim().contains('\n');
            if is_minified && let Ok(pretty) = indented(text) { pretty } else { text.to_owned() }
        };
        let graph = clean(self.graph);
        let runtime = clean(self.runtime);
        let edition = self.edition;
        let split = |text: &str| {
            let both: GraphAndRuntime = serde_json::from_str(text).ok()?;
            Some(Self { graph: indented(both.graph.get()).ok()?, runtime: indented(both.runtime.get()).ok()?, edition })
        };
        let draft = split(&graph).or_else(|| split(&runtime)).unwrap_or(Self { graph, runtime, edition });
        if draft.runtime.trim().is_empty() { draft.with_bindings_for_graph() } else { draft }
    }

    /// Gives the plan a binding for each of the graph's nodes, and no others. New bindings have no model yet.
    pub fn with_bindings_for_graph(self) -> Self {
        let Ok(graph) = serde_json::from_str(&self.graph) else { return self };
        let written = serde_json::from_str(&self.runtime).ok().filter(|plan: &Value| plan["nodes"].is_object());
        let mut plan = written.unwrap_or_else(|| json!({"harness": "codex", "provider": "openai", "size": "medium"}));
        let figure = Diagram::of(&graph, &Value::Null);
        let binding = |(node, role): (&Name, Role)| {
            (node.to_string(), plan["nodes"].get(node.as_str()).cloned().unwrap_or_else(|| default_binding(role)))
        };
        plan["nodes"] = Value::Object(figure.work().map(binding).collect());
        Self { runtime: format!("{plan:#}"), ..self }
    }

    pub fn check(&self) -> Findings {
        let written_plan: Value = serde_json::from_str(&self.runtime).unwrap_or_default();
        let (plan, mut problems) = self.plan(&written_plan);
        let graph = match json::parse::<Graph>("graph", &self.graph) {
            Ok(mut graph) => {
                graph.edition = self.edition;
                Some(graph)
            }
            Err(problem) => {
                problems.insert(0, problem.to_string());
                None
            }
        };
        if let Some(graph) = &graph
            && let Err(errors) = zeroshot_graph::check(graph, plan.as_ref())
        {
            problems.extend(errors.into_problems());
        }
        let mut variables = BTreeSet::new();
        if let Some(plan) = &plan {
            variables.extend(connections_in(plan).into_values().flatten());
            if let Err(problem) = check_name_count(variables.iter().map(String::as_str)) {
                problems.push(problem);
            }
            problems.extend(zeroshot_agents::problems_in(plan));
        }
        Findings { problems, graph, written_plan, variables }
    }

    /// Parsing stops at the first error, so missing models are reported separately, and filled in for the parser.
    fn plan(&self, written: &Value) -> (Option<RuntimePlan>, Vec<String>) {
        if written.get("model").is_some() {
            let problem = "runtime: this is a uniform runtime, and a profile binds each node. Clear the text to start \
                           such a plan, or have `zeroshot profile set` expand it";
            return (None, vec![problem.to_owned()]);
        }
        let mut completed = written.clone();
        let mut problems = Vec::new();
        if let Some(bindings) = completed.get_mut("nodes").and_then(Value::as_object_mut) {
            for (node, binding) in bindings {
                if binding["model"] == "" {
                    problems.push(format!("node {node}: choose a model for it"));
                    binding["model"] = "any".into();
                }
            }
        }
        let text = if problems.is_empty() { self.runtime.clone() } else { completed.to_string() };
        let plan = json::parse("runtime", &text);
        if let Err(problem) = &plan
            && !self.runtime.trim().is_empty()
        {
            problems.push(problem.to_string());
        }
        (plan.ok(), problems)
    }
}

fn default_binding(role: Role) -> Value {
    match role {
        // Client 10.19 refuses a request binding.
        Role::Step | Role::Verifier | Role::Conductor | Role::Request => json!({"kind": "agent", "model": ""}),
        Role::Rule => json!({"kind": "agent", "model": "unused"}),
        Role::GitDelivery => json!({"kind": "git_delivery", "connections": {"github": ["GH_TOKEN"]}}),
        Role::CommentDelivery => json!({"kind": "comment_delivery", "connections": {"github": ["GH_TOKEN"]}}),
    }
}
