//! Gitea and Forgejo, on any address.

mod actions;
mod checks;
mod glob;
mod pull;
mod reviews;
pub(crate) mod rights;
mod state;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use url::Url;
use zeroshot_protocol::forge::{Discussion, Project, ReviewScope};

use self::pull::{FAST_FORWARD_ONLY, PullRequest, Settings};
use self::reviews::{Remark, Review, User};
use crate::http::{Api, MAX_PAGES, parse, segment};
use crate::shared::{classify_refused_merge, filter_by_write_access, only_pull, title_without};
use crate::{Access, Comment, Error, Feedback, Forge, MoreChecks, Pull, PullState, Readiness, Result, Status};

const MAX_TITLE: usize = 255;
/// The defaults. An operator can set others, and the API does not tell them.
const DRAFT_PREFIXES: [&str; 2] = ["wip:", "[wip]"];
/// The most that a server gives by default.
const PAGE_SIZE: usize = 50;
/// The list of pull requests has no filter for the head, so only this many pages of it are searched.
const SEARCHED_PAGES: usize = 4;

pub struct Gitea {
    pub(crate) api: Api,
    base: Url,
    /// `/repos/OWNER/NAME`.
    pub(crate) repo: String,
    /// Only an administrator can read that a branch must have its base's tip. Others learn it from a refused merge.
    needs_base_tip: AtomicBool,
}

#[derive(Deserialize)]
struct Commit {
    sha: String,
}

impl Forge for Gitea {
    fn connect(project: &Project, access: &Access) -> Result<Self> {
        Self::open(project, Some(&access.token), &access.network)
    }

    fn sanitize_title(title: &str) -> String {
        title_without(&DRAFT_PREFIXES, title, MAX_TITLE)
    }

    /// Gitea runs no commands from text.
    fn sanitize_text(text: &str) -> String {
        text.to_owned()
    }

    async fn find_pull(&self, head: &str, base: Option<&str>) -> Result<Option<Pull>> {
        let found = match base {
            Some(base) => {
                let path = format!("{}/pulls/{}/{}", self.repo, segment(base), segment(head));
                Vec::from_iter(self.api.find::<PullRequest>(&path).await?)
            }
            None => self.recent_pulls().await?,
        };
        let mut pulls = Vec::new();
        for request in found.into_iter().filter(|request| request.is_from(head)) {
            pulls.push(self.with_merged_head(request).await?.into_pull());
        }
        only_pull(pulls)
    }

    async fn open_pull(&self, head: &str, base: &str, title: &str, body: &str) -> Result<Pull> {
        let request = json!({"head": head, "base": base, "title": title, "body": body});
        let reply = self.api.send(Method::POST, &format!("{}/pulls", self.repo), &request).await?;
        if matches!(reply.status, StatusCode::CONFLICT | StatusCode::NOT_FOUND) {
            return Err(Error::transient(reply.error_message()));
        }
        reply.created().map(PullRequest::into_pull)
    }

    async fn update_pull(&self, number: u64, title: &str, body: &str) -> Result<()> {
        let mut request = json!({"body": body});
        // A person who made it a draft has held it back, and a new title would undo that.
        if !self.pull_request(number).await?.draft {
            request["title"] = title.into();
        }
        self.api.send(Method::PATCH, &self.pull_path(number), &request).await?.success()
    }

    async fn status(&self, number: u64) -> Result<Status> {
        let request = self.with_merged_head(self.pull_request(number).await?).await?;
        let state = request.pull_state();
        let (readiness, more_checks) = match state {
            PullState::Open => self.readiness(&request).await?,
            _ => (Readiness::Ready, MoreChecks::No),
        };
        Ok(Status {
            base: Some(request.base.branch().to_owned()),
            head: request.head.sha,
            state,
            readiness,
            more_checks,
            has_queue: false,
            last_removal: None,
        })
    }

    async fn branch_tip(&self, branch: &str) -> Result<String> {
        Ok(self.branch(branch).await?.commit.id)
    }

    async fn branch_contains(&self, branch: &str, commit: &str) -> Result<bool> {
        Ok(self.commits_between(branch, commit, 1).await?.is_empty())
    }

    async fn job_log(&self, job: u64, bytes: usize) -> Result<String> {
        self.api.tail(&format!("{}/actions/jobs/{job}/logs", self.repo), bytes).await
    }

    async fn feedback(&self, number: u64) -> Result<Vec<Feedback>> {
        let comments = self.comments(Discussion::Pull(number)).await?;
        let mut items = Vec::from_iter(comments.into_iter().filter_map(|remark| remark.into_feedback("issue_comment")));
        for review in self.reviews(number).await?.into_iter().filter(Review::is_published) {
            let mut inline: Vec<Remark> = Vec::new();
            if review.comments_count > 0 {
                let path = format!("{}/reviews/{}/comments", self.pull_path(number), review.id);
                // The review may have been deleted since it was listed.
                inline = self.api.find(&path).await?.unwrap_or_default();
            }
            items.extend(review.into_feedback());
            items.extend(inline.into_iter().filter_map(|remark| remark.into_feedback("review_comment")));
        }
        let may_write =
            |user, login: String| async move { rights::may_write(&self.api, &self.repo, user, &login).await };
        filter_by_write_access(items, may_write).await
    }

    /// The request cannot name a head. If someone pushes at this very moment, the result is not merged: it has a commit
    /// that delivery does not know.
    async fn update_branch(&self, number: u64, head: &str) -> Result<()> {
        if self.pull_request(number).await?.head.sha != head {
            return Err(Error::outdated("the branch has moved"));
        }
        let path = format!("{}/update?style=merge", self.pull_path(number));
        let reply = self.api.send(Method::POST, &path, &json!({})).await?;
        if reply.status == StatusCode::CONFLICT {
            return Err(Error::outdated(reply.error_message()));
        }
        reply.success()
    }

    async fn mark_ready(&self, number: u64) -> Result<()> {
        let title = Self::sanitize_title(&self.pull_request(number).await?.title);
        self.api.send(Method::PATCH, &self.pull_path(number), &json!({"title": title})).await?.success()
    }

    async fn merge(&self, number: u64, head: &str) -> Result<()> {
        let settings: Settings = self.api.get(&self.repo).await?;
        let style =
            settings.merge_style().ok_or_else(|| Error::Refused("the repository allows no way to merge".into()))?;
        if style == FAST_FORWARD_ONLY && self.is_behind(&self.pull_request(number).await?).await? {
            self.needs_base_tip.store(true, Ordering::Relaxed);
            return Err(Error::outdated("the repository only fast-forwards, and the branch is behind its base"));
        }
        // Without `force_merge`, the base's rules hold for an administrator too.
        let request = json!({"Do": style, "head_commit_id": head, "delete_branch_after_merge": false});
        let reply = self.api.send(Method::POST, &format!("{}/merge", self.pull_path(number)), &request).await?;
        if reply.status.is_success() {
            return Ok(());
        }
        let refusal = reply.error_message();
        if refusal.contains("behind the base branch") {
            self.needs_base_tip.store(true, Ordering::Relaxed);
        }
        classify_refused_merge(self, number, head, refusal).await
    }

    /// Gitea has no merge queue.
    async fn leave_queue(&self, _number: u64) -> Result<()> {
        Ok(())
    }

    async fn own_comments(&self, discussion: Discussion) -> Result<Vec<Comment>> {
        let me: User = self.api.get("/user").await?;
        let own = self.comments(discussion).await?.into_iter().filter(|remark| remark.is_by(&me));
        Ok(own.map(Remark::into_comment).collect())
    }

    async fn post_comment(&self, discussion: Discussion, body: &str) -> Result<Comment> {
        let reply = self.api.send(Method::POST, &self.comments_path(discussion), &json!({"body": body})).await?;
        reply.created().map(Remark::into_comment)
    }

    async fn review_scope(&self, number: u64) -> Result<ReviewScope> {
        let scope = self.pull_request(number).await?.into_scope();
        scope.ok_or_else(|| Error::Refused("the repository that the pull request came from is gone".into()))
    }
}

impl Gitea {
    pub(crate) fn open(project: &Project, token: Option<&str>, network: &BTreeMap<String, String>) -> Result<Self> {
        let Project { base, repository, .. } = project;
        let headers = |token: &str| vec![("authorization", format!("token {token}"))];
        Ok(Self {
            api: Api::open(&format!("{base}/api/v1"), token, network, headers)?,
            base: parse(base)?,
            repo: format!("/repos/{repository}"),
            needs_base_tip: AtomicBool::new(false),
        })
    }

    async fn pull_request(&self, number: u64) -> Result<PullRequest> {
        self.api.get(&self.pull_path(number)).await
    }

    async fn recent_pulls(&self) -> Result<Vec<PullRequest>> {
        let mut pulls = Vec::new();
        for page in 1..=SEARCHED_PAGES {
            let path = format!("{}/pulls?state=all&sort=recentupdate&limit={PAGE_SIZE}&page={page}", self.repo);
            // A pull request whose repository is damaged is listed as null.
            let listed: Vec<Option<PullRequest>> = self.api.get(&path).await?;
            if listed.is_empty() {
                break;
            }
            pulls.extend(listed.into_iter().flatten());
        }
        Ok(pulls)
    }

    /// Gitea shows the branch's tip as the head even after the merge, when it may have commits that were never merged.
    async fn with_merged_head(&self, mut request: PullRequest) -> Result<PullRequest> {
        if request.merged
            && let Some(head) = self.recorded_head(request.number).await?
        {
            request.head.sha = head;
        }
        Ok(request)
    }

    /// The head as Gitea has taken it in. That follows each push after a moment, until the pull request is merged.
    async fn recorded_head(&self, number: u64) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Reference {
            object: Commit,
        }
        let found: Option<Vec<Reference>> =
            self.api.find(&format!("{}/git/refs/pull/{number}/head", self.repo)).await?;
        Ok(found.into_iter().flatten().next().map(|reference| reference.object.sha))
    }

    /// The newest commits that `to` has and `from` lacks, newest first.
    async fn commits_between(&self, from: &str, to: &str, limit: usize) -> Result<Vec<Commit>> {
        let range = format!("sha={}&not={}&limit={limit}", segment(to), segment(from));
        self.api.get(&format!("{}/commits?{range}&stat=false&verification=false&files=false", self.repo)).await
    }

    /// This list has no pages.
    async fn comments(&self, discussion: Discussion) -> Result<Vec<Remark>> {
        self.api.get(&self.comments_path(discussion)).await
    }

    async fn reviews(&self, number: u64) -> Result<Vec<Review>> {
        self.list(&format!("{}/reviews", self.pull_path(number)), |page: Vec<Review>| page).await
    }

    /// Reads on until a page is empty. These lists link to no next page, and a page may be short without being the last.
    pub(crate) async fn list<Page: DeserializeOwned, T>(
        &self,
        path: &str,
        items_of: fn(Page) -> Vec<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for page in 1..=MAX_PAGES {
            let more = items_of(self.api.get(&format!("{path}?limit={PAGE_SIZE}&page={page}")).await?);
            if more.is_empty() {
                return Ok(items);
            }
            items.extend(more);
        }
        Err(Error::Refused(format!("the list at {path} is over {MAX_PAGES} pages")))
    }

    fn pull_path(&self, number: u64) -> String {
        format!("{}/pulls/{number}", self.repo)
    }

    fn comments_path(&self, discussion: Discussion) -> String {
        let (Discussion::Issue(number) | Discussion::Pull(number)) = discussion;
        format!("{}/issues/{number}/comments", self.repo)
    }
}
