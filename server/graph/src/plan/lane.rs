//! Which agent CLI goes with which provider.

use serde::Serialize;

use crate::name::{Invalid, require};
use crate::tagged::tagged;
use crate::words::words;

words!(Harness { Codex = "codex", Claude = "claude", Pi = "pi", Copilot = "copilot" });
words!(Provider {
    OpenAi = "openai",
    Anthropic = "anthropic",
    OpenRouter = "openrouter",
    Bedrock = "bedrock",
    Gateway = "gateway",
    GitHub = "github",
});

/// An agent CLI, with a provider that it can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Lane {
    pub harness: Harness,
    pub provider: Provider,
}

impl Lane {
    pub fn all() -> impl Iterator<Item = Self> {
        let lanes_of = |&harness| Provider::ALL.iter().filter_map(move |&provider| Self::new(harness, provider).ok());
        Harness::ALL.iter().flat_map(lanes_of)
    }

    pub(super) fn new(harness: Harness, provider: Provider) -> Result<Self, Invalid> {
        let pairs = match provider {
            Provider::OpenAi => matches!(harness, Harness::Codex | Harness::Pi),
            Provider::Anthropic => matches!(harness, Harness::Claude | Harness::Pi),
            Provider::OpenRouter | Provider::Bedrock | Provider::Gateway => harness != Harness::Copilot,
            Provider::GitHub => harness == Harness::Copilot,
        };
        require!(pairs, "the harness {harness} cannot use the provider {provider}");
        Ok(Self { harness, provider })
    }
}

tagged! {
    struct LaneSlots {
        "harness" => harness: Harness,
        "provider" => provider: Provider,
    }
    impl Lane = build;
}

impl LaneSlots {
    fn build(&mut self) -> Result<Lane, Invalid> {
        Lane::new(self.harness.take()?, self.provider.take()?)
    }
}
