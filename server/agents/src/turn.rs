//! One turn of an agent, and how its CLI is started for that turn.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail};
use serde_json::Value;
use zeroshot_protocol::link::Job;

pub type Variables = BTreeMap<String, String>;

pub struct Turn<'a> {
    pub job: &'a Job,
    pub prompt: &'a str,
    /// What the proxy has in place of the [`provider_url`](crate::provider_url). `None` for a lane that is not proxied.
    pub proxy_url: Option<&'a str>,
    pub workspace: &'a Path,
    /// The session's own home folder.
    pub home: &'a Path,
    /// The run's sessions share this folder, which may not exist yet.
    pub cache: &'a Path,
    /// The session to resume.
    pub session: Option<&'a str>,
    /// For a CLI whose caller chooses the ID of a new session.
    pub unused_id: &'a str,
    pub schema: &'a str,
    pub schema_file: &'a Path,
    /// The turn repeats one that ended with [`Ending::KeyRefused`](crate::Ending): the CLI is to give up at once, and
    /// say why.
    pub fail_fast_on_bad_key: bool,
}

impl Turn<'_> {
    /// For a lane that is always proxied.
    pub(crate) fn url(&self) -> anyhow::Result<&str> {
        self.proxy_url.context("the lane has no proxy")
    }

    /// Whether one of the node's connections has this field.
    pub(crate) fn declares(&self, name: &str) -> bool {
        self.job.connections.values().any(|names| names.contains(name))
    }

    /// Refuses a declared field that would send the lane's key, requests or sessions somewhere else.
    pub(crate) fn refuse_fields(&self, names: &[&str]) -> anyhow::Result<()> {
        let lane = &self.job.lane;
        match names.iter().find(|name| self.declares(name)) {
            Some(name) => bail!("{name} cannot be used with {} and the provider {}", lane.harness, lane.provider),
            None => Ok(()),
        }
    }

    pub(crate) fn effort(&self) -> Option<&'static str> {
        self.job.effort.map(|effort| effort.as_str())
    }

    /// The plan's `harnessConfig.args`.
    pub(crate) fn extra_arguments(&self) -> impl Iterator<Item = &str> {
        self.job.tuning.config.args.iter().map(String::as_str)
    }

    /// `defaults`, overridden by the plan's `harnessConfig.options`.
    pub(crate) fn settings(&self, mut defaults: Value) -> Value {
        merge(&mut defaults, Value::Object(self.job.tuning.config.options.clone()));
        defaults
    }
}

fn merge(base: &mut Value, changes: Value) {
    match (base, changes) {
        (Value::Object(base), Value::Object(changes)) => {
            for (key, change) in changes {
                merge(base.entry(key).or_insert(Value::Null), change);
            }
        }
        (base, change) => *base = change,
    }
}

#[derive(Default)]
pub struct Launch {
    pub arguments: Vec<String>,
    /// Files to write before the CLI starts, by their paths in the home folder.
    pub files: Vec<(&'static str, Value)>,
    /// Replaces the turn's prompt, for a CLI that needs some characters escaped.
    pub prompt: Option<String>,
    /// JSON-RPC requests, of which the first is sent at once. Without any, standard input is the prompt.
    pub calls: Vec<Value>,
}

impl Launch {
    pub(crate) fn with<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Self {
        Self { arguments: arguments.into_iter().map(String::from).collect(), ..Self::default() }
    }
}

pub(crate) fn flag<'a>(name: &'a str, value: Option<&'a str>) -> impl Iterator<Item = &'a str> {
    value.into_iter().flat_map(move |value| [name, value])
}

/// Sets the variables that the run has not set.
pub(crate) fn set_defaults(variables: &mut Variables, defaults: &[(&str, &str)]) {
    for (name, value) in defaults {
        variables.entry((*name).to_owned()).or_insert_with(|| (*value).to_owned());
    }
}
