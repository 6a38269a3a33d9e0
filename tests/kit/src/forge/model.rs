//! What GitHub and GitLab have in common, kept on a real bare repository.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::labels::LabelEvent;
use crate::process::stdout_of;
use crate::repository::git_in;

/// The one issue that exists.
pub const ISSUE: u64 = 3;
pub const ISSUE_TITLE: &str = "The app is rude";
pub const ISSUE_BODY: &str = "It never greets anyone.";
pub const FIRST_PULL: u64 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Person {
    pub id: u64,
    pub login: &'static str,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    None,
    Read,
    Write,
}

pub const TOKEN_OWNER: Person = Person { id: 101, login: "token-owner", access: Access::Write };
pub const WRITER: Person = Person { id: 102, login: "writer", access: Access::Write };
pub const READER: Person = Person { id: 103, login: "reader", access: Access::Read };
pub const STRANGER: Person = Person { id: 104, login: "stranger", access: Access::None };
/// An app on GitHub. On GitLab it is the user behind a project's token, and so a member.
pub const BOT: Person = Person { id: 105, login: "review-bot", access: Access::Write };
pub const PEOPLE: [Person; 5] = [TOKEN_OWNER, WRITER, READER, STRANGER, BOT];

/// The protection of the base branch. By default it requires one check, `build`, which always passes.
#[derive(Clone, Default)]
pub struct Rules {
    /// No check is required, and `test` is the only one.
    pub no_required_checks: bool,
    pub passing_test: bool,
    pub approval: bool,
    pub up_to_date: bool,
    pub queue: bool,
    pub only_squash: bool,
    /// Each inline comment begins a thread.
    pub resolved_threads: bool,
    pub linear_history: bool,
    /// A rule that the pull request never meets.
    pub restricted: bool,
}

/// How far the check `test` has got. Once finished, it passes if `greeting.txt` says hello.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Ci {
    Unreported,
    Running,
    /// It was cancelled. On GitHub a newer run of its workflow is queued, and a job that always runs has failed.
    Superseded,
    /// No job has run. On GitHub the workflow awaits approval, and on GitLab the runners' quota is used up.
    Held,
    #[default]
    Finished,
}

pub struct Check {
    pub id: u64,
    pub name: &'static str,
    pub is_required: bool,
    /// `None` while it runs.
    pub passed: Option<bool>,
}

/// The most important reason why a pull request cannot be merged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MergeBlocker {
    NotComputed,
    Conflict,
    Behind,
    TestFailed,
    TestAwaited,
    Approval,
    Threads,
    Restricted,
}

#[derive(Clone, Debug, Default)]
pub struct Pull {
    pub number: u64,
    pub title: String,
    pub body: String,
    pub branch: String,
    pub base: String,
    pub head: String,
    pub is_closed: bool,
    pub is_approved: bool,
    pub is_queued: bool,
    pub are_threads_resolved: bool,
    /// GitLab's own notes of pushes and drafts, oldest first.
    pub system_notes: Vec<String>,
    pub merge_commit: Option<String>,
    pub queue_events: Vec<QueueEvent>,
    /// For how many more reads the forge lags behind the last push or the merge.
    stale_reads: u32,
}

impl Pull {
    /// The merge commit, once the API reports it.
    pub fn shown_merge(&self) -> Option<&str> {
        self.merge_commit.as_deref().filter(|_| self.stale_reads == 0)
    }

    /// GitLab keeps this state in the title.
    pub fn is_draft(&self) -> bool {
        ["draft:", "[draft]", "(draft)"].iter().any(|prefix| self.title.to_lowercase().starts_with(prefix))
    }

    pub fn set_title(&mut self, title: &str) {
        let was_draft = self.is_draft();
        self.title = title.to_owned();
        if self.is_draft() != was_draft {
            let state = if was_draft { "ready" } else { "draft" };
            self.system_notes.push(format!("marked this merge request as **{state}**"));
        }
    }

    pub fn is_open(&self) -> bool {
        !self.is_closed && self.shown_merge().is_none()
    }
}

#[derive(Clone, Debug)]
pub struct QueueEvent {
    /// `None` for an entry.
    pub removal_reason: Option<&'static str>,
    pub head: String,
    pub at: String,
}

#[derive(Clone, Debug)]
pub struct Comment {
    pub id: u64,
    /// The number of the issue or pull request.
    pub on: u64,
    pub place: Place,
    pub author: Person,
    pub body: String,
    pub created_at: String,
    pub updated_at: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Conversation,
    Review,
    /// The first line of `greeting.txt`.
    Inline,
}

#[derive(Default)]
pub struct Model {
    pub rules: Rules,
    pub ci: Ci,
    pub app: Option<super::github_app::App>,
    /// The base branch has had checks.
    pub has_ci_history: bool,
    /// On GitHub, `test` comes from an app other than Actions, so it has a summary and no log.
    pub is_test_external: bool,
    /// GitHub answers a query for the base branch's rules with an error.
    pub refuses_rules: bool,
    /// A merge moves the base and leaves the pull request open.
    pub leaves_merged_pull_open: bool,
    /// For how many reads after a push mergeability is unknown, and after a merge the state is "open".
    pub lag: u32,
    /// How many of the next searches miss the pull requests that exist.
    pub stale_searches: u32,
    pub pulls: Vec<Pull>,
    pub comments: Vec<Comment>,
    /// The commands that GitLab found in a text, and would have run.
    pub quick_actions: Vec<String>,
    /// How far the forge's clock is behind.
    pub clock_lag: Duration,
    pub(super) label_events: Vec<LabelEvent>,
    bare: PathBuf,
    /// `refs/pull` or `refs/merge-requests`.
    pull_refs: &'static str,
    /// The commits on which `test` has run. A job's ID is its position plus [`FIRST_TEST_JOB`].
    tested: Vec<String>,
    ticks: u64,
    /// What Git has said about commits, by its arguments. Every poll asks the same, and commits do not change.
    commit_facts: RefCell<HashMap<Vec<String>, Option<String>>>,
}

const FIRST_TEST_JOB: u64 = 5_000_000_000;

impl Model {
    pub(super) fn of(bare: PathBuf, pull_refs: &'static str) -> Self {
        Self { bare, pull_refs, ..Self::default() }
    }

    /// Runs Git in the bare repository.
    #[track_caller]
    pub fn git(&self, args: &[&str]) -> String {
        stdout_of(git_in(&self.bare).args(args))
    }

    fn try_git(&self, args: &[&str]) -> Option<String> {
        let output = git_in(&self.bare).args(args).output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    /// For a question that names commits by their IDs.
    fn ask_about_commits(&self, args: &[&str]) -> Option<String> {
        let key = Vec::from_iter(args.iter().map(|arg| arg.to_string()));
        self.commit_facts.borrow_mut().entry(key).or_insert_with(|| self.try_git(args)).clone()
    }

    pub fn commit_of(&self, name: &str) -> Option<String> {
        let branch = name.strip_prefix("refs/heads/").unwrap_or(name);
        match fs::read_to_string(self.bare.join("refs/heads").join(branch)) {
            Ok(commit) => Some(commit.trim().to_owned()),
            Err(_) => self.try_git(&["rev-parse", "--verify", &format!("{name}^{{commit}}")]),
        }
    }

    #[track_caller]
    pub fn tip(&self, branch: &str) -> String {
        self.commit_of(&format!("refs/heads/{branch}")).expect("the branch exists")
    }

    pub fn file(&self, revision: &str, path: &str) -> Option<String> {
        self.try_git(&["show", &format!("{revision}:{path}")])
    }

    pub fn branches(&self) -> Vec<String> {
        let names = self.git(&["for-each-ref", "--format=%(refname:short)", "refs/heads"]);
        names.lines().map(str::to_owned).collect()
    }

    pub fn pull(&self, number: u64) -> Option<Pull> {
        self.pulls.iter().find(|pull| pull.number == number).cloned()
    }

    pub fn pull_mut(&mut self, number: u64) -> &mut Pull {
        self.pulls.iter_mut().find(|pull| pull.number == number).expect("the pull request exists")
    }

    /// Catches up with what was pushed.
    pub(super) fn follow_branches(&mut self) {
        for pull in self.pulls.clone().iter().filter(|pull| !pull.is_closed && pull.merge_commit.is_none()) {
            match self.commit_of(&format!("refs/heads/{}", pull.branch)) {
                None => self.pull_mut(pull.number).is_closed = true,
                Some(head) if head == pull.head => {}
                Some(head) => {
                    self.git(&["update-ref", &format!("{}/{}/head", self.pull_refs, pull.number), &head]);
                    self.tested.push(head.clone());
                    let lag = self.lag;
                    let pull = self.pull_mut(pull.number);
                    let earlier = std::mem::replace(&mut pull.head, head);
                    pull.stale_reads = lag;
                    let number = pull.number;
                    if !earlier.is_empty() && self.pull_refs == "refs/merge-requests" {
                        self.note_push(number, &earlier);
                    }
                }
            }
        }
    }

    /// GitLab makes a draft of a merge request that is pushed a commit with a title such as `fixup! …`.
    fn note_push(&mut self, number: u64, earlier: &str) {
        let range = format!("{earlier}..{}", self.pull_mut(number).head);
        let log = self.git(&["log", "--format=%H %s", &range]);
        let pull = self.pull_mut(number);
        pull.system_notes.push(format!("added {} commits", log.lines().count()));
        let mut commits = log.lines().filter_map(|line| line.split_once(' '));
        if let Some((commit, _)) = commits.find(|(_, title)| title.starts_with("fixup! "))
            && !pull.is_draft()
        {
            pull.title.insert_str(0, "Draft: ");
            pull.system_notes.push(format!("marked this merge request as **draft** from {commit}"));
        }
    }

    pub fn open(&mut self, branch: &str, base: &str, title: &str, body: &str) -> Pull {
        let number = FIRST_PULL + self.pulls.len() as u64;
        let [branch, base, title, body] = [branch, base, title, body].map(str::to_owned);
        self.pulls.push(Pull { number, title, body, branch, base, ..Pull::default() });
        self.follow_branches();
        self.pull_mut(number).clone()
    }

    pub(super) fn search(&mut self, branch: Option<&str>, base: Option<&str>) -> Vec<Pull> {
        if !self.pulls.is_empty() && self.stale_searches > 0 {
            self.stale_searches -= 1;
            return Vec::new();
        }
        let fits = |wanted: Option<&str>, name: &str| wanted.is_none_or(|wanted| wanted == name);
        self.pulls.iter().filter(|pull| fits(branch, &pull.branch) && fits(base, &pull.base)).cloned().collect()
    }

    pub(super) fn open_pull_from(&self, branch: &str) -> Option<u64> {
        self.pulls.iter().find(|pull| pull.is_open() && pull.branch == branch).map(|pull| pull.number)
    }

    /// Reads a pull request's state, which brings the forge's background work one step on.
    pub(super) fn poll(&mut self, number: u64) -> Option<Pull> {
        let pull = self.pull(number)?;
        self.pull_mut(number).stale_reads = pull.stale_reads.saturating_sub(1);
        Some(pull)
    }

    /// Two optional checks that never pass and `build`, unless no check is required, and then `test`.
    pub(super) fn checks(&self, commit: &str) -> Vec<Check> {
        let mut checks = Vec::new();
        if !self.rules.no_required_checks {
            checks.extend([
                Check { id: 1, name: "spelling", is_required: false, passed: Some(false) },
                Check { id: 2, name: "benchmark", is_required: false, passed: None },
                Check { id: 3, name: "build", is_required: true, passed: Some(true) },
            ]);
        }
        if self.ci != Ci::Unreported {
            let position = self.tested.iter().position(|tested| tested == commit).unwrap_or_default();
            checks.push(Check {
                id: FIRST_TEST_JOB + position as u64,
                name: "test",
                is_required: self.rules.passing_test,
                passed: self.test_result(commit),
            });
        }
        checks
    }

    pub(super) fn test_result(&self, commit: &str) -> Option<bool> {
        let greeting = || self.ask_about_commits(&["show", &format!("{commit}:greeting.txt")]);
        (self.ci == Ci::Finished).then(|| greeting().as_deref() == Some("hello"))
    }

    /// The project's workflows also have a rule of their own, for titles that begin with `docs:`.
    pub(super) fn skips_ci(&self, commit: &str) -> bool {
        let message = self.ask_about_commits(&["log", "-1", "--format=%B", commit]).expect("the commit exists");
        message.contains("[skip ci]") || message.starts_with("docs:")
    }

    /// The commits that have been a pull request's head, oldest first.
    pub(super) fn heads(&self) -> &[String] {
        &self.tested
    }

    pub(super) fn threads(&self, pull: &Pull) -> Vec<Comment> {
        self.comments_on(pull.number).into_iter().filter(|comment| comment.place == Place::Inline).collect()
    }

    pub(super) fn commit_of_job(&self, id: u64) -> Option<&String> {
        self.tested.get(id.checked_sub(FIRST_TEST_JOB)? as usize)
    }

    /// Far longer than an agent should be shown, with what matters at the end.
    pub(super) fn job_log(&self, id: u64) -> String {
        let Some(commit) = self.commit_of_job(id) else { return "Unknown word: app\n".to_owned() };
        let greeting = self.file(commit, "greeting.txt").unwrap_or_default();
        let progress = "Compiling one more dependency\n".repeat(10_000);
        format!("The job begins\n{progress}expected hello, found {greeting}\n")
    }

    pub(super) fn merge_blocker(&self, pull: &Pull) -> Option<MergeBlocker> {
        let is_behind =
            || self.ask_about_commits(&["merge-base", "--is-ancestor", &self.tip(&pull.base), &pull.head]).is_none();
        let test = if self.rules.passing_test { self.test_result(&pull.head) } else { Some(true) };
        if pull.stale_reads > 0 {
            Some(MergeBlocker::NotComputed)
        } else if self.merged_tree(pull).is_none() {
            Some(MergeBlocker::Conflict)
        } else if self.rules.up_to_date && is_behind() {
            Some(MergeBlocker::Behind)
        } else if test != Some(true) {
            Some(if test.is_none() { MergeBlocker::TestAwaited } else { MergeBlocker::TestFailed })
        } else if self.rules.approval && !pull.is_approved {
            Some(MergeBlocker::Approval)
        } else if self.rules.resolved_threads && !pull.are_threads_resolved && !self.threads(pull).is_empty() {
            Some(MergeBlocker::Threads)
        } else {
            self.rules.restricted.then_some(MergeBlocker::Restricted)
        }
    }

    fn merged_tree(&self, pull: &Pull) -> Option<String> {
        self.ask_about_commits(&["merge-tree", "--write-tree", &self.commit_of(&pull.base)?, &pull.head])
    }

    fn commit_merge(&self, pull: &Pull, parents: &[&str], branch: &str) -> Option<String> {
        let tree = self.merged_tree(pull)?;
        let mut args = vec!["commit-tree", &tree, "-m", &pull.title];
        args.extend(parents.iter().flat_map(|parent| ["-p", parent]));
        let commit = self.git(&args);
        self.git(&["update-ref", &format!("refs/heads/{branch}"), &commit]);
        Some(commit)
    }

    pub fn merge(&mut self, number: u64) -> Pull {
        let (pull, lag) = (self.pull_mut(number).clone(), self.lag);
        let parents = [pull.base.as_str(), &pull.head];
        let parents = if self.rules.only_squash { &parents[..1] } else { &parents };
        let commit = self.commit_merge(&pull, parents, &pull.base).expect("no conflict");
        if self.leaves_merged_pull_open {
            return pull;
        }
        let pull = self.pull_mut(number);
        (pull.merge_commit, pull.is_queued, pull.stale_reads) = (Some(commit), false, lag);
        pull.clone()
    }

    /// Merges the base into the branch. False if they conflict.
    pub fn update_branch(&mut self, pull: &Pull) -> bool {
        let merged = self.commit_merge(pull, &[&pull.head, &pull.base], &pull.branch);
        self.follow_branches();
        merged.is_some()
    }

    pub(super) fn enqueue(&mut self, number: u64) {
        self.record_queue_event(number, None);
    }

    pub fn remove_from_queue(&mut self, number: u64, reason: &'static str) {
        self.record_queue_event(number, Some(reason));
    }

    fn record_queue_event(&mut self, number: u64, removal_reason: Option<&'static str>) {
        let at = self.now();
        let pull = self.pull_mut(number);
        pull.is_queued = removal_reason.is_none();
        pull.queue_events.push(QueueEvent { removal_reason, head: pull.head.clone(), at });
    }

    pub fn comment(&mut self, on: u64, place: Place, author: Person, body: &str) -> Comment {
        let (id, now, body) = (4_000_000_000 + self.comments.len() as u64, self.now(), body.to_owned());
        let comment = Comment { id, on, place, author, body, created_at: now.clone(), updated_at: now };
        self.comments.push(comment.clone());
        comment
    }

    pub fn edit(&mut self, comment: &Comment, body: &str) {
        let now = self.now();
        let comment = self.comments.iter_mut().find(|other| other.id == comment.id).unwrap();
        (comment.body, comment.updated_at) = (body.to_owned(), now);
    }

    pub fn comments_on(&self, number: u64) -> Vec<Comment> {
        self.comments.iter().filter(|comment| comment.on == number).cloned().collect()
    }

    /// Later each time, though the forges count in whole seconds.
    pub(super) fn now(&mut self) -> String {
        self.ticks += 1;
        humantime::format_rfc3339_seconds(self.clock()).to_string()
    }

    pub(super) fn clock(&self) -> SystemTime {
        SystemTime::now() + Duration::from_secs(self.ticks) - self.clock_lag
    }
}
