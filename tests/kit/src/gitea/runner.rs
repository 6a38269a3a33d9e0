//! Stands in for an Actions runner: it takes a job from Gitea, and reports a log and a result without running anything.

use serde_json::{Value, json};

use super::{Repo, USER, curl};
use crate::process::stdout_of;
use crate::wait::wait_for;

/// For a workflow's `runs-on`.
pub const LABEL: &str = "stand-in";

pub struct Runner {
    service: String,
    headers: Vec<String>,
}

impl Runner {
    pub fn register(repo: &Repo) -> Self {
        let service = format!("http://{}/api/actions/runner.v1.RunnerService", repo.gitea.http);
        let mut runner = Self { service, headers: Vec::new() };
        let token = repo.call(USER, "POST", "actions/runners/registration-token", Value::Null)["token"].take();
        let answer = runner.call("Register", json!({"name": LABEL, "token": token, "labels": [LABEL]}));
        let header = |name: &str| format!("x-runner-{name}: {}", answer["runner"][name].as_str().unwrap());
        runner.headers = vec![header("uuid"), header("token")];
        runner
    }

    /// Waits for the next job. `result` is `RESULT_SUCCESS`, `RESULT_FAILURE` or `RESULT_CANCELLED`.
    #[track_caller]
    pub fn finish_job(&self, result: &str, log: &str) {
        let task = wait_for("a job", || self.call("FetchTask", json!({}))["task"]["id"].as_str().map(str::to_owned));
        let time = "2026-01-01T00:00:00Z";
        self.call("UpdateLog", json!({"taskId": task, "rows": [{"time": time, "content": log}], "noMore": true}));
        self.call("UpdateTask", json!({"state": {"id": task, "result": result, "stoppedAt": time}}));
    }

    #[track_caller]
    fn call(&self, method: &str, body: Value) -> Value {
        let mut curl = curl();
        for header in &self.headers {
            curl.args(["--header", header]);
        }
        curl.args(["--json", &body.to_string(), &format!("{}/{method}", self.service)]);
        serde_json::from_str(&stdout_of(&mut curl)).unwrap()
    }
}
