//! A commit's check runs, statuses and workflow runs as GitHub reports them, each read as a [`Check`].

use serde::Deserialize;

use super::graphql::Nodes;

/// Actions reports a job that ran out of time as cancelled. Only this annotation tells the two apart.
const OUT_OF_TIME: &str = "exceeded the maximum execution time";
/// Actions reports a job as failed when the account is locked or over its spending limit.
const NOT_STARTED: &str = "The job was not started because";

#[derive(Deserialize)]
#[serde(tag = "__typename")]
pub enum Context {
    CheckRun(Box<CheckRun>),
    StatusContext(CommitStatus),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckRun {
    database_id: Option<u64>,
    name: String,
    status: String,
    conclusion: Option<String>,
    details_url: Option<String>,
    title: Option<String>,
    summary: Option<String>,
    text: Option<String>,
    annotations: Option<Nodes<Annotation>>,
    check_suite: Option<Suite>,
    is_required: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommitStatus {
    context: String,
    state: String,
    description: Option<String>,
    target_url: Option<String>,
    is_required: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotation {
    path: String,
    message: String,
    location: Option<Span>,
}

#[derive(Deserialize)]
struct Span {
    start: Position,
}

#[derive(Deserialize)]
struct Position {
    line: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Suite {
    status: Option<String>,
    conclusion: Option<String>,
    /// Only Actions has workflow runs. Any other app gets a suite for each push, which stays queued if the app has no
    /// use for it.
    workflow_run: Option<WorkflowRun>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkflowRun {
    /// A newer run has a higher ID.
    pub database_id: Option<u64>,
    pub event: String,
    pub workflow: Workflow,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Workflow {
    database_id: Option<u64>,
    name: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Failed,
    Running,
    /// The check ended without a result: it was cancelled, went stale or could not start.
    Cancelled,
    /// A person must approve the check or act on it.
    Held,
}

impl Outcome {
    fn of(status: &str, conclusion: Option<&str>) -> Self {
        match (status, conclusion) {
            ("WAITING", _) | ("COMPLETED", Some("ACTION_REQUIRED")) => Self::Held,
            ("COMPLETED", Some("SUCCESS" | "NEUTRAL" | "SKIPPED")) => Self::Passed,
            ("COMPLETED", Some("CANCELLED" | "STALE")) => Self::Cancelled,
            ("COMPLETED", Some(_)) => Self::Failed,
            _ => Self::Running,
        }
    }
}

#[derive(Clone)]
pub struct Check {
    pub name: String,
    pub outcome: Outcome,
    pub is_required: bool,
    pub url: String,
    /// What the check itself says of its result.
    pub details: String,
    /// A newer check run has a higher ID. `None` for a commit status.
    pub id: Option<u64>,
    pub has_log: bool,
    pub run: Option<WorkflowRun>,
}

impl From<Context> for Check {
    fn from(context: Context) -> Self {
        match context {
            Context::CheckRun(run) => run.into_check(),
            Context::StatusContext(status) => status.into_check(),
        }
    }
}

impl CheckRun {
    fn into_check(self) -> Check {
        let annotations = self.annotations.map(|annotations| annotations.nodes).unwrap_or_default();
        let mentions = |words| annotations.iter().any(|annotation| annotation.message.contains(words));
        let outcome = match Outcome::of(&self.status, self.conclusion.as_deref()) {
            Outcome::Cancelled if mentions(OUT_OF_TIME) => Outcome::Failed,
            Outcome::Failed if mentions(NOT_STARTED) => Outcome::Cancelled,
            outcome => outcome,
        };
        let mut details = Vec::from_iter([self.title, self.summary].into_iter().flatten());
        details.extend(annotations.iter().map(Annotation::describe));
        details.extend(self.text);
        let run = self.check_suite.and_then(|suite| suite.workflow_run);
        let url = self.details_url.unwrap_or_default();
        Check {
            name: self.name,
            outcome,
            is_required: self.is_required,
            details: details.join("\n"),
            id: self.database_id,
            has_log: run.is_some() || url.contains("/actions/runs/"),
            url,
            run,
        }
    }
}

impl CommitStatus {
    fn into_check(self) -> Check {
        let outcome = match self.state.as_str() {
            "SUCCESS" => Outcome::Passed,
            "ERROR" | "FAILURE" => Outcome::Failed,
            _ => Outcome::Running,
        };
        Check {
            name: self.context,
            outcome,
            is_required: self.is_required,
            url: self.target_url.unwrap_or_default(),
            details: self.description.unwrap_or_default(),
            id: None,
            has_log: false,
            run: None,
        }
    }
}

impl Annotation {
    fn describe(&self) -> String {
        match &self.location {
            Some(span) => format!("{}:{}: {}", self.path, span.start.line, self.message),
            None => format!("{}: {}", self.path, self.message),
        }
    }
}

impl Suite {
    /// The whole workflow run as one check, if a push or the pull request started it.
    pub fn into_check(self) -> Option<Check> {
        let run = self.workflow_run.filter(|run| run.event == "push" || run.event.starts_with("pull_request"))?;
        let outcome = Outcome::of(&self.status?, self.conclusion.as_deref());
        let details = match outcome {
            Outcome::Failed => "The workflow failed before any job began. Its file may be invalid.",
            _ => "",
        };
        Some(Check {
            name: run.workflow.name.clone(),
            outcome,
            is_required: false,
            url: String::new(),
            details: details.to_owned(),
            id: None,
            has_log: false,
            run: Some(run),
        })
    }
}
