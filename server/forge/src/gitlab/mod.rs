//! gitlab.com, and GitLab on any other address.

mod notes;
mod pipeline;
mod state;
mod text;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use zeroshot_protocol::forge::{Discussion, Project, ReviewScope};

use self::notes::{Member, Note, Profile, Reviewer, Thread, User};
use self::pipeline::{Job, ListedPipeline, Pipeline};
use self::state::{MergeRequest, Settings};
use crate::http::{Api, segment};
use crate::shared::{CHECKS_AFTER_FAILURE, classify_refused_merge, filter_by_write_access, only_pull, waiting};
use crate::{Access, Comment, Error, Feedback, Forge, MoreChecks, Pull, PullState, Readiness, Result, Status};

pub struct GitLab {
    pub(crate) api: Api,
    /// `/projects/ID`.
    pub(crate) project: String,
    web_url: String,
    /// Whether each user who has been looked up is a bot. That never changes, and the look-up has a low rate limit.
    bots: Mutex<HashMap<u64, bool>>,
}

#[derive(Deserialize)]
struct MergeCommit {
    parent_ids: Vec<String>,
}

#[derive(Deserialize)]
struct Commit {
    id: String,
}

#[derive(Deserialize)]
struct Branch {
    commit: Commit,
}

impl Forge for GitLab {
    fn connect(project: &Project, access: &Access) -> Result<Self> {
        Self::open(project, Some(&access.token), &access.network)
    }

    fn sanitize_title(title: &str) -> String {
        text::sanitize_title(title)
    }

    fn sanitize_text(text: &str) -> String {
        text::sanitize_text(text)
    }

    async fn find_pull(&self, head: &str, base: Option<&str>) -> Result<Option<Pull>> {
        let mut query = vec![("state", "all"), ("source_branch", head)];
        query.extend(base.map(|base| ("target_branch", base)));
        let found: Vec<MergeRequest> = self.api.list(&format!("{}/merge_requests", self.project), &query).await?;
        only_pull(
            found.into_iter().filter(|request| request.has_branches(head, base)).map(MergeRequest::into_pull).collect(),
        )
    }

    async fn open_pull(&self, head: &str, base: &str, title: &str, body: &str) -> Result<Pull> {
        let mut request = json!({"source_branch": head, "target_branch": base, "title": title, "description": body});
        // Older versions apply the project's squash setting only to merge requests that are made in the browser.
        if self.api.get::<Settings>(&self.project).await?.squashes_by_default() {
            request["squash"] = true.into();
        }
        let reply = self.api.send(Method::POST, &format!("{}/merge_requests", self.project), &request).await?;
        if reply.status.is_client_error() {
            let error_message = reply.error_message();
            let mentions = |text| error_message.to_lowercase().contains(text);
            if reply.status == StatusCode::CONFLICT || mentions("source") && mentions("not exist") {
                return Err(Error::transient(error_message));
            }
        }
        reply.json().map(MergeRequest::into_pull)
    }

    async fn update_pull(&self, number: u64, title: &str, body: &str) -> Result<()> {
        // A person who made it a draft has held it back, and a plain title would undo that.
        let is_draft = self.merge_request(number).await?.draft;
        let title = if is_draft { text::draft_title(title) } else { title.to_owned() };
        let request = json!({"title": title, "description": body});
        self.api.send(Method::PUT, &self.pull_path(number), &request).await?.success()
    }

    async fn status(&self, number: u64) -> Result<Status> {
        let settings: Settings = self.api.get(&self.project).await?;
        // The train is read first, so that a merge request that has just left it shows as merged or as removed.
        let is_queued = settings.has_trains() && self.is_on_train(number).await?;
        let request = self.merge_request(number).await?;
        let head = request.sha.clone().ok_or_else(still_preparing)?;
        let mut status = Status {
            head,
            base: Some(request.target_branch.clone()),
            state: request.pull_state(),
            readiness: request.readiness(&settings, None),
            more_checks: MoreChecks::No,
            has_queue: settings.has_trains(),
            last_removal: None,
        };
        if status.state != PullState::Open {
            return Ok(status);
        }
        let notes = if settings.has_trains() || request.draft { self.notes(number).await? } else { Vec::new() };
        if is_queued {
            status.readiness = Readiness::Queued;
        } else if request.draft && notes::is_draft_from_last_push(&notes) {
            status.readiness = Readiness::DraftFromCommit;
        } else {
            let pipeline = self.pipeline_of_head(&request).await?;
            status.readiness = self.readiness(&request, &settings, pipeline).await?;
            status.more_checks = self.more_checks(&request, &settings, pipeline).await?;
        }
        status.last_removal = notes.into_iter().rev().find_map(Note::into_removal);
        Ok(status)
    }

    async fn branch_tip(&self, branch: &str) -> Result<String> {
        let path = format!("{}/repository/branches/{}", self.project, segment(branch));
        Ok(self.api.get::<Branch>(&path).await?.commit.id)
    }

    async fn branch_contains(&self, branch: &str, commit: &str) -> Result<bool> {
        let query = format!("refs[]={}&refs[]={}", segment(branch), segment(commit));
        let merge_base: Commit = self.api.get(&format!("{}/repository/merge_base?{query}", self.project)).await?;
        Ok(merge_base.id == commit)
    }

    async fn job_log(&self, job: u64, bytes: usize) -> Result<String> {
        self.api.tail(&format!("{}/jobs/{job}/trace", self.project), bytes).await
    }

    async fn feedback(&self, number: u64) -> Result<Vec<Feedback>> {
        let notes = self.notes(number).await?.into_iter().filter_map(Note::into_feedback);
        // Older versions have no such list, and no way to request changes.
        let reviewers = self.api.find::<Vec<Reviewer>>(&format!("{}/reviewers", self.pull_path(number))).await?;
        let reviews = reviewers.into_iter().flatten().filter_map(Reviewer::into_feedback);
        filter_by_write_access(notes.chain(reviews).collect(), |user, _| self.is_human_writer(user)).await
    }

    /// GitLab can only rebase, which would rewrite the branch, so [`Self::status`] never says `Behind`.
    async fn update_branch(&self, _number: u64, _head: &str) -> Result<()> {
        Err(Error::Refused("GitLab cannot merge the target branch into a merge request".into()))
    }

    async fn mark_ready(&self, number: u64) -> Result<()> {
        let title = text::sanitize_title(&self.merge_request(number).await?.title);
        self.api.send(Method::PUT, &self.pull_path(number), &json!({"title": title})).await?.success()
    }

    async fn merge(&self, number: u64, head: &str) -> Result<()> {
        let settings: Settings = self.api.get(&self.project).await?;
        let (method, path) = if settings.has_trains() {
            (Method::POST, self.train_path(number))
        } else {
            (Method::PUT, format!("{}/merge", self.pull_path(number)))
        };
        let mut request = json!({"sha": head});
        if settings.requires_squash() {
            request["squash"] = true.into();
        }
        let reply = self.api.send(method, &path, &request).await?;
        match reply.status {
            status if status.is_success() => Ok(()),
            StatusCode::CONFLICT => Err(Error::outdated(reply.error_message())),
            _ => classify_refused_merge(self, number, head, reply.error_message()).await,
        }
    }

    async fn leave_queue(&self, number: u64) -> Result<()> {
        if !self.api.get::<Settings>(&self.project).await?.has_trains() || !self.is_on_train(number).await? {
            return Ok(());
        }
        let cancel = async |action| {
            self.api.send(Method::POST, &format!("{}/{action}", self.pull_path(number)), &json!({})).await
        };
        let mut reply = cancel("cancel_auto_merge").await?;
        if reply.status == StatusCode::NOT_FOUND {
            // The endpoint's name before GitLab 19.5. It answers 201 even when it has cancelled nothing.
            reply = cancel("cancel_merge_when_pipeline_succeeds").await?;
        }
        if self.is_on_train(number).await? && self.merge_request(number).await?.pull_state() == PullState::Open {
            reply.success()?;
            return Err(Error::transient("the merge request is still on the merge train"));
        }
        Ok(())
    }

    async fn own_comments(&self, discussion: Discussion) -> Result<Vec<Comment>> {
        let me: User = self.api.get("/user").await?;
        let path = format!("{}/{}/notes", self.project, page(discussion));
        let notes: Vec<Note> = self.api.list(&path, &[("sort", "asc")]).await?;
        let own = notes.into_iter().filter(|note| note.author.id == me.id && !note.system);
        Ok(own.map(|note| self.comment(discussion, note)).collect())
    }

    async fn post_comment(&self, discussion: Discussion, body: &str) -> Result<Comment> {
        let path = format!("{}/{}/notes", self.project, page(discussion));
        let note = self.api.send(Method::POST, &path, &json!({"body": body})).await?.created()?;
        Ok(self.comment(discussion, note))
    }

    async fn review_scope(&self, number: u64) -> Result<ReviewScope> {
        let request = self.merge_request(number).await?;
        let base_repository = self.api.get::<Settings>(&self.project).await?.path_with_namespace;
        let head_repository = match request.source_project_id {
            _ if !request.is_from_fork() => base_repository.clone(),
            Some(fork) => self.api.get::<Settings>(&format!("/projects/{fork}")).await?.path_with_namespace,
            None => {
                return Err(Error::Refused("the project that the merge request came from is gone".into()));
            }
        };
        let (base_revision, head_revision) =
            request.diff_refs.and_then(|diff| diff.start_sha.zip(diff.head_sha)).ok_or_else(still_preparing)?;
        Ok(ReviewScope {
            base_repository,
            base_branch: request.target_branch,
            base_revision,
            head_repository,
            head_branch: request.source_branch,
            head_revision,
        })
    }
}

impl GitLab {
    pub(crate) fn open(project: &Project, token: Option<&str>, network: &BTreeMap<String, String>) -> Result<Self> {
        let Project { base, repository, .. } = project;
        let api = Api::open(&format!("{base}/api/v4"), token, network, |token| vec![("private-token", token.into())])?;
        Ok(Self {
            api,
            project: format!("/projects/{}", segment(repository)),
            web_url: format!("{base}/{repository}"),
            bots: Mutex::default(),
        })
    }

    async fn merge_request(&self, number: u64) -> Result<MergeRequest> {
        self.api.get(&self.pull_path(number)).await
    }

    async fn pipeline_of_head<'a>(&self, request: &'a MergeRequest) -> Result<Option<&'a Pipeline>> {
        match &request.head_pipeline {
            Some(pipeline) if self.ran_on(pipeline, &request.head()).await? => Ok(Some(pipeline)),
            _ => Ok(None),
        }
    }

    async fn readiness(
        &self,
        request: &MergeRequest,
        settings: &Settings,
        pipeline: Option<&Pipeline>,
    ) -> Result<Readiness> {
        match (request.readiness(settings, pipeline), pipeline) {
            (Readiness::ChecksFailed(_), Some(pipeline)) => {
                let path = format!("{}/pipelines/{}/jobs", self.project, pipeline.id);
                let failed: Vec<Job> = self.api.list(&path, &[("scope[]", "failed")]).await?;
                Ok(pipeline.classify_failure(failed))
            }
            (Readiness::Ready | Readiness::NeedsPeople(_) | Readiness::Blocked(_), Some(pipeline))
                if pipeline.status == "skipped" && self.has_last_pipeline_failed(request.iid).await? =>
            {
                Ok(waiting(CHECKS_AFTER_FAILURE))
            }
            (readiness, _) => Ok(readiness),
        }
    }

    /// Skipped pipelines do not count.
    async fn has_last_pipeline_failed(&self, number: u64) -> Result<bool> {
        let pipelines: Vec<ListedPipeline> =
            self.api.list(&format!("{}/pipelines", self.pull_path(number)), &[]).await?;
        let last = pipelines.iter().filter(|pipeline| pipeline.status != "skipped").max_by_key(|pipeline| pipeline.id);
        Ok(last.is_some_and(|pipeline| pipeline.status == "failed"))
    }

    async fn more_checks(
        &self,
        request: &MergeRequest,
        settings: &Settings,
        pipeline: Option<&Pipeline>,
    ) -> Result<MoreChecks> {
        if request.needs_pipeline(settings) {
            Ok(MoreChecks::No)
        } else if pipeline.is_none() && self.has_had_a_pipeline().await? {
            Ok(MoreChecks::Likely)
        } else {
            Ok(MoreChecks::Possible)
        }
    }

    async fn has_had_a_pipeline(&self) -> Result<bool> {
        match self.api.find::<Vec<IgnoredAny>>(&format!("{}/pipelines?per_page=1", self.project)).await {
            Ok(pipelines) => Ok(pipelines.is_some_and(|pipelines| !pipelines.is_empty())),
            // That is GitLab's answer where CI/CD is turned off.
            Err(Error::Denied(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Whether the pipeline ran on `head`, or on its merge with the target branch.
    async fn ran_on(&self, pipeline: &Pipeline, head: &str) -> Result<bool> {
        if pipeline.sha == head || !pipeline.runs_on_a_merge() {
            return Ok(pipeline.sha == head);
        }
        let path = format!("{}/repository/commits/{}", self.project, segment(&pipeline.sha));
        let merge: Option<MergeCommit> = self.api.find(&path).await?;
        Ok(merge.is_some_and(|merge| merge.parent_ids.iter().any(|parent| parent == head)))
    }

    async fn is_on_train(&self, number: u64) -> Result<bool> {
        Ok(self.api.find::<IgnoredAny>(&self.train_path(number)).await?.is_some())
    }

    /// Oldest first.
    async fn notes(&self, number: u64) -> Result<Vec<Note>> {
        let threads: Vec<Thread> = self.api.list(&format!("{}/discussions", self.pull_path(number)), &[]).await?;
        let mut notes = Vec::from_iter(threads.into_iter().flat_map(|thread| thread.notes));
        notes.sort_by_key(|note| note.id);
        Ok(notes)
    }

    /// A bot that reports coverage after each push would otherwise start one round after another.
    pub(crate) async fn is_human_writer(&self, user: u64) -> Result<bool> {
        Ok(self.is_writer(user).await? && !self.is_bot(user).await?)
    }

    pub(crate) async fn is_writer(&self, user: u64) -> Result<bool> {
        let member: Option<Member> = self.api.find(&format!("{}/members/all/{user}", self.project)).await?;
        Ok(member.is_some_and(|member| member.grants_write(user)))
    }

    async fn is_bot(&self, user: u64) -> Result<bool> {
        if let Some(is_bot) = self.bots().get(&user) {
            return Ok(*is_bot);
        }
        let profile: Option<Profile> = self.api.find(&format!("/users/{user}")).await?;
        let is_bot = profile.is_some_and(|profile| profile.bot);
        self.bots().insert(user, is_bot);
        Ok(is_bot)
    }

    fn bots(&self) -> MutexGuard<'_, HashMap<u64, bool>> {
        self.bots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn comment(&self, discussion: Discussion, note: Note) -> Comment {
        let url = format!("{}/-/{}#note_{}", self.web_url, page(discussion), note.id);
        Comment { id: note.id.to_string(), url, body: note.body }
    }

    fn pull_path(&self, number: u64) -> String {
        format!("{}/merge_requests/{number}", self.project)
    }

    fn train_path(&self, number: u64) -> String {
        format!("{}/merge_trains/merge_requests/{number}", self.project)
    }
}

fn still_preparing() -> Error {
    Error::transient("GitLab is still preparing the merge request")
}

pub(crate) fn page(discussion: Discussion) -> String {
    match discussion {
        Discussion::Issue(number) => format!("issues/{number}"),
        Discussion::Pull(number) => format!("merge_requests/{number}"),
    }
}
