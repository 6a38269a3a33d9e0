//! github.com, GitHub Enterprise Cloud on ghe.com, and Enterprise Server.

mod app;
mod checks;
mod contexts;
mod graphql;
mod rest;
mod rules;
mod state;
mod task;

use std::collections::BTreeMap;

use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use url::Url;
use zeroshot_protocol::forge::{Discussion, Project, ReviewScope};

pub use app::{GitHubApp, InstallationToken};
pub(crate) use graphql::Nodes;
pub use task::resolve_task;

use crate::http::{self, Api, MAX_PAGES, segment};
use crate::shared::{classify_refused_merge, filter_by_write_access, one_line, only_pull};
use crate::{Access, Comment, Error, Feedback, Forge, Pull, Readiness, Result, Status};

const MAX_TITLE: usize = 256;

const VIEWER: &str = "query Viewer { viewer { id } }";
const UPDATE_BRANCH: &str = "mutation UpdateBranch($id: ID!, $head: GitObjectID!) {
  updatePullRequestBranch(input: {pullRequestId: $id, expectedHeadOid: $head, updateMethod: MERGE}) {
    clientMutationId
  }
}";
const MERGE: &str = "mutation Merge($id: ID!, $head: GitObjectID!, $method: PullRequestMergeMethod!) {
  mergePullRequest(input: {pullRequestId: $id, expectedHeadOid: $head, mergeMethod: $method}) { clientMutationId }
}";
const ENQUEUE: &str = "mutation Enqueue($id: ID!, $head: GitObjectID!) {
  enqueuePullRequest(input: {pullRequestId: $id, expectedHeadOid: $head}) { clientMutationId }
}";
const DEQUEUE: &str = "mutation Dequeue($id: ID!) { dequeuePullRequest(input: {id: $id}) { clientMutationId } }";

pub struct GitHub {
    pub(crate) api: Api,
    graphql_url: Url,
    owner: String,
    name: String,
    /// `/repos/OWNER/NAME`.
    pub(crate) repo: String,
}

impl Forge for GitHub {
    fn connect(project: &Project, access: &Access) -> Result<Self> {
        Self::open(project, Some(&access.token), &access.network)
    }

    fn sanitize_title(title: &str) -> String {
        one_line(title, MAX_TITLE)
    }

    /// GitHub runs no commands from text.
    fn sanitize_text(text: &str) -> String {
        text.to_owned()
    }

    async fn find_pull(&self, head: &str, base: Option<&str>) -> Result<Option<Pull>> {
        let label = format!("{}:{head}", self.owner);
        let mut query = vec![("state", "all"), ("head", &label)];
        query.extend(base.map(|base| ("base", base)));
        let pulls: Vec<rest::PullRequest> = self.api.list(&format!("{}/pulls", self.repo), &query).await?;
        let ours = pulls.into_iter().filter(|pull| pull.has_branches(head, base));
        only_pull(ours.map(rest::PullRequest::into_pull).collect::<Result<_>>()?)
    }

    async fn open_pull(&self, head: &str, base: &str, title: &str, body: &str) -> Result<Pull> {
        let request = json!({"title": title, "body": body, "head": head, "base": base});
        let reply = self.api.send(Method::POST, &format!("{}/pulls", self.repo), &request).await?;
        if reply.status == StatusCode::UNPROCESSABLE_ENTITY {
            let error_message = reply.error_message();
            if ["already exists", "field head", "Head sha can't be blank"]
                .iter()
                .any(|text| error_message.contains(text))
            {
                return Err(Error::transient(error_message));
            }
        }
        reply.json::<rest::PullRequest>()?.into_pull()
    }

    async fn update_pull(&self, number: u64, title: &str, body: &str) -> Result<()> {
        let request = json!({"title": title, "body": body});
        self.api.send(Method::PATCH, &self.pull_path(number), &request).await?.success()
    }

    async fn status(&self, number: u64) -> Result<Status> {
        let mut repository = self.state(number, None).await?;
        let mut reported = state::Reported::default();
        for _ in 0..MAX_PAGES {
            let Some(cursor) = repository.pull_request.take_checks(&mut reported) else {
                let required = match repository.pull_request.base_with_hidden_protection() {
                    Some(base) => self.protected_checks(base).await?,
                    None => Vec::new(),
                };
                return repository.status(&reported, required);
            };
            let next = self.state(number, Some(cursor)).await?;
            if next.pull_request.checked_commit() != repository.pull_request.checked_commit() {
                return Err(Error::transient("the branch moved while its checks were being read"));
            }
            repository = next;
        }
        Err(Error::Refused(format!("the pull request has over {MAX_PAGES} pages of checks")))
    }

    async fn branch_tip(&self, branch: &str) -> Result<String> {
        // The slashes in a reference's name are the path's own.
        let name = Vec::from_iter(branch.split('/').map(segment)).join("/");
        Ok(self.api.get::<rest::Reference>(&format!("{}/git/ref/heads/{name}", self.repo)).await?.object.sha)
    }

    async fn branch_contains(&self, branch: &str, commit: &str) -> Result<bool> {
        // In this direction, the usual answer lists no commits and no files.
        let path = format!("{}/compare/{}...{}", self.repo, segment(branch), segment(commit));
        Ok(self.api.get::<rest::Comparison>(&path).await?.ahead_by == 0)
    }

    async fn job_log(&self, job: u64, bytes: usize) -> Result<String> {
        self.api.tail(&format!("{}/actions/jobs/{job}/logs", self.repo), bytes).await
    }

    async fn feedback(&self, number: u64) -> Result<Vec<Feedback>> {
        let comments = self.api.list(&self.comments_path(Discussion::Pull(number)), &[]).await?;
        // The reviews are read last, so that they include the review of each inline comment.
        let mut inline: Vec<rest::CommentOrReview> =
            self.api.list(&format!("{}/comments", self.pull_path(number)), &[]).await?;
        let reviews = self.api.list(&format!("{}/reviews", self.pull_path(number)), &[]).await?;
        let from_bots = inline.extract_if(.., |comment| comment.is_from_bot()).collect();
        let items = rest::published(comments, reviews, inline);
        let mut feedback = filter_by_write_access(items, |user, login| self.may_write(user, login)).await?;
        feedback.extend(self.blocking_comments(number, from_bots).await?);
        Ok(feedback)
    }

    async fn update_branch(&self, number: u64, head: &str) -> Result<()> {
        let id = self.state(number, None).await?.pull_request.id;
        let Err(error) = self.mutate(UPDATE_BRANCH, json!({"id": id, "head": head})).await else {
            return Ok(());
        };
        // A refusal stands only if nothing has changed since: a push, a conflict, or our own earlier request.
        let Error::Refused(refusal) = error else { return Err(error) };
        let now = self.status(number).await?;
        let stands = now.head == head && matches!(now.readiness, Readiness::Behind);
        Err(if stands { Error::Refused(refusal) } else { Error::transient(refusal) })
    }

    /// GitHub makes no drafts by itself, so [`Self::status`] never says `DraftFromCommit`.
    async fn mark_ready(&self, _number: u64) -> Result<()> {
        Err(Error::Refused("only a person marks a draft on GitHub as ready".into()))
    }

    async fn merge(&self, number: u64, head: &str) -> Result<()> {
        let repository = self.state(number, None).await?;
        let id = &repository.pull_request.id;
        let outcome = if repository.pull_request.is_merge_queue_enabled {
            self.mutate(ENQUEUE, json!({"id": id, "head": head})).await
        } else {
            let method = repository.merge_method().ok_or_else(|| {
                Error::Refused("the repository's settings and the base branch's rules leave no merge method".into())
            })?;
            self.mutate(MERGE, json!({"id": id, "head": head, "method": method})).await
        };
        match outcome {
            Err(Error::Refused(refusal)) => classify_refused_merge(self, number, head, refusal).await,
            other => other,
        }
    }

    async fn leave_queue(&self, number: u64) -> Result<()> {
        let pull = self.state(number, None).await?.pull_request;
        if !pull.is_in_merge_queue {
            return Ok(());
        }
        match self.mutate(DEQUEUE, json!({"id": pull.id})).await {
            Err(Error::Refused(_)) if !self.state(number, None).await?.pull_request.is_in_merge_queue => Ok(()),
            other => other,
        }
    }

    async fn own_comments(&self, discussion: Discussion) -> Result<Vec<Comment>> {
        // REST's `/user` refuses an app's token.
        let me: String = self.graphql(VIEWER, json!({}), "/viewer/id").await?;
        let comments: Vec<rest::CommentOrReview> = self.api.list(&self.comments_path(discussion), &[]).await?;
        let own = comments
            .into_iter()
            .filter(|comment| comment.user.as_ref().is_some_and(|user| user.node_id.as_ref() == Some(&me)));
        Ok(own.map(rest::CommentOrReview::into_comment).collect())
    }

    async fn post_comment(&self, discussion: Discussion, body: &str) -> Result<Comment> {
        let reply = self.api.send(Method::POST, &self.comments_path(discussion), &json!({"body": body})).await?;
        reply.created().map(rest::CommentOrReview::into_comment)
    }

    async fn review_scope(&self, number: u64) -> Result<ReviewScope> {
        self.api.get::<rest::PullRequest>(&self.pull_path(number)).await?.scope()
    }
}

impl GitHub {
    pub(crate) fn open(project: &Project, token: Option<&str>, network: &BTreeMap<String, String>) -> Result<Self> {
        let (owner, name) = project
            .repository
            .split_once('/')
            .ok_or_else(|| Error::Refused(format!("{} is not of the form owner/name", project.repository)))?;
        let (rest_url, graphql_url) = endpoints(&http::parse(&project.base)?);
        let api = Api::open(&rest_url, token, network, |token| {
            vec![
                ("authorization", format!("Bearer {token}")),
                ("accept", "application/vnd.github+json".into()),
                ("x-github-api-version", "2022-11-28".into()),
            ]
        })?;
        let repo = format!("/repos/{}/{}", segment(owner), segment(name));
        Ok(Self { api, graphql_url: http::parse(&graphql_url)?, owner: owner.into(), name: name.into(), repo })
    }

    /// The checks that a branch's protection requires, for a viewer from whom GraphQL hides that protection.
    async fn protected_checks(&self, branch: &str) -> Result<Vec<String>> {
        let path = format!("{}/branches/{}", self.repo, segment(branch));
        let branch = self.api.find::<serde_json::Value>(&path).await?.unwrap_or_default();
        let names = branch["protection"]["required_status_checks"]["contexts"].as_array().into_iter().flatten();
        Ok(names.filter_map(|name| name.as_str().map(String::from)).collect())
    }

    /// The inline comments that begin a thread which must be resolved before a merge.
    async fn blocking_comments(&self, number: u64, mut inline: Vec<rest::CommentOrReview>) -> Result<Vec<Feedback>> {
        if inline.is_empty() {
            return Ok(Vec::new());
        }
        let pull = self.state(number, None).await?.pull_request;
        inline.retain(|comment| pull.is_blocked_by_thread(comment.node_id.as_deref()));
        let items = rest::published(Vec::new(), Vec::new(), inline);
        Ok(items.into_iter().map(|(_, feedback)| feedback).collect())
    }

    async fn state(&self, number: u64, checks_after: Option<String>) -> Result<state::Repository> {
        let mut variables = self.pull_variables(number);
        variables["after"] = checks_after.into();
        self.graphql(state::QUERY, variables, "/repository").await
    }

    /// GitHub answers 404 for a name that belongs to no user, such as the names of some apps.
    pub(crate) async fn may_write(&self, user: u64, login: String) -> Result<bool> {
        let path = format!("{}/collaborators/{}/permission", self.repo, segment(&login));
        Ok(self.api.find::<rest::Permission>(&path).await?.is_some_and(|permission| permission.grants_write(user)))
    }

    pub(crate) async fn graphql<T: DeserializeOwned>(&self, query: &str, variables: Value, pointer: &str) -> Result<T> {
        let request = json!({"query": query, "variables": variables});
        graphql::data(&self.api.send_to(Method::POST, &self.graphql_url, &request).await?, pointer)
    }

    async fn mutate(&self, mutation: &str, variables: Value) -> Result<()> {
        self.graphql::<Map<_, _>>(mutation, variables, "").await?;
        Ok(())
    }

    pub(crate) fn pull_variables(&self, number: u64) -> Value {
        json!({"owner": self.owner, "name": self.name, "number": number})
    }

    fn pull_path(&self, number: u64) -> String {
        format!("{}/pulls/{number}", self.repo)
    }

    pub(crate) fn comments_path(&self, (Discussion::Issue(number) | Discussion::Pull(number)): Discussion) -> String {
        format!("{}/issues/{number}/comments", self.repo)
    }
}

/// The addresses of the REST and the GraphQL API.
fn endpoints(base: &Url) -> (String, String) {
    let host = base.host_str().unwrap_or_default();
    if host == "github.com" || host.ends_with(".ghe.com") {
        let api = format!("https://api.{}", base.authority());
        (api.clone(), api + "/graphql")
    } else {
        let base = base.as_str().trim_end_matches('/');
        (format!("{base}/api/v3"), format!("{base}/api/graphql"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_api_of_each_edition() {
        for (base, rest, graphql) in [
            ("https://github.com", "https://api.github.com", "https://api.github.com/graphql"),
            ("https://acme.ghe.com", "https://api.acme.ghe.com", "https://api.acme.ghe.com/graphql"),
            ("https://git.test:8443", "https://git.test:8443/api/v3", "https://git.test:8443/api/graphql"),
        ] {
            assert_eq!(endpoints(&base.parse().unwrap()), (rest.into(), graphql.into()));
        }
    }
}
