//! What differs between agent CLIs: what a plan may ask of one, how it is started, and what its output means.
//! Each CLI has one module that implements [`Harness`]. No I/O.

mod claude;
mod codex;
mod copilot;
mod gemini;
mod opencode;
mod pi;

mod access;
mod address;
mod admission;
mod connections;
mod provider;
mod reserved;
mod transcript;
mod turn;

use anyhow::Context;
use serde_json::Value;
use zeroshot_graph::{AgentBinding, Lane, Provider};
use zeroshot_protocol::event::Usage;
use zeroshot_protocol::spending::Tokens;

pub use self::access::{Access, is_model_key, key_fields, provider_url};
pub use self::admission::{admit, problems_in, unpriced_model};
pub use self::connections::{connections_in, connections_of, declared_connections, needed_connections};
pub use self::provider::Fields;
pub use self::reserved::Reserved;
pub use self::transcript::{Ending, Outage, Progress, Transcript};
pub use self::turn::{Launch, Turn, Variables};

/// Admission, discovery, the pages and the worker know of no agent but through this list.
pub const ALL: &[&dyn Harness] =
    &[&codex::Codex, &claude::Claude, &copilot::Copilot, &pi::Pi, &opencode::OpenCode, &gemini::Gemini];

/// A CLI that is started once for each turn, and reports on it in JSON.
pub trait Harness: Sync {
    /// The CLI's name in the log.
    fn name(&self) -> &'static str;

    /// The CLI's executable, which is also its name in a plan.
    fn program(&self) -> &'static str;

    fn providers(&self) -> &'static [Provider];

    /// The connection fields that the CLI needs for one of its providers.
    fn fields(&self, provider: Provider) -> Fields {
        provider::usual_fields(provider)
    }

    /// The connection fields from which the CLI takes another address for one of its providers.
    fn address_fields(&self, provider: Provider) -> &'static [&'static str] {
        address::address_fields(provider)
    }

    /// The root of the provider's API, for a node that declares no URL.
    fn usual_url(&self, provider: Provider, variables: &Variables) -> anyhow::Result<String> {
        provider::usual_url(provider, variables)
    }

    /// The connection fields with which the CLI would go to a provider of its own choosing, past the proxy.
    fn rerouting_fields(&self, _: Provider) -> &'static [&'static str] {
        &[]
    }

    /// Whether the CLI replaces this name with that of a model, so that only its requests tell the price.
    fn is_model_alias(&self, _: &str) -> bool {
        false
    }

    /// The tokens in a turn's counts, for a lane that is not proxied.
    fn tokens_in(&self, usage: Usage) -> Tokens {
        usage.into()
    }

    /// The paths in a repository whose settings can deny the agent a tool.
    fn repository_settings(&self) -> &'static [&'static str] {
        &[]
    }

    /// The files and folders from which it resumes a session, relative to the home. They outlast a suspension.
    fn session_paths(&self) -> &'static [&'static str];

    fn reserved(&self) -> Reserved;

    /// Whether the CLI can be told a model's `contextWindow` and `maxTokens`.
    fn takes_token_limits(&self, _: Provider) -> bool {
        false
    }

    /// Refuses anything else in a binding that the CLI cannot honour.
    fn check(&self, _: &AgentBinding) -> Result<(), String> {
        Ok(())
    }

    fn schema_dialect(&self) -> SchemaDialect {
        SchemaDialect::Plain
    }

    /// Says how to start a turn. `variables` hold the node's connections, and get the lane's own variables added.
    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch>;

    /// Reads one event. It must accept JSON of any shape, since the CLIs change their output often.
    fn read(&self, event: &Value, transcript: &mut Transcript);

    /// Whether a turn that failed could succeed if it were continued. A bad request, say, would only fail again.
    fn may_retry(&self, transcript: &Transcript) -> bool {
        transcript.last_error.is_some()
    }
}

/// How a schema spells an optional field.
#[derive(Clone, Copy, PartialEq)]
pub enum SchemaDialect {
    /// The field is not required.
    Plain,
    /// The field is required and may be `null`, as OpenAI's structured outputs demand.
    Strict,
}

pub fn named(program: &str) -> anyhow::Result<&'static dyn Harness> {
    ALL.iter().copied().find(|harness| harness.program() == program).with_context(|| {
        format!("this server has no harness {program}, only {}", Vec::from_iter(programs()).join(", "))
    })
}

pub fn programs() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|harness| harness.program())
}

/// Every lane that a plan may use.
pub fn lanes() -> impl Iterator<Item = Lane> {
    ALL.iter().flat_map(|harness| {
        let lane = |&provider| Some(Lane { harness: harness.program().parse().ok()?, provider });
        harness.providers().iter().filter_map(lane)
    })
}

/// Every name under which some lane takes a field.
pub fn field_names() -> impl Iterator<Item = &'static str> {
    lanes().flat_map(|lane| fields_of(&lane).concat())
}

/// The fields of the lane's default connection, whose key is the provider's name.
pub fn fields_of(lane: &Lane) -> Fields {
    named(lane.harness.as_str()).map_or(&[], |harness| harness.fields(lane.provider))
}
