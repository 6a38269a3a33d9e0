//! A run, as `/api` shows it and acts on it.

use serde_json::{Value, json};

use super::api::{Answer, Api, Request};
use super::job::OPENAI_KEY;
use super::run::Run;
use super::wait::wait_for;

/// The project file of a repository that wants each change approved.
pub const NEEDS_APPROVAL: (&str, &str) = (".zeroshot/project.toml", "[delivery]\napproval = true\n");

/// The `connections` of a resume or a follow-up of the default job.
pub fn openai_connection() -> Value {
    json!({"openai": {"OPENAI_API_KEY": OPENAI_KEY}})
}

impl Run {
    #[track_caller]
    pub fn shown(&self) -> Value {
        let answer = self.authorized(self.api().get(&format!("/api/runs/{}", self.id))).send();
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.body
    }

    /// `action` is the route's last part, such as `steer`.
    pub fn request_to(&self, action: &str, body: Value) -> Request {
        self.authorized(self.api().post(&format!("/api/runs/{}/{action}", self.id), body))
    }

    #[track_caller]
    pub fn try_to(&self, action: &str, body: Value) -> Answer {
        self.request_to(action, body).send()
    }

    /// Returns the run as the answer shows it.
    #[track_caller]
    pub fn act(&self, action: &str, body: Value) -> Value {
        let answer = self.try_to(action, body);
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.body
    }

    /// Returns the attempt that a resume or a follow-up has started.
    #[track_caller]
    pub fn go_on(&self, action: &str, body: Value) -> Run {
        self.client.run_with_id(self.act(action, body)["id"].as_str().expect("an ID"))
    }

    /// Returns the run's `waitingFor`, once that is of this kind.
    #[track_caller]
    pub fn awaiting(&self, kind: &str) -> Value {
        wait_for(&format!("a wait of the kind {kind}"), || {
            let mut run = self.shown();
            assert!(run["finishedAt"].is_null(), "the run has ended: {run}\n{}", self.log());
            (run["waitingFor"]["kind"] == kind).then(|| run["waitingFor"].take())
        })
    }

    fn api(&self) -> Api {
        Api(self.client.origin.trim_start_matches("http://").parse().expect("an origin on loopback"))
    }

    fn authorized(&self, request: Request) -> Request {
        request.bearer(self.client.api_key.as_deref().unwrap_or_default())
    }
}
