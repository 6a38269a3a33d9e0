//! The throw-away cluster that `tests/infra/cluster` has started in the folder `ZEROSHOT_TEST_CLUSTER`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::docker::built_image;
use super::machine::{SYSTEM_PATH, install_program, project_file, public_folder, skip_test};
use super::process::stdout_of;
use super::run::Run;
use super::server::{Launch, reserve_port};
use super::wait::wait_until;
use super::world::World;

const NAMESPACE: &str = "test-runs";

/// `None` where the test is skipped.
pub fn cluster() -> Option<PathBuf> {
    let found = env::var_os("ZEROSHOT_TEST_CLUSTER").filter(|folder| !folder.is_empty());
    if found.is_none() {
        skip_test("a cluster in ZEROSHOT_TEST_CLUSTER (tests/run starts one, as root)");
    }
    found.map(PathBuf::from)
}

fn file(name: &str) -> PathBuf {
    cluster().expect("a cluster").join(name)
}

pub fn host_address() -> IpAddr {
    fs::read_to_string(file("host-address")).unwrap().trim().parse().unwrap()
}

fn command(args: &[&str]) -> Command {
    let mut command = Command::new(file("bin/kubectl"));
    command.env("KUBECONFIG", file("kubeconfig")).args(["--namespace", NAMESPACE]).args(args);
    command
}

#[track_caller]
pub fn kubectl(args: &[&str]) -> String {
    stdout_of(&mut command(args))
}

pub fn remove_all_of(server: &str) {
    let _ = command(&["delete", "jobs", "--wait=false", "--selector", &format!("zeroshot-target.server={server}")])
        .output();
    let pods = ["delete", "pods", "--wait=false", "--grace-period=1", "--selector"];
    let _ = command(&pods).arg(format!("zeroshot-target.server={server}")).output();
}

/// What a server needs to run its pods there.
pub struct PodSettings {
    folder: TempDir,
    link: TcpSocket,
}

impl PodSettings {
    pub fn create() -> Self {
        static NAMESPACE_MADE: Once = Once::new();
        NAMESPACE_MADE.call_once(|| drop(command(&["create", "namespace", NAMESPACE]).output()));
        let pod_settings = Self { folder: public_folder(), link: reserve_port(host_address()) };
        install_program(&project_file("tests/fixtures/stand-in-agent"), &pod_settings.folder.path().join("codex"));
        pod_settings
    }

    pub fn link_address(&self) -> SocketAddr {
        self.link.local_addr().unwrap()
    }

    /// A pod template that brings the stand-in agent, and has these further fields in its spec.
    pub fn template(&self, mut spec: Value) -> PathBuf {
        let (stand_in, file) = (self.folder.path(), self.folder.path().join("template.json"));
        spec["volumes"] = json!([{"name": "stand-in", "hostPath": {"path": stand_in}}]);
        spec["containers"] = json!([{
            "name": "run",
            "env": [{"name": "PATH", "value": format!("/opt/stand-in:{SYSTEM_PATH}")}],
            "volumeMounts": [{"name": "stand-in", "mountPath": "/opt/stand-in"}],
        }]);
        fs::write(&file, json!({"spec": spec}).to_string()).unwrap();
        file
    }

    pub fn set_up(&self, launch: Launch) -> Launch {
        launch
            .flag("--placement", "kubernetes")
            .variable("KUBECONFIG", file("kubeconfig"))
            .default_flag("--pod-namespace", NAMESPACE)
            .default_flag("--worker-image", built_image().expect("an image"))
            .default_flag("--link-listen", self.link_address().to_string())
            .default_flag("--link-address", self.link_address().to_string())
            .default_flag("--pod-template", self.template(json!({})))
            .default_flag("--sizes", "small=0.4/512MiB,medium=0.4/512MiB,large=0.4/1GiB")
    }
}

impl World {
    /// The server's objects of these kinds, such as `jobs,pods`.
    pub fn cluster_objects(&self, kinds: &str) -> Vec<Value> {
        let selector = format!("zeroshot-target.server={}", self.server_id());
        let list: Value = serde_json::from_str(&kubectl(&["get", kinds, "-o=json", "--selector", &selector])).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    pub fn pod_of(&self, first_run: &Run) -> String {
        let selector = format!("zeroshot-target.folder={}", first_run.id);
        kubectl(&["get", "pods", "-o=jsonpath={.items[0].metadata.name}", "--selector", &selector])
    }

    /// The API calls the pod pending until it ends, as when a busy kubelet reports late.
    pub fn hold_back_status_of(&self, first_run: &Run) {
        let pod = self.pod_of(first_run);
        let create = |kind: &str, spec: Value| {
            let object = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind,
                                "metadata": {"name": pod}, "spec": spec});
            kubectl(&["create", "--filename", self.client.file(&object).to_str().unwrap()]);
        };
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"],
                          "resources": ["pods/status"], "resourceNames": [pod]});
        let policy = json!({"matchConstraints": {"resourceRules": [rule]},
                            "validations": [{"expression": "object.status.phase != 'Running'"}]});
        create("ValidatingAdmissionPolicy", policy);
        create("ValidatingAdmissionPolicyBinding", json!({"policyName": pod, "validationActions": ["Deny"]}));
        let set_phase = |phase: &str| {
            let status = json!({"status": {"phase": phase}}).to_string();
            command(&["patch", "pod", &pod, "--subresource=status", "--patch", &status])
        };
        wait_until("the policy to hold", || !set_phase("Running").output().unwrap().status.success());
        stdout_of(&mut set_phase("Pending"));
    }

    /// The script may well be killed before it ends.
    pub fn in_pod_of(&self, first_run: &Run, script: &str) {
        command(&["exec", &self.pod_of(first_run), "--container=run", "--", "sh", "-c", script]).output().unwrap();
    }
}
