//! An agent CLI and its provider. Which pairs there are is not the language's concern.

use serde::Serialize;

use crate::name::{Invalid, Name};
use crate::string_enum::string_enum;
use crate::tagged::tagged;

string_enum!(Provider {
    OpenAi = "openai",
    Anthropic = "anthropic",
    Google = "google",
    OpenRouter = "openrouter",
    Bedrock = "bedrock",
    Foundry = "foundry",
    Gateway = "gateway",
    GitHub = "github",
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Lane {
    pub harness: Name,
    pub provider: Provider,
}

tagged! {
    struct LaneSlots {
        "harness" => harness: Name,
        "provider" => provider: Provider,
    }
    impl Lane = build;
}

impl LaneSlots {
    fn build(&mut self) -> Result<Lane, Invalid> {
        Ok(Lane { harness: self.harness.take()?, provider: self.provider.take()? })
    }
}
