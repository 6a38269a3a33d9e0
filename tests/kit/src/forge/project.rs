//! A world whose repository is on a forge, and whose agent adds a greeting.

use std::fs;

use serde_json::{Value, json};

use super::model::{FIRST_PULL, ISSUE, Pull};
use super::{Forge, REPOSITORY, Site, TOKEN};
use crate::agent::Call;
use crate::graph::patched;
use crate::job::{Job, OPENAI_KEY};
use crate::machine::files_containing;
use crate::rest::openai_connection;
use crate::rpc::resume_request;
use crate::run::{Ended, Run};
use crate::world::Builder;
use crate::{Turn, World, assert_lacks};

pub const TITLE: &str = "Greet the user";
pub const DESCRIPTION: &str = "The app now says hello.";

pub struct Project {
    pub world: World,
    pub forge: Forge,
    pub site: Site,
}

impl Project {
    pub fn on(site: Site) -> Self {
        Self::in_world(World::with(), site)
    }

    pub fn in_world(world: Builder, site: Site) -> Self {
        let mut world = world.behind_proxy().agent(play).start();
        if site == Site::GitLabUnderPath {
            world.repository = world.git.publish("lab/acme/app", &[("README.md", "The app.\n")]);
        }
        let forge = Forge::in_front_of(&world.git, &world.repository, site);
        Self { world, forge, site }
    }

    /// Starts `software-change` for the issue, with flags such as `--ship`.
    #[track_caller]
    pub fn change(&self, flags: &str) -> Run {
        self.change_with(flags, |job| job)
    }

    #[track_caller]
    pub fn change_with(&self, flags: &str, adjust: impl FnOnce(Job) -> Job) -> Run {
        let job = adjust(self.world.job().template(&format!("software-change {flags}")));
        let job = job.input(json!({"task": "Greet", "issueNumber": ISSUE.to_string()}));
        if self.site == Site::GitHub {
            return self.through_client(job).flag("--repository", REPOSITORY).start();
        }
        let feedback = flags.contains("--no-pr-feedback").then_some("ignore");
        self.submit(job, json!({"kind": "git_delivery", "pullRequestFeedback": feedback}))
    }

    /// For a template, whose node `deliver` the client binds itself.
    pub fn through_client(&self, job: Job) -> Job {
        job.plan(json!({"nodes": {"deliver": null}})).secret("GH_TOKEN", TOKEN)
    }

    /// Submits by hand, since the official client knows no forge but github.com.
    #[track_caller]
    pub fn submit(&self, job: Job, binding: Value) -> Run {
        self.world.submit(&self.request(job, binding))
    }

    /// A submission in which the node `deliver` has `binding` and the forge's token.
    pub fn request(&self, job: Job, binding: Value) -> Value {
        let (connection, variable) = self.connection();
        let binding = patched(json!({"connections": {connection: [variable]}}), &binding);
        let mut request = job.request();
        request["submission"]["runtime"]["nodes"]["deliver"] = binding;
        request["connections"][connection] = json!({variable: TOKEN});

        let url = format!("{}/{REPOSITORY}.git", self.site.base());
        let mut forge = json!({"provider": format!("source.{connection}"), "repository": REPOSITORY});
        if self.site != Site::GitHub {
            forge["baseUrl"] = self.site.base().into();
        }
        request["submission"]["source"]["repository"] = json!(url);
        request["submission"]["source"]["remote"] = json!({"url": url, "forge": forge});
        request
    }

    #[track_caller]
    pub fn resume(&self, run: &Run) -> Run {
        let (connection, variable) = self.connection();
        if self.site == Site::GitHub {
            return run.successor(run.try_to_resume(&[], &[("OPENAI_API_KEY", OPENAI_KEY), (variable, TOKEN)]));
        }
        let mut request = resume_request(&run.id, None);
        request["connections"][connection] = json!({variable: TOKEN});
        let receipt = self.world.rpc().call("run/resume", request).unwrap();
        self.world.client.run_with_id(receipt["runId"].as_str().expect("a run ID"))
    }

    /// Follows the run up through `/api`, with the secrets that it needs.
    #[track_caller]
    pub fn follow_up(&self, run: &Run, text: &str) -> Run {
        let (connection, variable) = self.connection();
        let mut connections = openai_connection();
        connections[connection] = json!({variable: TOKEN});
        run.go_on("follow-up", json!({"text": text, "connections": connections}))
    }

    fn connection(&self) -> (&'static str, &'static str) {
        if self.site.is_github() { ("github", "GH_TOKEN") } else { ("gitlab", "GITLAB_TOKEN") }
    }

    /// Decides what the worker runs in its next round.
    pub fn work_once(&self, command: impl ToString) {
        self.world.agent.once("worker", Turn::agree().after_running(command));
    }

    /// In its next round the worker writes the greeting, and commits it itself.
    pub fn commit_greeting_once(&self, title: &str) {
        let commit = format!("git -c user.name=Agent -c user.email=agent@example.test commit -m '{title}'");
        self.work_once(format!("echo hello >greeting.txt; git add greeting.txt; {commit}"));
    }

    /// Why the worker was sent back each time: delivery's label, and what it had to say.
    pub fn repairs(&self) -> Vec<(String, String)> {
        repairs_in(&self.world.agent.calls())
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
        self.forge.model().pull(FIRST_PULL).expect("a pull request")
    }

    /// Someone else adds a commit to `branch`, which starts from `main` if it is new. Returns the commit.
    pub fn push_to(&self, branch: &str, path: &str, text: &str) -> String {
        let repository = &self.world.repository;
        let start = if self.forge.model().commit_of(branch).is_some() { branch } else { "main" };
        repository.git(&["fetch", repository.bare.to_str().unwrap(), start]);
        repository.git(&["switch", "--detach", "FETCH_HEAD"]);
        fs::write(repository.checkout.join(path), text).unwrap();
        repository.git(&["add", path]);
        repository.git(&["commit", "-m", "Change something else"]);
        repository.git(&["push", "origin", &format!("HEAD:refs/heads/{branch}")]);
        let commit = repository.head();
        repository.git(&["switch", "main"]);
        commit
    }

    /// The run has succeeded, and its receipt names what the forge has merged.
    #[track_caller]
    pub fn assert_merged(&self, run: &Run) -> Ended {
        let run = run.wait().succeeded();
        let (pull, receipt) = (self.forge.only_pull(), &run.result()["output"]);
        assert_eq!(receipt["outcome"], "merged");
        assert_eq!(receipt["pullRequestId"], pull.number.to_string());
        assert_eq!(receipt["headRevision"], pull.head);
        assert_eq!(receipt["mergeRevision"].as_str(), pull.shown_merge());
        let model = self.forge.model();
        assert_eq!(receipt["mergeRevision"], model.tip("main"));
        assert_eq!(model.file("main", "greeting.txt").as_deref(), Some("hello"));
        assert_eq!(model.branches(), ["main", &pull.branch]);
        run
    }

    #[track_caller]
    pub fn assert_token_left_nowhere(&self, run: &Ended) {
        let (agents, server) = (self.world.agent.calls(), &self.world.server);
        assert_lacks(&format!("{}{}{}{agents:?}", run.log(), run.status, server.log()), TOKEN);
        assert_eq!(files_containing(server.folder(), TOKEN), [""; 0]);
    }
}

pub(crate) fn repairs_in(calls: &[Call]) -> Vec<(String, String)> {
    let inputs = calls.iter().filter(|call| call.model() == "worker").filter_map(Call::input);
    let text = |value: &Value| value.as_str().map(str::to_owned);
    inputs.filter_map(|input| text(&input["phase"]["after"]).zip(text(&input["deliveryFeedback"]))).collect()
}

#[track_caller]
pub(crate) fn only_repair_of(mut repairs: Vec<(String, String)>, label: &str) -> String {
    assert!(repairs.len() == 1 && repairs[0].0 == label, "expected one {label}, got {repairs:#?}");
    repairs.remove(0).1
}

/// The acceptance reviewer's answer, from which a pull request gets its text.
pub fn acceptance(title: &str, description: &str) -> Turn {
    Turn::answer(json!({
        "output": {"title": title, "description": description},
        "signals": {"verdict": "accepted"}, "diagnostic": {"message": "Fine."},
    }))
}

/// The worker writes the greeting, over any conflict, and changes one more file with each repair.
pub(crate) fn play(call: &Call) -> Turn {
    let is_repair = call.input().is_some_and(|input| input["phase"]["after"].is_string());
    match call.model() {
        "worker" if is_repair => {
            Turn::agree().after_running("echo hello >greeting.txt; echo repaired >>repairs.txt; git add -A")
        }
        "worker" => Turn::agree().after_running("echo hello >greeting.txt"),
        "acceptance" => acceptance(TITLE, DESCRIPTION),
        _ => Turn::agree(),
    }
}
