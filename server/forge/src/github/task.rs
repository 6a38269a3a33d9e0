//! Turns the address of an issue or a pull request on github.com into a run's input and source.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zeroshot_protocol::forge::{Discussion, ForgeKind};

use super::graphql::Nodes;
use super::{GitHub, rest};
use crate::http::segment;
use crate::tasks::issue::Issue;
use crate::{Access, Error, Forge, Result};

const LINKED_ISSUES: &str = "query LinkedIssues($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) {
    pullRequest(number: $number) { closingIssuesReferences(first: 100) { nodes { url title body } } }
  }
}";

#[derive(Deserialize, Serialize)]
struct LinkedIssue {
    url: String,
    title: String,
    body: String,
}

#[derive(Deserialize)]
struct Repository {
    full_name: String,
    default_branch: String,
}

#[derive(Deserialize)]
struct Reference {
    object: Commit,
}

#[derive(Deserialize)]
struct Commit {
    sha: String,
}

/// Returns `{initialInput, source}`. An issue's source is the default branch's tip, unless `branch` or `revision` is
/// given.
pub async fn resolve_task(url: &str, branch: Option<&str>, revision: Option<&str>, access: &Access) -> Result<Value> {
    let kind = ForgeKind::GitHub;
    let (project, discussion) = Discussion::parse(url, kind, kind.public_base()).ok_or_else(|| {
        Error::Refused("a task must be the address of an issue or a pull request on github.com".into())
    })?;
    let github = GitHub::connect(&project, access)?;
    match discussion {
        Discussion::Issue(number) => github.issue_task(number, branch, revision).await,
        Discussion::Pull(_) if branch.is_some() || revision.is_some() => {
            Err(Error::Refused("a pull request has a branch and a revision of its own: name neither".into()))
        }
        Discussion::Pull(number) => github.pull_task(number).await,
    }
}

impl GitHub {
    async fn issue_task(&self, number: u64, branch: Option<&str>, revision: Option<&str>) -> Result<Value> {
        let repo = &self.repo;
        let issue: Issue = self.api.get(&format!("{repo}/issues/{number}")).await?;
        if issue.pull_request.is_some() {
            return Err(Error::Refused(format!("number {number} is a pull request: use {}", issue.html_url)));
        }
        let repository: Repository = self.api.get(repo).await?;
        issue.check_is_in(&repository.full_name)?;
        let url = issue_url(&repository.full_name, number);
        let branch = branch.map_or(repository.default_branch.as_str(), str::trim);
        let commit: Commit = match revision {
            Some(revision) => self.api.get(&format!("{repo}/commits/{}", ref_path(revision.trim())?)).await?,
            None => self.api.get::<Reference>(&format!("{repo}/git/ref/heads/{}", ref_path(branch)?)).await?.object,
        };
        let context = json!({"title": issue.title, "body": issue.body.unwrap_or_default(), "reviewScope": {}});
        Ok(json!({
            "initialInput": {"url": url, "context": context},
            "source": {"repository": repository.full_name, "branch": branch, "revision": commit.sha},
        }))
    }

    async fn pull_task(&self, number: u64) -> Result<Value> {
        let pull: rest::PullRequest = self.api.get(&self.pull_path(number)).await?;
        let scope = pull.scope()?;
        let pointer = "/repository/pullRequest/closingIssuesReferences";
        let linked: Option<Nodes<LinkedIssue>> =
            self.graphql(LINKED_ISSUES, self.pull_variables(number), pointer).await?;
        let linked = linked.map(|issues| issues.nodes).unwrap_or_default();
        let url = format!("{}/{}/pull/{number}", ForgeKind::GitHub.public_base(), scope.base_repository);
        let body = pull.body.unwrap_or_default();
        let context = json!({"title": pull.title, "body": body, "reviewScope": scope, "linkedIssues": linked});
        Ok(json!({
            "initialInput": {"url": url, "context": context},
            "source": {"repository": scope.base_repository, "branch": scope.base_branch, "revision": scope.head_revision},
        }))
    }
}

fn issue_url(repository: &str, number: u64) -> String {
    format!("{}/{repository}/issues/{number}", ForgeKind::GitHub.public_base())
}

/// Dots would lead to another endpoint, however they are escaped.
fn ref_path(name: &str) -> Result<String> {
    if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(Error::Refused(format!("{name:?} is no branch or revision")));
    }
    Ok(Vec::from_iter(name.split('/').map(segment)).join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_inside_its_endpoint() {
        assert_eq!(ref_path("fix/#7?a").unwrap(), "fix/%237%3Fa");
        assert!(ref_path("../../user").is_err());
    }

    /// A request handler awaits `resolve_task`, so its future must be `Send`. This test fails by not compiling.
    const _: fn(&Access) = |access| {
        fn sendable(_: impl Send) {}
        sendable(resolve_task("", None, None, access));
    };
}
