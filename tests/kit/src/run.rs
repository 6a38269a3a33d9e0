//! A run, as the official client shows it.

use std::ops::Deref;

use serde::Deserialize;
use serde_json::Value;

use super::abridged;
use super::client::Client;
use super::download::{Download, Files};
use super::job::OPENAI_KEY;
use super::process::{Output, Running};
use super::wait::wait_until;

#[derive(Clone)]
pub struct Run {
    pub id: String,
    pub(super) client: Client,
}

impl Run {
    /// The `status` of `zeroshot status`.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.client.lines(&["status", &self.id]).remove(0)["status"].take()
    }

    #[track_caller]
    pub fn phase(&self) -> String {
        self.status()["phase"].as_str().expect("a phase").to_owned()
    }

    #[track_caller]
    pub fn wait(&self) -> Ended {
        Ended::new(self.clone(), self.client.call(&["watch", &self.id]).succeeded())
    }

    #[track_caller]
    pub fn force_stop(&self) -> Ended {
        self.client.call(&["force-stop", &self.id]).succeeded();
        self.wait()
    }

    /// Follows the log until a line contains `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        let mut logs = self.client.start(&["logs", &self.id]);
        wait_until(&format!("{text:?} in the log"), || {
            let has_ended = logs.exit_status().is_some();
            let so_far = logs.stdout();
            let found = so_far.contains(text);
            assert!(found || !has_ended, "the log ended without {text:?}:\n{}{}", abridged(&so_far), logs.stderr());
            found
        });
    }

    /// The log's events, once the run has ended.
    #[track_caller]
    pub fn log_events(&self) -> Vec<Value> {
        self.client.lines(&["logs", &self.id])
    }

    /// The log's messages, one a line, once the run has ended.
    #[track_caller]
    pub fn log(&self) -> String {
        self.log_events().iter().map(|event| message_of(event).to_owned() + "\n").collect()
    }

    /// The lines that the hook `setup` or `startup` printed, once the run has ended.
    #[track_caller]
    pub fn output_of(&self, hook: &str) -> Vec<String> {
        let prefix = format!("[{hook}] ");
        self.log().lines().filter_map(|line| line.strip_prefix(&prefix)).map(str::to_owned).collect()
    }

    /// The `workspaceRecovery` of `zeroshot status`.
    #[track_caller]
    pub fn recovery(&self) -> Value {
        self.client.lines(&["status", &self.id]).remove(0)["workspaceRecovery"].take()
    }

    #[track_caller]
    pub fn is_recoverable(&self) -> bool {
        self.recovery()["recoverable"] == true
    }

    /// The first page of checkpoints.
    #[track_caller]
    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        Checkpoint::all_on(&self.client.lines(&["checkpoints", &self.id])[0])
    }

    #[track_caller]
    pub fn last_checkpoint(&self) -> Checkpoint {
        self.checkpoints().pop().expect("a checkpoint")
    }

    /// The nodes of the checkpoints, such as `one two two`.
    #[track_caller]
    pub fn checkpoint_nodes(&self) -> String {
        self.checkpoints().into_iter().map(|checkpoint| checkpoint.node).collect::<Vec<_>>().join(" ")
    }

    /// Starts the successor and leaves it running.
    #[track_caller]
    pub fn resume(&self) -> Run {
        self.successor(self.try_to_resume(&[], &[("OPENAI_API_KEY", OPENAI_KEY)]))
    }

    #[track_caller]
    pub fn resume_from(&self, checkpoint: &Checkpoint) -> Run {
        self.successor(self.try_to_resume(&["--from-checkpoint", &checkpoint.id], &[("OPENAI_API_KEY", OPENAI_KEY)]))
    }

    #[track_caller]
    pub fn try_to_resume(&self, flags: &[&str], secrets: &[(&str, &str)]) -> Output {
        let mut resume = self.client.command(&["resume", &self.id]);
        Running::start(resume.args(flags).envs(secrets.iter().copied())).finish()
    }

    /// The run that `zeroshot resume` has announced.
    #[track_caller]
    pub fn successor(&self, output: Output) -> Run {
        let receipt = output.succeeded().lines().remove(0);
        assert_eq!(receipt["resumedFrom"], self.id);
        self.client.run_with_id(receipt["runId"].as_str().expect("a run ID"))
    }

    /// Whether `zeroshot discard-workspace` found something to discard.
    #[track_caller]
    pub fn discard(&self) -> bool {
        self.client.lines(&["discard-workspace", &self.id])[0]["discarded"].as_bool().expect("an answer")
    }

    /// The path of its overview, or with `/log` or the like, of another of its pages.
    pub fn page(&self, tab: &str) -> String {
        format!("/ui/runs/{}{tab}", self.id)
    }

    /// The URL of `changes.patch` or `workspace.tar.gz`.
    pub fn url_of(&self, name: &str) -> String {
        format!("{}/api/runs/{}/{name}", self.client.origin, self.id)
    }

    pub fn download(&self, name: &str) -> Download {
        Download::with_key(&self.url_of(name), self.client.api_key.as_deref())
    }

    #[track_caller]
    pub fn patch(&self) -> String {
        self.download("changes.patch").succeeded().text()
    }

    pub fn paths_in_patch(&self) -> Vec<String> {
        let patch = self.patch();
        let headers = patch.lines().filter_map(|line| line.strip_prefix("diff --git ")?.split_once(" b/"));
        let mut names: Vec<_> = headers.map(|(_, name)| name.to_owned()).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn files(&self) -> Files {
        self.download("workspace.tar.gz").unpacked()
    }

    #[track_caller]
    pub fn files_at(&self, checkpoint: &Checkpoint) -> Files {
        self.download(&format!("workspace.tar.gz?checkpoint={}", checkpoint.id)).unpacked()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Checkpoint {
    #[serde(rename = "checkpointId")]
    pub id: String,
    pub sequence: usize,
    pub node: String,
    pub map_indices: Vec<usize>,
    pub loop_iterations: Vec<usize>,
    pub created_at: u64,
}

impl Checkpoint {
    #[track_caller]
    pub fn all_on(page: &Value) -> Vec<Self> {
        Vec::deserialize(&page["checkpoints"]).expect("a page of checkpoints")
    }
}

pub fn message_of(log_event: &Value) -> &str {
    log_event["record"]["message"].as_str().expect("a log event")
}

/// A run that the client has followed to its end.
pub struct Ended {
    run: Run,
    /// What the client printed meanwhile.
    pub output: Output,
    pub status: Value,
}

impl Ended {
    #[track_caller]
    pub(super) fn new(run: Run, output: Output) -> Self {
        let status = output.lines().pop().unwrap_or_default()["status"].take();
        assert_eq!(status["phase"], "finished", "the client left early: {output:#?}");
        Self { run, output, status }
    }

    pub fn result(&self) -> &Value {
        &self.status["terminalResult"]
    }

    pub fn token_usage(&self) -> &Value {
        &self.status["metadata"]["tokenUsage"]
    }

    /// Why the run failed, in words.
    #[track_caller]
    pub fn cause(&self) -> &str {
        let cause = self.result()["context"]["primary"]["message"].as_str();
        let Some(cause) = cause else { panic!("the result names no cause: {}", self.result()) };
        cause
    }

    /// The reference of the first execution of `node`.
    pub fn execution_of(&self, node: &str) -> String {
        let events = self.output.lines();
        let mut active = events.iter().filter_map(|event| event["status"]["activeExecutions"].as_array()).flatten();
        let found = active.find(|execution| execution["node"] == node).expect("the node was seen running");
        found["execution"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.result()["status"] == "succeeded", "{}\n{}", self.result(), abridged(&self.log()));
        self
    }

    #[track_caller]
    pub fn failed_with(self, reason: &str) -> Self {
        let result = self.result();
        assert!(result["reason"] == reason, "expected {reason}, got {result}\n{}", abridged(&self.log()));
        self
    }
}

impl Deref for Ended {
    type Target = Run;

    fn deref(&self) -> &Run {
        &self.run
    }
}
