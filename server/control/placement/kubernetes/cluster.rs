//! The few calls to the Kubernetes API. Objects are plain JSON, so that an operator's template passes through whole.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use axum::http::{Method, Request, header};
use kube::{Client, Config};
use serde_json::{Value, json};

use super::standing::Standing;
use crate::placement::common::SERVER_LABEL;

pub const FOLDER_LABEL: &str = "zeroshot-target.folder";

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// For an API server that is restarting.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// At the start, a wrong address is likelier than an outage, and the operator is waiting to hear of it.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(3);
const SECURITY_REFUSALS: [&str; 2] = ["violates PodSecurity", "security context constraint"];

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    address: String,
    pub namespace: String,
    /// The value of [`SERVER_LABEL`] on all that is ours.
    pub server: String,
}

impl Cluster {
    pub async fn connect(namespace: Option<String>, server: String) -> anyhow::Result<Self> {
        let mut config =
            Config::infer().await.map_err(|error| anyhow!("there is no cluster to use (KUBECONFIG): {error}"))?;
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        // The outbound proxy is for runs.
        config.proxy_url = None;
        Ok(Self { address: config.cluster_url.to_string(), client: config.try_into()?, namespace, server })
    }

    /// Asks whether it would be admitted.
    pub async fn try_job(&self, job: &Value) -> anyhow::Result<()> {
        self.call_within(TRIAL_TIMEOUT, Method::POST, "jobs?fieldValidation=Strict&dryRun=All", job).await.map(drop)
    }

    /// Asks whether the Job's pod would be admitted, since Pod Security and OpenShift's constraints judge only pods.
    /// Any other refusal may pass, as a full quota does, or only concerns the server's own right to ask.
    pub async fn try_pod_of(&self, job: &Value) -> anyhow::Result<()> {
        let mut pod = job["spec"]["template"].clone();
        pod["apiVersion"] = json!("v1");
        pod["kind"] = json!("Pod");
        pod["metadata"]["name"] = job["metadata"]["name"].clone();
        let Err(error) = self.call_within(TRIAL_TIMEOUT, Method::POST, "pods?dryRun=All", &pod).await else {
            return Ok(());
        };
        if SECURITY_REFUSALS.iter().any(|words| error.to_string().contains(words)) {
            return Err(error);
        }
        tracing::warn!("cannot tell whether the namespace admits a run's pod: {error:#}");
        Ok(())
    }

    /// The secret belongs to the Job, and goes with it.
    pub async fn create(&self, job: &Value, mut secret: Value) -> anyhow::Result<()> {
        self.call(Method::POST, "jobs", job).await?;
        let name = &job["metadata"]["name"];
        let made = self.job(name.as_str().unwrap_or_default()).await?.context("its Job was deleted")?;
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": made["metadata"]["uid"]});
        secret["metadata"]["ownerReferences"] = json!([owner]);
        self.call(Method::POST, "secrets", &secret).await.map(drop)
    }

    /// The name of the Job that holds a folder.
    pub async fn job_of(&self, folder: &str) -> anyhow::Result<Option<String>> {
        let jobs = self.list(&self.jobs_labelled(&format!("{FOLDER_LABEL}%3D{folder}"))).await?;
        Ok(jobs.iter().find_map(|job| Some(job["metadata"]["name"].as_str()?.to_owned())))
    }

    pub async fn folders(&self) -> anyhow::Result<Vec<String>> {
        let jobs = self.list(&self.jobs_labelled(FOLDER_LABEL)).await?;
        Ok(jobs.iter().filter_map(|job| Some(job["metadata"]["labels"][FOLDER_LABEL].as_str()?.to_owned())).collect())
    }

    /// The Job is gone at once, and its pod soon after.
    pub async fn remove(&self, folder: &str) -> anyhow::Result<()> {
        let jobs = self.jobs_labelled(&format!("{FOLDER_LABEL}%3D{folder}"));
        self.call(Method::DELETE, &jobs, &json!({"propagationPolicy": "Background"})).await.map(drop)
    }

    pub async fn pod_of(&self, job: &str) -> anyhow::Result<Option<Value>> {
        Ok(self.list(&format!("pods?labelSelector=batch.kubernetes.io/job-name%3D{job}")).await?.pop())
    }

    pub async fn standing(&self, job: &str) -> anyhow::Result<Standing> {
        if let Some(pod) = self.pod_of(job).await? {
            return Ok(Standing::of(&pod));
        }
        // A pod that was asked to end, and did so in good order, counts as a success.
        let has_ended = |job: Value| ["failed", "succeeded"].iter().any(|count| job["status"][count].is_number());
        if self.job(job).await?.is_none_or(has_ended) {
            return Ok(Standing::Ended("it has vanished".to_owned()));
        }
        // As for a quota, or a rule of the namespace.
        let refusals = format!("events?fieldSelector=involvedObject.name%3D{job},reason%3DFailedCreate");
        let refusal = self.list(&refusals).await?.pop();
        Ok(refusal.map_or(Standing::Starting, |event| Standing::refused(&event)))
    }

    async fn job(&self, name: &str) -> anyhow::Result<Option<Value>> {
        Ok(self.list(&format!("jobs?fieldSelector=metadata.name%3D{name}")).await?.pop())
    }

    fn jobs_labelled(&self, selector: &str) -> String {
        format!("jobs?labelSelector={SERVER_LABEL}%3D{},{selector}", self.server)
    }

    async fn list(&self, what: &str) -> anyhow::Result<Vec<Value>> {
        let mut list = self.call(Method::GET, what, &Value::Null).await?;
        Ok(list["items"].as_array_mut().map(std::mem::take).unwrap_or_default())
    }

    async fn call(&self, method: Method, what: &str, body: &Value) -> anyhow::Result<Value> {
        self.call_within(OUTAGE_TIMEOUT, method, what, body).await
    }

    /// Each call is safe to repeat: our names are new, so whatever has one already is from an earlier try.
    async fn call_within(
        &self,
        time_limit: Duration,
        method: Method,
        what: &str,
        body: &Value,
    ) -> anyhow::Result<Value> {
        let (group, began) = (if what.starts_with("jobs") { "apis/batch" } else { "api" }, Instant::now());
        loop {
            let request = Request::builder().method(&method).header(header::CONTENT_TYPE, "application/json");
            let request = request.uri(format!("/{group}/v1/namespaces/{}/{what}", self.namespace));
            let request = request.body(if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? })?;
            let error = match tokio::time::timeout(CALL_TIMEOUT, self.client.request(request)).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(kube::Error::Api(status))) if status.reason == "AlreadyExists" => return Ok(json!({})),
                Ok(Err(kube::Error::Api(status))) if status.code < 500 && status.code != 429 => {
                    return Err(anyhow!("Kubernetes refuses: {}", status.message));
                }
                Ok(Err(error)) => anyhow!("{}", anyhow::Error::from(error).root_cause()),
                Err(_) => anyhow!("it does not answer"),
            };
            if began.elapsed() > time_limit {
                return Err(error.context(format!("cannot reach the Kubernetes API at {}", self.address)));
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}
