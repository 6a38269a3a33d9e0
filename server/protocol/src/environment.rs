//! The hooks and variables that prepare a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zeroshot_graph::{Connections, VariableName};

use crate::context::ContextRepository;

const MAX_SCRIPT_BYTES: usize = 64 << 10;
const MAX_VARIABLES_BYTES: usize = 256 << 10;
/// Linux starts no program that has a longer `NAME=value`.
const MAX_ASSIGNMENT_BYTES: usize = (128 << 10) - 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Environment {
    pub setup: Option<String>,
    pub startup: Option<String>,
    /// Public values, for hooks and agents.
    pub variables: BTreeMap<VariableName, String>,
    /// Secrets, for hooks alone.
    pub connections: Connections,
    pub context_repositories: Vec<ContextRepository>,
}

impl Environment {
    pub fn check(&self) -> Result<(), String> {
        for (hook, script) in [("setup", &self.setup), ("startup", &self.startup)] {
            check_text(hook, script.as_deref().unwrap_or_default(), MAX_SCRIPT_BYTES)?;
        }
        let mut total = 0;
        for (name, value) in &self.variables {
            check_text(&format!("variables.{name}"), value, MAX_ASSIGNMENT_BYTES - name.as_str().len() - 1)?;
            total += name.as_str().len() + value.len();
            if let Some((key, _)) = self.connections.iter().find(|(_, fields)| fields.contains(name)) {
                return Err(format!("environment.variables.{name} is also a field of the connection {key}"));
            }
        }
        if total > MAX_VARIABLES_BYTES {
            return Err(format!("environment.variables hold {total} bytes; the limit is {MAX_VARIABLES_BYTES}"));
        }
        Ok(())
    }
}

fn check_text(field: &str, text: &str, limit: usize) -> Result<(), String> {
    if text.len() > limit {
        Err(format!("environment.{field} is {} bytes long; the limit is {limit}", text.len()))
    } else if text.contains('\0') {
        Err(format!("environment.{field} contains a NUL character"))
    } else {
        Ok(())
    }
}
