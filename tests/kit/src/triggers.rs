//! A server's one trigger, and the runs that it starts.

use serde_json::{Value, json};

use super::api::Answer;
use super::forge::TOKEN;
use super::forge::project::Project;
use super::job::OPENAI_KEY;
use super::model::prices_file;
use super::run::Run;
use super::wait::wait_for;
use super::world::{Builder, World};

pub const LABEL: &str = "zeroshot";

impl Builder {
    pub fn with_quick_triggers(self) -> Self {
        self.flag("--trigger-interval", "200ms").flag("--prices", prices_file())
    }
}

impl World {
    /// Stores a connection or the default agent. `path` is below `/api/`.
    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        let answer = self.api().put(&format!("/api/{path}"), body).bearer(self.api_key()).send();
        assert!((200..300).contains(&answer.status), "{answer:?}");
    }

    /// `settings` lacks the label.
    pub fn try_to_set_trigger(&self, mut settings: Value) -> Answer {
        settings["label"] = LABEL.into();
        self.api().post("/api/triggers", settings).bearer(self.api_key()).send()
    }

    #[track_caller]
    pub fn set_trigger(&self, settings: Value) {
        let answer = self.try_to_set_trigger(settings);
        assert_eq!(answer.status, 200, "{answer:?}");
    }

    #[track_caller]
    pub fn trigger(&self) -> Value {
        let mut triggers = self.get("triggers")["triggers"].take();
        assert_eq!(triggers.as_array().map(Vec::len), Some(1), "{triggers}");
        triggers[0].take()
    }

    /// Returns the trigger after a poll that has begun since this call.
    #[track_caller]
    pub fn after_a_poll(&self) -> Value {
        let mut trigger = self.trigger();
        for _ in 0..2 {
            let last = trigger["lastPoll"].take();
            trigger = wait_for("a poll", || Some(self.trigger()).filter(|now| now["lastPoll"] != last));
        }
        trigger
    }

    /// The last attempt of each run, the latest first.
    pub fn latest_attempts(&self) -> Vec<Run> {
        let runs = self.get("runs")["runs"].take();
        runs.as_array().unwrap().iter().map(|run| self.client.run_with_id(run["id"].as_str().unwrap())).collect()
    }

    /// The attempt that the trigger starts by its next poll. It must be of the only run.
    #[track_caller]
    pub fn triggered_attempt(&self) -> Run {
        let trigger = self.after_a_poll();
        let mut runs = self.latest_attempts();
        assert_eq!(runs.len(), 1, "the number of runs, with {trigger}");
        runs.remove(0)
    }

    fn get(&self, path: &str) -> Value {
        let answer = self.api().get(&format!("/api/{path}")).bearer(self.api_key()).send();
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.body
    }

    fn api_key(&self) -> &str {
        self.client.api_key.as_deref().unwrap_or_default()
    }
}

impl Project {
    /// Stores what a trigger needs, and returns the settings of one whose only agent is the worker.
    pub fn prepare_trigger(&self) -> Value {
        let field = if self.site.is_github() { "GH_TOKEN" } else { "GITLAB_TOKEN" };
        self.world.put("connections/forge?scope=org", json!({field: TOKEN}));
        self.world.put("connections/openai?scope=org", json!({"OPENAI_API_KEY": OPENAI_KEY}));
        self.world.put("agent?scope=org", json!({"harness": "codex", "provider": "openai", "model": "worker"}));
        json!({"repository": format!(" {}/acme/app.git/ ", self.site.base()), "workflow": "quick"})
    }
}
