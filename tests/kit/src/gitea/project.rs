//! A repository of its own on a real Gitea, to which a world's agent adds a greeting.

use serde_json::{Value, json};
use uuid::Uuid;

use super::{Gitea, Repo, USER, skipped_without_gitea};
use crate::World;
use crate::forge::project::{only_repair_of, play, repairs_in};
use crate::graph::patched;
use crate::job::Job;
use crate::rest::openai_connection;
use crate::rpc::resume_request;
use crate::run::{Ended, Run};
use crate::wait::wait_for;

/// The token's user, who has write access and is no administrator.
pub const DELIVERER: &str = "deliverer";
pub const WRITER: &str = "writer";
pub const READER: &str = "reader";
/// The check that [`Project::require`] requires.
pub const CHECK: &str = "ci/test";

/// Runs the scenarios in turn with one Gitea and one server, since a Gitea takes seconds to start.
pub fn run_scenarios(scenarios: &[fn(Project)]) {
    if skipped_without_gitea() {
        return;
    }
    let mut world = World::with_agent(play);
    let gitea = Gitea::start(&world.authority);
    for user in [DELIVERER, WRITER, READER] {
        gitea.add_user(user);
    }
    let token = gitea.token_of(DELIVERER);
    for scenario in scenarios {
        let repo = gitea.add_repository(USER, &Uuid::now_v7().to_string());
        for (user, right) in [(DELIVERER, "write"), (WRITER, "write"), (READER, "read")] {
            repo.grant(user, right);
        }
        let earlier_calls = world.agent.calls().len();
        scenario(Project { world: &mut world, repo, token: token.clone(), earlier_calls });
    }
}

pub struct Project<'a> {
    pub world: &'a mut World,
    pub repo: Repo<'a>,
    pub token: String,
    /// The agent's calls in earlier scenarios.
    earlier_calls: usize,
}

/// An open pull request at one head.
#[derive(Clone, Debug)]
pub struct Pull {
    pub number: u64,
    pub branch: String,
    pub head: String,
}

impl Project<'_> {
    /// Has `main` require [`CHECK`], and these rules.
    pub fn require(&self, rules: Value) {
        self.repo.protect(patched(json!({"enable_status_check": true, "status_check_contexts": ["ci/*"]}), &rules));
    }

    /// Starts `software-change` with flags such as `--ship`.
    #[track_caller]
    pub fn change(&self, flags: &str) -> Run {
        self.change_for(flags, json!({"task": "Greet"}))
    }

    #[track_caller]
    pub fn change_for(&self, flags: &str, input: Value) -> Run {
        let job = self.world.job().template(&format!("software-change {flags}")).input(input);
        self.submit(job, "git_delivery", &self.repo.tip("main"))
    }

    /// Submits by hand, since the official client cannot name this forge.
    #[track_caller]
    pub fn submit(&self, job: Job, delivery: &str, revision: &str) -> Run {
        let url = format!("{}.git", self.repo.url());
        let forge =
            json!({"provider": "source.gitea", "repository": self.repo.name, "baseUrl": self.repo.gitea.base()});
        let mut request = job.request();
        request["connections"] = self.connections();
        let submission = &mut request["submission"];
        submission["runtime"]["nodes"]["deliver"] =
            json!({"kind": delivery, "connections": {"gitea": ["GITEA_TOKEN"]}});
        submission["source"] =
            json!({"repository": url, "branch": "main", "revision": revision, "remote": {"url": url, "forge": forge}});
        self.world.submit(&request)
    }

    #[track_caller]
    pub fn resume(&self, run: &Run) -> Run {
        let mut request = resume_request(&run.id, None);
        request["connections"] = self.connections();
        let receipt = self.world.rpc().call("run/resume", request).unwrap();
        self.world.client.run_with_id(receipt["runId"].as_str().expect("a run ID"))
    }

    #[track_caller]
    pub fn follow_up(&self, run: &Run, text: &str) -> Run {
        run.go_on("follow-up", json!({"text": text, "connections": self.connections()}))
    }

    fn connections(&self) -> Value {
        patched(openai_connection(), &json!({"gitea": {"GITEA_TOKEN": self.token}}))
    }

    /// Why the worker was sent back each time: delivery's label, and what it had to say.
    pub fn repairs(&self) -> Vec<(String, String)> {
        repairs_in(&self.world.agent.calls()[self.earlier_calls..])
    }

    /// What delivery said when it sent the worker back, once and with `label`.
    #[track_caller]
    pub fn only_repair(&self, label: &str) -> String {
        only_repair_of(self.repairs(), label)
    }

    /// Waits until the run has looked at its pull request and found that it must wait.
    #[track_caller]
    pub fn waiting(&self, run: &Run) -> Pull {
        run.wait_for_log("Waiting for");
        let pull = self.repo.pulls().remove(0);
        let head = |field: &str| pull["head"][field].as_str().unwrap().to_owned();
        Pull { number: pull["number"].as_u64().unwrap(), branch: head("ref"), head: head("sha") }
    }

    /// Waits for another commit on the pull request's branch.
    #[track_caller]
    pub fn next_head(&self, run: &Run, pull: &Pull) -> Pull {
        let head = wait_for("another commit on the branch", || {
            let has_ended = !run.shown()["finishedAt"].is_null();
            let tip = Some(self.repo.tip(&pull.branch)).filter(|tip| *tip != pull.head);
            assert!(tip.is_some() || !has_ended, "the run has ended:\n{}", run.log());
            tip
        });
        Pull { head, ..pull.clone() }
    }

    pub fn pass(&self, pull: &Pull) {
        self.repo.set_status(&pull.head, CHECK, "success", "");
    }

    pub fn shown(&self, pull: &Pull) -> Value {
        self.repo.get(&format!("pulls/{}", pull.number))
    }

    pub fn edit(&self, pull: &Pull, changes: Value) {
        self.repo.call(WRITER, "PATCH", &format!("pulls/{}", pull.number), changes);
    }

    /// A person merges it, as soon as Gitea has finished looking for conflicts.
    #[track_caller]
    pub fn merge_by_hand(&self, pull: &Pull) {
        wait_for("the pull request to be mergeable", || (self.shown(pull)["mergeable"] == true).then_some(()));
        let request = json!({"Do": "merge", "force_merge": true});
        self.repo.call(USER, "POST", &format!("pulls/{}/merge", pull.number), request);
    }

    /// The run has succeeded, and its receipt names what Gitea has merged.
    #[track_caller]
    pub fn assert_merged(&self, run: &Run, pull: &Pull) -> Ended {
        let run = run.wait().succeeded();
        let (receipt, main) = (&run.result()["output"], self.repo.tip("main"));
        assert_eq!([&receipt["outcome"], &receipt["pullRequestId"]], ["merged", &pull.number.to_string()]);
        assert_eq!([&receipt["headRevision"], &receipt["mergeRevision"]], [&pull.head, &main]);
        assert_eq!(self.shown(pull)["merge_commit_sha"], main);
        assert_eq!(self.repo.file("main", "greeting.txt"), "hello\n");
        assert_eq!((self.repo.pulls().len(), self.repo.tip(&pull.branch)), (1, pull.head.clone()));
        run
    }
}
