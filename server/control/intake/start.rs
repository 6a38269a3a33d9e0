//! Turns an order into a submission, and submits it.

use serde_json::{Value, json};
use url::Url;
use zeroshot_forge::Task;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::source::is_branch;
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::submission::RunRequest;

use super::order::title_of;
use super::plan::Plan;
use super::repository::Repository;
use super::task::TaskSource;
use super::{Intake, RunOrder};
use crate::error::ServiceError;
use crate::placement::Isolation;
use crate::runs::{NewRun, new_run_id, on_blocking_thread};
use crate::store::Owner;
use crate::team::{Caller, CredentialKind, keep_declared_credentials};
use crate::workspaces::detached;

impl Intake {
    /// Returns the run that has the order's key, once that is on disk. With `task_as_of`, in Unix milliseconds, a task
    /// from a tracker is taken as it was then.
    pub async fn start(
        &self,
        order: RunOrder,
        caller: Caller,
        origin: String,
        task_as_of: Option<i64>,
    ) -> Result<RunId, ServiceError> {
        let intake = self.clone();
        // A lookup's worker must be shut down even if the caller hangs up.
        detached(async move { intake.start_once(order.normalized()?, caller, origin, task_as_of).await }).await
    }

    async fn start_once(
        &self,
        mut order: RunOrder,
        caller: Caller,
        origin: String,
        task_as_of: Option<i64>,
    ) -> Result<RunId, ServiceError> {
        let budget = order.budget_usd.map(Cost::budget).transpose().map_err(ServiceError::invalid)?;
        let id = new_run_id()?;
        let digest = order.digest()?;
        let key = order.submission_key().unwrap_or_else(|| id.to_string());
        if let Some(first) = self.runs.ordered_before(&caller, &key, &digest).await? {
            return Ok(first);
        }

        let mut secrets = Secrets { connections: order.connections.take().unwrap_or_default(), github_token: None };
        let hosts = self.runs.services.connections.hosts(caller.owner(), &secrets).await?;
        let task_source = order.task_from.as_deref().map(|text| TaskSource::find(text, &hosts)).transpose()?;
        let tasks_project = task_source.as_ref().and_then(|source| source.address.project());
        let address = match (&order.repository, &tasks_project) {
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
        let Plan { graph, runtime, edition } = self.plan(&order, &caller, &repository).await?;
        let mut submission = submission_of(&order, task.as_ref(), &key);
        submission["graph"] = graph;
        submission["runtime"] = runtime;
        let mut request_at = |branch: String, revision: String| {
            submission["source"] = json!(repository.source(branch, revision));
            let text = submission.to_string();
            on_blocking_thread(move || RunRequest::new(Some(id), text, edition))
        };

        let is_tasks_repository = tasks_project.zip(repository.project.as_ref()).is_some_and(|(tasks, own)| {
            tasks.base == own.base && tasks.repository.eq_ignore_ascii_case(&own.repository)
        });
        let pulls_branch = task.as_ref().and_then(|task| task.branch.clone()).filter(|_| is_tasks_repository);
        let branches = branches_to_try(order.branch.or(pulls_branch), &repository)?;
        let revision = order.revision.or_else(|| repository.page.revision.clone());
        // Which credentials a run gets does not depend on its branch or its commit.
        let draft = request_at("HEAD".to_owned(), "0".repeat(40)).await?.submission;
        keep_declared_credentials(&mut secrets, &zeroshot_agents::declared_connections(&draft));
        let (branch, revision) =
            self.look_up(&draft, secrets.clone(), &caller, &repository, branches, revision).await?;

        let request = RunRequest { secrets, task: task.map(|task| task.link), ..request_at(branch, revision).await? };
        self.runs.submit(NewRun { request, caller, origin, order_digest: Some(digest), budget }).await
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
fn submission_of(order: &RunOrder, task: Option<&Task>, key: &str) -> Value {
    let text = task.map(|task| &task.text).or(order.task.as_ref()).map_or("", String::as_str);
    let title = order.title.clone().unwrap_or_else(|| title_of(task.map_or(text, |task| &task.title)));
    let mut submission = json!({"submissionKey": key, "title": title, "initialInput": {"task": text}});
    if let Some(environment) = &order.environment {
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
