//! What a CLI is started for, and how.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::bail;
use serde_json::Value;

use crate::link::Job;

pub type Variables = BTreeMap<String, String>;

pub struct Turn<'a> {
    pub job: &'a Job,
    pub prompt: &'a str,
    pub workspace: &'a Path,
    /// The session's own.
    pub home: &'a Path,
    /// The run's sessions share this folder, which may not exist yet.
    pub cache: &'a Path,
    /// The session to resume.
    pub session: Option<&'a str>,
    /// For a CLI that has us name a new session.
    pub unused_id: &'a str,
    pub schema: &'a str,
    pub schema_file: &'a Path,
    /// The turn repeats one that ended with [`Ending::KeyRefused`](super::Ending): the CLI is to give up at once, and
    /// say why.
    pub fail_fast: bool,
}

impl Turn<'_> {
    /// Whether one of the node's connections has this field.
    pub(super) fn declares(&self, name: &str) -> bool {
        self.job.connections.values().any(|names| names.contains(name))
    }

    /// Refuses a declared field that would send the lane's key, requests or sessions somewhere else.
    pub(super) fn refuse_fields(&self, names: &[&str]) -> anyhow::Result<()> {
        let lane = &self.job.lane;
        match names.iter().find(|name| self.declares(name)) {
            Some(name) => bail!("{name} cannot be used with {} and the provider {}", lane.harness, lane.provider),
            None => Ok(()),
        }
    }

    pub(super) fn effort(&self) -> Option<&'static str> {
        self.job.effort.map(|effort| effort.as_str())
    }

    /// The plan's `harnessConfig.args`.
    pub(super) fn extra_arguments(&self) -> impl Iterator<Item = &str> {
        self.job.tuning.config.args.iter().map(String::as_str)
    }

    /// `defaults`, with the plan's `harnessConfig.options` laid over them.
    pub(super) fn settings(&self, mut defaults: Value) -> Value {
        merge(&mut defaults, Value::Object(self.job.tuning.config.options.clone()));
        defaults
    }
}

fn merge(base: &mut Value, changes: Value) {
    match (base, changes) {
        (Value::Object(base), Value::Object(changes)) => {
            changes.into_iter().for_each(|(key, change)| merge(base.entry(key).or_insert(Value::Null), change));
        }
        (base, change) => *base = change,
    }
}

#[derive(Default)]
pub struct Launch {
    pub arguments: Vec<String>,
    /// To be written first, by their paths in the home.
    pub files: Vec<(&'static str, Value)>,
    /// In place of the turn's, for a CLI that would read more into that.
    pub prompt: Option<String>,
    /// JSON-RPC requests, of which the first is sent at once. Without any, standard input is the prompt.
    pub calls: Vec<Value>,
}

impl Launch {
    pub(super) fn with<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Self {
        Self { arguments: arguments.into_iter().map(String::from).collect(), ..Self::default() }
    }
}

pub(super) fn flag<'a>(name: &'a str, value: Option<&'a str>) -> impl Iterator<Item = &'a str> {
    value.into_iter().flat_map(move |value| [name, value])
}

/// Sets the variables that the run has not.
pub(super) fn default_to(variables: &mut Variables, defaults: &[(&str, &str)]) {
    for (name, value) in defaults {
        variables.entry((*name).to_owned()).or_insert_with(|| (*value).to_owned());
    }
}
