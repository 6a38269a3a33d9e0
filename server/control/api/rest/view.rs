//! A run, as `/api` shows it. Times are in RFC 3339.

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use zeroshot_protocol::checks::CheckResult;
use zeroshot_protocol::event::RunResult;
use zeroshot_protocol::hold::{Hold, HoldKind};
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::state::WaitingFor;
use zeroshot_protocol::steers::SentSteer;
use zeroshot_protocol::text::abridge;

use crate::config::Origin;
use crate::readable::utc;
use crate::runs::History;
use crate::store::{RunStatus, StoredRun};

const MAX_SHOWN_BYTES: usize = 4000;

/// One attempt.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    id: String,
    title: String,
    /// Its page.
    url: String,
    state: RunStatus,
    /// Null unless the state is `waiting`.
    #[schema(required)]
    waiting_for: Option<Waiting>,
    /// True from a pause until its resume. The run waits only once its running nodes have ended.
    pause_requested: bool,
    #[schema(required)]
    failure: Option<Failure>,
    /// The address of its pull request.
    #[schema(required)]
    pull_request: Option<String>,
    usage: Usage,
    /// What the run may spend with all its attempts. Null if it has no budget.
    #[schema(required)]
    budget_usd: Option<f64>,
    /// The latest result of each check that has run.
    checks: Vec<Check>,
    repository: String,
    branch: String,
    revision: String,
    /// Null outside team mode, unless a trigger has started it.
    #[schema(required)]
    submitted_by: Option<String>,
    submitted_at: String,
    #[schema(required)]
    finished_at: Option<String>,
    /// The attempt that this one resumes or follows up.
    #[schema(required)]
    previous: Option<String>,
    /// The attempt that resumes this one or follows it up. A list has only the last attempt of each run, and null here.
    #[schema(required)]
    next: Option<String>,
    /// People's messages for its agents, oldest first. A list leaves them out.
    #[serde(skip_serializing_if = "Option::is_none")]
    messages: Option<Vec<Message>>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Waiting {
    /// `forge`, `approval`, `question`, `paused`, `time`, `provider` or `budget`.
    kind: &'static str,
    /// In words, to follow "Waiting for".
    what: String,
    needs_person: bool,
    since: String,
    /// When the wait ends by itself, or the provider is tried again.
    #[schema(required)]
    until: Option<String>,
    /// The execution that waits. Give it with an answer, so that this cannot apply to a later request.
    #[schema(required)]
    execution: Option<u64>,
    /// For an approval: the ID of the Git tree, whose diff is `changes.patch`.
    #[serde(skip_serializing_if = "Option::is_none")]
    tree: Option<String>,
    /// For a question: its `text`, the labels of each of its `signals`, and the type of its `output`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    question: Option<Value>,
}

#[derive(Serialize, ToSchema)]
struct Failure {
    reason: String,
    cause: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Check {
    name: String,
    /// False too if it timed out or could not start.
    passed: bool,
    /// The ID of the Git tree on which it ran.
    tree: String,
    duration_ms: u64,
}

/// What the attempt has used so far. No token is in two of the counts.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Usage {
    input_tokens: u64,
    cache_read_tokens: u64,
    cache_write_tokens: u64,
    output_tokens: u64,
    /// Null if a model has no price.
    #[schema(required)]
    cost_usd: Option<f64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Message {
    /// Cut in the middle if it has more than 4,000 bytes.
    text: String,
    #[schema(required)]
    by: Option<String>,
    at: String,
    /// The executions of this attempt that have been given it, such as `worker-1`.
    received_by: Vec<String>,
}

impl Run {
    pub fn listed(run: &StoredRun, origin: &Origin) -> Self {
        let StoredRun { attempt, state, .. } = run;
        let source = &attempt.meta.source;
        let (tokens, cost) = state.tokens_and_cost();
        let failure = match &state.result {
            Some(RunResult::Failed(failure)) => {
                Some(Failure { reason: failure.reason.clone(), cause: failure.cause.clone() })
            }
            _ => None,
        };
        Self {
            id: attempt.id().into(),
            title: attempt.meta.title.clone(),
            url: format!("{origin}/ui/runs/{}", attempt.id()),
            state: run.status(),
            waiting_for: state.waiting_for().map(Waiting::of),
            pause_requested: state.is_pause_requested && !state.is_ending(),
            failure,
            pull_request: state.pull_request().map(|(_, url)| url.to_owned()),
            usage: Usage {
                input_tokens: tokens.input,
                cache_read_tokens: tokens.cache_read,
                cache_write_tokens: tokens.cache_write,
                output_tokens: tokens.output,
                cost_usd: cost.map(Cost::dollars),
            },
            budget_usd: state.budget.limit.map(Cost::dollars),
            checks: state.checks.iter().map(Check::of).collect(),
            repository: source.repository.clone(),
            branch: source.branch.clone(),
            revision: source.revision.clone(),
            submitted_by: attempt.submitted_by.clone(),
            submitted_at: utc(run.submitted_at),
            finished_at: run.finished_at.map(utc),
            previous: attempt.resumed_from.or(attempt.follows).map(String::from),
            next: None,
            messages: None,
        }
    }

    pub fn whole(history: &History, next: Option<String>, origin: &Origin) -> Self {
        let messages = history.steers().all.iter().map(Message::of).collect();
        Self { next, messages: Some(messages), ..Self::listed(&history.run, origin) }
    }
}

impl Waiting {
    fn of(waiting: WaitingFor) -> Self {
        let (tree, question) = match waiting {
            WaitingFor::Hold(Hold { kind: HoldKind::Approval { tree }, .. }) => (Some(tree.clone()), None),
            WaitingFor::Hold(Hold { kind: HoldKind::Question(question), .. }) => (None, Some(json!(question))),
            _ => (None, None),
        };
        Self {
            kind: waiting.kind(),
            what: waiting.what(),
            needs_person: waiting.is_person(),
            since: utc(waiting.since()),
            until: waiting.until().map(utc),
            execution: waiting.execution(),
            tree,
            question,
        }
    }
}

impl Check {
    fn of(result: &CheckResult) -> Self {
        let duration_ms = u64::try_from(result.duration.as_millis()).unwrap_or(u64::MAX);
        Self { name: result.name.clone(), passed: result.has_passed(), tree: result.tree.clone(), duration_ms }
    }
}

impl Message {
    fn of(SentSteer { steer, receipts }: &SentSteer) -> Self {
        Self {
            text: abridge(&steer.message.text, MAX_SHOWN_BYTES).into_owned(),
            by: steer.by.clone(),
            at: utc(steer.at),
            received_by: receipts.iter().map(|receipt| receipt.execution.to_string()).collect(),
        }
    }
}
