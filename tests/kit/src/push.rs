//! The template `software-change` with `--push`, and a worker that runs one script a round.

use std::collections::VecDeque;
use std::fs;
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::agent::{Call, Turn};
use super::job::{Job, OPENAI_KEY};
use super::machine::install_program;
use super::process::stdout_of;
use super::repository::git_in;
use super::run::{Ended, Run};
use super::world::{Builder, World};

pub const PASSWORD: &str = "made-up p@ss:w0rd/for-pushing";
/// What the reviewer calls every change.
pub const TITLE: &str = "Greet the world";

/// A world whose Git host asks for [`PASSWORD`].
pub struct Pushing {
    pub world: World,
    scripts: Arc<Mutex<VecDeque<String>>>,
}

impl Pushing {
    pub fn start() -> Self {
        Self::of(World::with())
    }

    pub fn of(world: Builder) -> Self {
        let scripts = Arc::<Mutex<VecDeque<String>>>::default();
        let pending = scripts.clone();
        let world = world.agent(move |call| turn(call, &pending)).start();
        world.git.require_login("user", PASSWORD);
        Self { world, scripts }
    }

    /// A job whose worker runs one of `scripts` each round. A round too many is `worker_failed`.
    pub fn job(&self, scripts: &[&str]) -> Job {
        self.job_without_login(scripts).git_login("user", PASSWORD)
    }

    pub fn job_without_login(&self, scripts: &[&str]) -> Job {
        self.add_rounds(scripts);
        self.world.job().template("software-change --push").plan(json!({"nodes": {"deliver": null}}))
    }

    pub fn add_rounds(&self, scripts: &[&str]) {
        self.scripts.lock().unwrap().extend(scripts.iter().map(ToString::to_string));
    }

    #[track_caller]
    pub fn resume(&self, run: &Run, flags: &[&str]) -> Ended {
        let secrets = [("OPENAI_API_KEY", OPENAI_KEY), ("GIT_USERNAME", "user"), ("GIT_PASSWORD", PASSWORD)];
        run.successor(run.try_to_resume(flags, &secrets)).wait()
    }

    /// The worker's calls.
    pub fn rounds(&self) -> Vec<Call> {
        let calls = self.world.agent.calls().into_iter();
        calls.filter(|call| call.model() == "worker" && call.input().is_some()).collect()
    }

    /// What the worker was told about the delivery before its round `number`, which counts from 1.
    #[track_caller]
    pub fn feedback_in_round(&self, number: usize) -> String {
        let input = self.rounds()[number - 1].input().unwrap();
        assert_eq!(input["phase"]["after"], "repair_required");
        input["deliveryFeedback"].as_str().unwrap().to_owned()
    }

    /// Runs Git in the host's copy of the repository.
    #[track_caller]
    pub fn on_host(&self, args: &[&str]) -> String {
        stdout_of(git_in(&self.world.repository.bare).args(args))
    }

    pub fn branches(&self) -> Vec<String> {
        self.on_host(&["branch", "--format=%(refname:short)"]).lines().map(str::to_owned).collect()
    }

    /// The subjects of the commits that the run's branch adds to `main`, oldest first.
    #[track_caller]
    pub fn commits(&self, first_run: &Run) -> Vec<String> {
        let range = format!("main..{}", branch_of(first_run));
        self.on_host(&["log", "--reverse", "--format=%s", &range]).lines().map(str::to_owned).collect()
    }

    /// The trimmed text of a file on the run's branch.
    #[track_caller]
    pub fn file(&self, first_run: &Run, path: &str) -> String {
        self.on_host(&["show", &format!("{}:{path}", branch_of(first_run))])
    }

    /// The run's branch and its patch both change exactly these paths.
    #[track_caller]
    pub fn assert_change_is(&self, first_run: &Run, paths: &[&str]) {
        let delivered = self.on_host(&["diff", "--name-only", &format!("main...{}", branch_of(first_run))]);
        assert_eq!(Vec::from_iter(delivered.lines()), paths, "on the branch");
        assert_eq!(first_run.paths_in_patch(), paths, "in the patch");
    }

    /// Gives the host a Git hook, in Bash.
    pub fn hook_on_host(&self, name: &str, script: &str) {
        let hooks = self.world.repository.bare.join("hooks");
        fs::create_dir_all(&hooks).unwrap();
        fs::write(hooks.join("draft"), format!("#!/bin/bash\n{script}\n")).unwrap();
        install_program(&hooks.join("draft"), &hooks.join(name));
    }
}

pub fn branch_of(first_run: &Run) -> String {
    let digits: String = Sha256::digest(&first_run.id)[..10].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("zeroshot/v2-{digits}")
}

fn turn(call: &Call, scripts: &Mutex<VecDeque<String>>) -> Turn {
    match call.model() {
        "worker" => match scripts.lock().unwrap().pop_front() {
            Some(script) => Turn::agree().after_running(script),
            None => Turn::script("exit 1"),
        },
        "acceptance" => Turn::answer(json!({
            "output": {"title": TITLE, "description": "It was silent."},
            "signals": {"verdict": "accepted"}, "diagnostic": {"message": "Good."},
        })),
        _ => Turn::agree(),
    }
}
