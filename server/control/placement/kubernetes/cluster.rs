//! The few calls to the Kubernetes API. Objects are plain JSON, so that an operator's template passes through whole.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use axum::http::{Method, Request, header};
use backon::{ConstantBuilder, Retryable};
use kube::{Client, Config};
use serde_json::{Value, json};

use super::pod_state::PodState;
use crate::placement::common::SERVER_LABEL;

pub const FOLDER_LABEL: &str = "zeroshot-target.folder";

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a call is retried, which is enough for an API server to restart.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// At the start, a wrong address is likelier than an outage, and the operator is waiting to hear of it.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(3);
/// A pause lasts between once and twice this long.
const RETRY_DELAY: Duration = Duration::from_millis(300);
/// The API answers all of a pod's refusals with the same code and reason, so only the message tells these from the
/// rest.
const SECURITY_REFUSALS: [&str; 2] = ["violates PodSecurity", "security context constraint"];

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    address: String,
    pub namespace: String,
    /// The value of [`SERVER_LABEL`] on this server's objects.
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

    /// Asks whether the Job would be admitted.
    pub async fn dry_run_job(&self, job: &Value) -> anyhow::Result<()> {
        self.call_within(DRY_RUN_TIMEOUT, Method::POST, "jobs?fieldValidation=Strict&dryRun=All", job).await?;
        Ok(())
    }

    /// Asks whether the Job's pod would be admitted, since Pod Security and OpenShift's constraints judge only pods.
    /// Any other refusal may be transient, such as a full quota, or concern only the server's own right to ask.
    pub async fn dry_run_pod(&self, job: &Value) -> anyhow::Result<()> {
        let mut pod = job["spec"]["template"].clone();
        pod["apiVersion"] = json!("v1");
        pod["kind"] = json!("Pod");
        pod["metadata"]["name"] = job["metadata"]["name"].clone();
        let Err(error) = self.call_within(DRY_RUN_TIMEOUT, Method::POST, "pods?dryRun=All", &pod).await else {
            return Ok(());
        };
        if SECURITY_REFUSALS.iter().any(|text| error.to_string().contains(text)) {
            return Err(error);
        }
        tracing::warn!("cannot tell whether the namespace admits a run's pod: {error:#}");
        Ok(())
    }

    /// The secret belongs to the Job, and goes with it.
    pub async fn create(&self, job: &Value, mut secret: Value) -> anyhow::Result<()> {
        self.call(Method::POST, "jobs", job).await?;
        let name = &job["metadata"]["name"];
        let created = self.job(name.as_str().unwrap_or_default()).await?.context("its Job was deleted")?;
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": created["metadata"]["uid"]});
        secret["metadata"]["ownerReferences"] = json!([owner]);
        self.call(Method::POST, "secrets", &secret).await?;
        Ok(())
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
        self.call(Method::DELETE, &jobs, &json!({"propagationPolicy": "Background"})).await?;
        Ok(())
    }

    pub async fn pod_of(&self, job: &str) -> anyhow::Result<Option<Value>> {
        Ok(self.list(&format!("pods?labelSelector=batch.kubernetes.io/job-name%3D{job}")).await?.pop())
    }

    pub async fn pod_state(&self, job: &str) -> anyhow::Result<PodState> {
        if let Some(pod) = self.pod_of(job).await? {
            return Ok(PodState::of(&pod));
        }
        // A pod that was asked to end, and exited cleanly, counts as a success.
        let has_ended = |job: Value| ["failed", "succeeded"].iter().any(|count| job["status"][count].is_number());
        if self.job(job).await?.is_none_or(has_ended) {
            return Ok(PodState::Ended("it has vanished".to_owned()));
        }
        // The Job may be unable to create its pod, because of a quota or a rule of the namespace.
        let refusals = format!("events?fieldSelector=involvedObject.name%3D{job},reason%3DFailedCreate");
        let refusal = self.list(&refusals).await?.pop();
        Ok(refusal.map_or(PodState::Starting, |event| PodState::refused(&event)))
    }

    async fn job(&self, name: &str) -> anyhow::Result<Option<Value>> {
        Ok(self.list(&format!("jobs?fieldSelector=metadata.name%3D{name}")).await?.pop())
    }

    fn jobs_labelled(&self, selector: &str) -> String {
        format!("jobs?labelSelector={SERVER_LABEL}%3D{},{selector}", self.server)
    }

    async fn list(&self, resource: &str) -> anyhow::Result<Vec<Value>> {
        let mut list = self.call(Method::GET, resource, &Value::Null).await?;
        Ok(list["items"].as_array_mut().map(std::mem::take).unwrap_or_default())
    }

    async fn call(&self, method: Method, resource: &str, body: &Value) -> anyhow::Result<Value> {
        self.call_within(OUTAGE_TIMEOUT, method, resource, body).await
    }

    /// Each call is safe to repeat: our names are new, so an object that already exists is from an earlier try.
    async fn call_within(
        &self,
        timeout: Duration,
        method: Method,
        resource: &str,
        body: &Value,
    ) -> anyhow::Result<Value> {
        let started = Instant::now();
        let backoff = ConstantBuilder::new().with_delay(RETRY_DELAY).with_jitter().without_max_times();
        let outcome = (|| self.call_once(&method, resource, body))
            .retry(backoff)
            .when(|error| matches!(error, CallError::Transient(_)) && started.elapsed() <= timeout)
            .await;
        outcome.map_err(|error| match error {
            CallError::Transient(error) => {
                error.context(format!("cannot reach the Kubernetes API at {}", self.address))
            }
            CallError::Permanent(error) => error,
        })
    }

    async fn call_once(&self, method: &Method, resource: &str, body: &Value) -> Result<Value, CallError> {
        let request = self.request(method, resource, body).map_err(CallError::Permanent)?;
        match tokio::time::timeout(CALL_TIMEOUT, self.client.request(request)).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) if status.reason == "AlreadyExists" => Ok(json!({})),
            Ok(Err(kube::Error::Api(status))) if status.code < 500 && status.code != 429 => {
                Err(CallError::Permanent(anyhow!("Kubernetes refuses: {}", status.message)))
            }
            Ok(Err(error)) => Err(CallError::Transient(anyhow!("{}", anyhow::Error::from(error).root_cause()))),
            Err(_) => Err(CallError::Transient(anyhow!("it does not answer"))),
        }
    }

    fn request(&self, method: &Method, resource: &str, body: &Value) -> anyhow::Result<Request<Vec<u8>>> {
        let group = if resource.starts_with("jobs") { "apis/batch" } else { "api" };
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request = Request::builder()
            .method(method)
            .header(header::CONTENT_TYPE, "application/json")
            .uri(format!("/{group}/v1/namespaces/{}/{resource}", self.namespace));
        Ok(request.body(body)?)
    }
}

enum CallError {
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
}
