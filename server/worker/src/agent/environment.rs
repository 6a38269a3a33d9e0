//! An agent's variables, and how it reaches its model with them.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use zeroshot_agents::{Access, Harness};
use zeroshot_protocol::link::Job;
use zeroshot_protocol::submission::RESERVED_NAMES;

use crate::digest::digest;
use crate::proxy::{Gate, Proxy};
use crate::run::{Run, Variables};

pub struct Environment {
    /// With tokens in place of the lane's keys.
    pub variables: Variables,
    pub gate: Arc<Gate>,
    /// The error is the field that keeps the lane from being proxied.
    pub proxy: Result<Proxy, &'static str>,
}

impl Environment {
    /// `commands` is the folder with `zeroshot-check`, in a project that has checks.
    pub async fn open(
        run: &Run,
        job: &Job,
        harness: &dyn Harness,
        home: &Path,
        tmp: &Path,
        commands: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let mut variables = run.variables(home);
        variables.insert("TMPDIR".to_owned(), tmp.display().to_string());
        if let Some(folder) = commands {
            variables.insert("PATH".to_owned(), format!("{}:{}", folder.display(), run.path()));
        }
        let connections = connection_variables(run, job, harness)?;
        let gate =
            Arc::new(Gate::new(run.models.clone(), key_digest(job, harness, &connections), job.execution.number));
        variables.extend(connections);
        variables.extend(job.variables.clone());
        let proxy = match Access::of(harness, job.lane.provider, &job.connections) {
            Access::Proxied { key_fields } => {
                Ok(Proxy::open(gate.clone(), job, harness, &key_fields, &mut variables).await?)
            }
            Access::Direct { field } => Err(field),
        };
        Ok(Self { variables, gate, proxy })
    }
}

fn connection_variables(run: &Run, job: &Job, harness: &dyn Harness) -> anyhow::Result<Variables> {
    let mut variables = Variables::new();
    let lane_fields = harness.fields(job.lane.provider).concat();
    for (key, name) in job.connections.iter().flat_map(|(key, names)| names.iter().map(move |name| (key, name))) {
        if RESERVED_NAMES.contains(&name.as_str()) {
            bail!("the connection {key} may not set {name}, which the server sets itself");
        }
        let value = run.spec.secrets.field(key, name).with_context(|| format!("{name} has no value"))?;
        // A pasted key often brings a line end along, which no HTTP header can hold.
        let value =
            if lane_fields.contains(&name.as_str()) { value.trim_start_matches('\u{feff}').trim() } else { value };
        variables.insert(name.clone(), value.to_owned());
    }
    Ok(variables)
}

/// The same for all executions that a provider's limit would hit alike. Providers have limits for each model.
fn key_digest(job: &Job, harness: &dyn Harness, connections: &Variables) -> String {
    let provider = job.lane.provider;
    let names = zeroshot_agents::key_fields(harness, provider).iter().chain(harness.address_fields(provider));
    let values = names.chain(&["AWS_REGION"]).filter_map(|name| connections.get(*name));
    digest(&Vec::from_iter(values.chain([&job.model]).map(String::as_str)).join("\n"))
}
