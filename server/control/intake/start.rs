//! Turns a new run's parameters into a submission, and submits it.

use serde_json::{Value, json};
use url::Url;
use zeroshot_forge::Task;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::source::is_branch;
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::submission::RunRequest;

use super::params::title_of;
use super::plan::Plan;
use super::repository::Repository;
use super::task::TaskSource;
use super::{Intake, NewRunParams};
use crate::error::ServiceError;
use crate::placement::Isolation;
use crate::runs::{NewRun, new_run_id, on_blocking_thread};
use crate::store::Owner;
use crate::team::{Caller, CredentialKind, keep_declared_credentials};
use crate::workspaces::detached;

impl Intake {
    /// Returns the run that has this key, once that is on disk. With `task_as_of`, in Unix milliseconds, a task
    /// from a tracker is taken as it was then.
    pub async fn start(
        &self,
        params: NewRunParams,
        caller: Caller,
        origin: String,
        task_as_of: Option<i64>,
    ) -> Result<RunId, ServiceError> {
        let intake = self.clone();
        // A lookup's worker must be shut down even if the caller hangs up.
        detached(async move { intake.start_once(params.normalized()?, caller, origin, task_as_of).await }).await
    }

    async fn start_once(
        &self,
        mut params: NewRunParams,
        caller: Caller,
        origin: String,
        task_as_of: Option<i64>,
    ) -> Result<RunId, ServiceError> {
        let budget = params.budget_usd.map(Cost::budget).transpose().map_err(ServiceError::invalid)?;
        let id = new_run_id()?;
        let digest = params.digest()?;
        let key = params.submission_key().unwrap_or_else(|| id.to_string());
        if let Some(first) = self.runs.started_before(&caller, &key, &digest).await? {
            return Ok(first);
        }

        let mut secrets = Secrets { connections: params.connections.take().unwrap_or_default(), github_token: None };
        let hosts = self.runs.services.connections.hosts(caller.owner(), &secrets).await?;
        let task_source = match &params.task_from {
            Some(address) => Some(TaskSource::find(address, &hosts)?),
            None => params.task.as_deref().and_then(|task| TaskSource::at_start_of(task, &hosts)),
        };
        let project_of_task = task_source.as_ref().and_then(|source| source.address.project());
        let address = match (&params.repository, &project_of_task) {
            (Some(address), _) => address.clone(),
            (None, Some(project)) => format!("{}/{}", project.base, project.repository),
            (None, None) => return Err(ServiceError::invalid("name the repository in which the task is to be done")),
        };
        let repository = Repository::find(&address, &hosts)?;
        self.check_may_reach(&caller, &repository.host).await?;

        let mut task = None;
        if let Some(source) = &task_source {
            self.check_may_reach(&caller, &source.host).await?;
            task = Some(self.read_task(source, &caller, &secrets, task_as_of).await?);
        }
        let Plan { graph, runtime, edition } = self.plan(&params, &caller, &repository).await?;
        let mut submission = submission_of(&params, task.as_ref(), &key);
        submission["graph"] = graph;
        submission["runtime"] = runtime;
        let mut request_at = |branch: String, revision: String| {
            submission["source"] = json!(repository.source(branch, revision));
            let text = submission.to_string();
            on_blocking_thread(move || RunRequest::new(Some(id), text, edition))
        };

        let is_repository_of_task = project_of_task.zip(repository.project.as_ref()).is_some_and(|(tasks, own)| {
            tasks.base == own.base && tasks.repository.eq_ignore_ascii_case(&own.repository)
        });
        let branch_of_pull = task.as_ref().and_then(|task| task.branch.clone()).filter(|_| is_repository_of_task);
        let branches = branches_to_try(params.branch.or(branch_of_pull), &repository)?;
        let revision = params.revision.or_else(|| repository.page.revision.clone());
        // Which credentials a run gets does not depend on its branch or its commit.
        let draft = request_at("HEAD".to_owned(), "0".repeat(40)).await?.submission;
        keep_declared_credentials(&mut secrets, &zeroshot_agents::declared_connections(&draft));
        let (branch, revision) =
            self.look_up(&draft, secrets.clone(), &caller, &repository, branches, revision).await?;

        let request = RunRequest { secrets, task: task.map(|task| task.link), ..request_at(branch, revision).await? };
        self.runs.submit(NewRun { request, caller, origin, params_digest: Some(digest), budget }).await
    }

    /// A team that has containers and no mirrors keeps its members from this machine's network, on which lookups run.
    async fn check_may_reach(&self, caller: &Caller, host: &Url) -> Result<(), ServiceError> {
        let services = &self.runs.services;
        let is_kept_apart =
            services.placement.isolation() == Isolation::Container && !services.workspaces.mirrors.are_kept();
        if caller.is_admin() || !is_kept_apart {
            return Ok(());
        }
        let shared = services.connections.hosts(Some(&Owner::organization()), &Secrets::default()).await?;
        let public = CredentialKind::ALL.map(CredentialKind::public_address);
        let mut allowed = shared.into_iter().map(|connection| connection.address).chain(public).flatten();
        if allowed.any(|address| address.origin() == host.origin()) {
            return Ok(());
        }
        Err(ServiceError::Forbidden(format!(
            "the server asks {} on a member's behalf only once an admin has stored a connection of the organization with \
             that address as ZEROSHOT_FORGE_URL",
            host.origin().ascii_serialization()
        )))
    }
}

/// All but the source, the graph and the plan. A tracker's text goes only into the input and the title.
fn submission_of(params: &NewRunParams, task: Option<&Task>, key: &str) -> Value {
    let words = params.task.as_deref().unwrap_or_default();
    let text = match task {
        Some(task) if words.contains(char::is_whitespace) => {
            format!("{words}\n\nThat address has this:\n\n{}", task.text)
        }
        Some(task) => task.text.clone(),
        None => words.to_owned(),
    };
    let title = params.title.clone().unwrap_or_else(|| title_of(task.map_or(words, |task| &task.title)));
    let mut submission = json!({"submissionKey": key, "title": title, "initialInput": {"task": text}});
    if let Some(environment) = &params.environment {
        submission["environment"] = json!(environment);
    }
    submission
}

fn branches_to_try(named: Option<String>, repository: &Repository) -> Result<Vec<String>, ServiceError> {
    let mut branches = match named {
        Some(name) => vec![name.strip_prefix("refs/heads/").unwrap_or(&name).to_owned()],
        None => repository.page.branches.clone(),
    };
    if branches.last().is_some_and(|shortest| !is_branch(shortest)) {
        return Err(ServiceError::invalid("the branch's name is not one that Git allows"));
    }
    branches.retain(|name| is_branch(name));
    Ok(branches)
}
