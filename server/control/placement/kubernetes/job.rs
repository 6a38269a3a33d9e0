//! The specification and the restrictions of a run's Job.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use zeroshot_protocol::link::{CERTIFICATE_VARIABLE, TOKEN_VARIABLE};

use crate::config::Limits;
use crate::placement::common::{CAPABILITIES, TRUSTED_CERTIFICATES};

const PROGRAM: &str = "/.zeroshot/worker/zeroshot-target";

pub const DOCKER_SOCKET: &str = "/.zeroshot/docker.sock";

/// From the request to end until the kill: the time in which a workspace must be saved.
const GRACE_SECONDS: u32 = 300;

/// The parts of a Job that are the same for every run.
pub struct JobSpec {
    pub template: Value,
    pub fixed_path: PathBuf,
    pub worker_image: String,
    pub run_image: String,
    pub link_address: String,
    pub link_certificate: String,
    pub trusted_certificates: Option<String>,
    /// The socket's path on the node.
    pub docker_socket: Option<String>,
}

pub fn read_template(file: &Path) -> anyhow::Result<Value> {
    let template: Option<Value> = serde_saphyr::from_str(&std::fs::read_to_string(file)?)?;
    let template = template.unwrap_or(json!({}));
    let fields = template.as_object().context("it must be a mapping")?;
    ensure!(fields.keys().all(|key| key == "metadata" || key == "spec"), "it may have only `metadata` and `spec`");
    // The merge would silently replace a value that is not a list, so the API could not reject it.
    for list in ["containers", "initContainers", "volumes"] {
        ensure!(template["spec"].get(list).is_none_or(Value::is_array), "spec.{list} must be a list");
    }
    Ok(template)
}

impl JobSpec {
    pub fn job(&self, name: &str, labels: &Value, folder: &Path, limits: Limits) -> Value {
        let mut pod = json!({"spec": {"terminationGracePeriodSeconds": GRACE_SECONDS}, "metadata": {"annotations": {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true",
        }}});
        merge(&mut pod, self.template.clone());
        merge(&mut pod, json!({"metadata": {"labels": labels}, "spec": self.spec(name, folder, limits)}));
        json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels},
            "spec": {"backoffLimit": 0, "template": pod},
        })
    }

    /// The token gives access to the run's secrets, so it is kept out of the pod's spec, which more people may read.
    pub fn secret(&self, name: &str, labels: &Value, token: &str) -> Value {
        let data = json!({"token": token, "trusted.pem": self.trusted_certificates.as_deref().unwrap_or_default()});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "labels": labels}, "stringData": data})
    }

    fn spec(&self, name: &str, folder: &Path, limits: Limits) -> Value {
        let size = json!({"cpu": format!("{:.0}m", limits.cpus * 1e3), "memory": limits.memory_bytes.to_string()});
        let resources = json!({"requests": size, "limits": size});
        let security_context = |capabilities: &[&str]| {
            json!({
                "runAsUser": 0, "runAsGroup": 0, "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"], "add": capabilities}, "seccompProfile": {"type": "RuntimeDefault"},
            })
        };
        let program_folder = Path::new(PROGRAM).parent();
        // A volume that names no source is an empty folder, so the template can give the workspace another.
        let mut volumes = vec![
            json!({"name": "workspace"}),
            json!({"name": "worker", "emptyDir": {}}),
            json!({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": (limits.memory_bytes / 2).to_string()}}),
        ];
        let mut mounts = vec![
            json!({"name": "workspace", "mountPath": folder}),
            json!({"name": "workspace", "mountPath": self.fixed_path}),
            json!({"name": "worker", "mountPath": program_folder, "readOnly": true}),
            json!({"name": "shm", "mountPath": "/dev/shm"}),
        ];
        if self.trusted_certificates.is_some() {
            volumes.push(json!({"name": "trusted", "secret": {"secretName": name}}));
            mounts.push(json!({"name": "trusted", "mountPath": TRUSTED_CERTIFICATES, "subPath": "trusted.pem"}));
        }
        if let Some(socket) = &self.docker_socket {
            volumes.push(json!({"name": "docker", "hostPath": {"path": socket, "type": "Socket"}}));
            mounts.push(json!({"name": "docker", "mountPath": DOCKER_SOCKET}));
        }
        json!({
            "restartPolicy": "Never", "automountServiceAccountToken": false, "enableServiceLinks": false,
            "shareProcessNamespace": false, "volumes": volumes,
            "initContainers": [{
                "name": "worker", "image": self.worker_image,
                "command": ["cp", "/usr/local/bin/zeroshot-target", PROGRAM],
                "volumeMounts": [{"name": "worker", "mountPath": program_folder}],
                "resources": resources, "securityContext": security_context(&[]),
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }],
            "containers": [{
                "name": "run", "image": self.run_image, "workingDir": "/",
                "command": [PROGRAM, "keep", "--dial", self.link_address],
                "env": [
                    {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": name, "key": "token"}}},
                    {"name": CERTIFICATE_VARIABLE, "value": self.link_certificate},
                ],
                "volumeMounts": mounts, "resources": resources, "securityContext": security_context(&CAPABILITIES),
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }],
        })
    }
}

/// `overlay` wins. Items of a list that have a name are merged by it, mounts by their path, and any other list is replaced.
fn merge(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            for (key, value) in overlay {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(overlay)) if overlay.iter().all(|item| item["name"].is_string()) => {
            for item in overlay {
                let key = if item.get("mountPath").is_some() { "mountPath" } else { "name" };
                match base.iter_mut().find(|existing| existing[key] == item[key]) {
                    Some(existing) => merge(existing, item),
                    None => base.push(item),
                }
            }
        }
        (base, overlay) => *base = overlay,
    }
}
