//! What a binding tells its agent's CLI beyond the model and the effort.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::name::{Invalid, require};

const MAX_CONFIG_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub context_window: Option<u64>,
    pub max_tokens: Option<u64>,
    pub config: HarnessConfig,
}

/// Arguments and settings in the CLI's own terms.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct HarnessConfig {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub options: Map<String, Value>,
}

impl HarnessConfig {
    pub(super) fn checked(self) -> Result<Self, Invalid> {
        let fits = serde_json::to_vec(&self).is_ok_and(|json| json.len() <= MAX_CONFIG_BYTES);
        require!(fits, "`harnessConfig` may take at most {MAX_CONFIG_BYTES} bytes as JSON");
        require!(
            !self.args.iter().any(|argument| argument.contains('\0')),
            "`harnessConfig.args` may hold no NUL character"
        );
        Ok(self)
    }
}
