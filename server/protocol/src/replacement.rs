//! The runtime that a resume puts in place of the earlier one.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::submission::InvalidSubmission;

/// The fields of a uniform runtime that belong to the plan, and not to each binding.
const PLAN_FIELDS: [&str; 5] = ["harness", "provider", "size", "maxConcurrency", "workspaceCheckpoints"];
/// These do nothing here, and a uniform runtime has them whether or not its user wrote them.
const IGNORED_FIELDS: [&str; 2] = ["activeMemory", "globalAgents"];

#[derive(Clone, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", deny_unknown_fields)]
pub enum Replacement {
    Exact {
        runtime: Value,
    },
    /// One binding for every agent. Most of what it leaves unset is `null`.
    Uniform {
        runtime: Map<String, Value>,
    },
}

impl Replacement {
    /// The successor's plan, which has yet to be checked. A uniform runtime keeps the deliveries, and those of the
    /// plan's own settings that it leaves unset.
    pub fn applied_to(self, mut plan: Value) -> Result<Value, InvalidSubmission> {
        let mut uniform = match self {
            Self::Exact { runtime } => return Ok(runtime),
            Self::Uniform { runtime } => runtime,
        };
        uniform.retain(|field, value| !value.is_null() && !IGNORED_FIELDS.contains(&field.as_str()));
        if let Some(missing) = ["harness", "provider", "model"].into_iter().find(|field| !uniform.contains_key(*field))
        {
            return Err(InvalidSubmission::Invalid(format!("runtime: missing field `{missing}`")));
        }
        for (field, value) in PLAN_FIELDS.into_iter().filter_map(|field| uniform.remove_entry(field)) {
            plan[field] = value;
        }
        uniform.insert("kind".to_owned(), json!("agent"));
        let bindings = plan["nodes"].as_object_mut().into_iter().flat_map(Map::values_mut);
        for binding in bindings.filter(|binding| binding["kind"] == "agent") {
            *binding = uniform.clone().into();
        }
        Ok(plan)
    }
}
