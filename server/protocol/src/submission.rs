//! A request to start a run, and the rules that it must meet beyond those of its graph.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;
use zeroshot_graph::{Binding, Edition, GitWorker, Graph, Program, RuntimePlan};

use crate::authorship::{Author, Authorship};
use crate::context::{self, Context};
use crate::environment::Environment;
use crate::forge::{Destination, Discussion, ForgeKind, ReviewScope};
use crate::ids::RunId;
use crate::json;
use crate::secrets::{Declared, Secret, Secrets, declared};
use crate::source::{Host, Source};
use crate::task::TaskLink;

const MAX_NAMES: usize = 64;
/// The server sets these itself, for every agent and hook.
pub const RESERVED_NAMES: [&str; 4] = ["HOME", "PATH", "TMPDIR", "ZEROSHOT_TOOLS"];

#[derive(Debug, thiserror::Error)]
pub enum InvalidSubmission {
    /// The request has the wrong shape.
    #[error("{0}")]
    Invalid(String),
    /// The request is well formed, but cannot run.
    #[error("{0}")]
    Rejected(String),
    /// The secrets that came with the request are not those that it declares.
    #[error("{0}")]
    Connections(String),
}

impl From<json::Invalid> for InvalidSubmission {
    fn from(error: json::Invalid) -> Self {
        Self::Invalid(error.to_string())
    }
}

pub struct RunRequest {
    /// `None` if the server is to choose it.
    pub run: Option<RunId>,
    pub submission: Submission,
    /// The submission as it arrived, which is what the ledger keeps.
    pub text: String,
    /// Whether the submission has an `environment`, even an empty one.
    pub has_environment: bool,
    pub secrets: Secrets,
    pub authorship: Authorship,
    /// Only the server sets this, after it has read the task.
    pub task: Option<TaskLink>,
}

impl RunRequest {
    pub fn parse(body: &str, edition: Edition) -> Result<Self, InvalidSubmission> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an object")]
        struct Body<'a> {
            run_id: Option<RunId>,
            #[serde(borrow)]
            submission: &'a RawValue,
            connections: BTreeMap<String, BTreeMap<String, Secret>>,
            github_token: Option<Secret>,
            /// Only repeats the source's connection.
            git_credentials: Option<IgnoredAny>,
            commit_identity: Option<Author>,
            commit_co_author: Option<Author>,
        }

        let body: Body = json::parse("request", body)?;
        let request = Self::new(body.run_id, body.submission.get().to_owned(), edition)?;
        if body.git_credentials.is_some() && request.submission.source.connection().is_none() {
            let problem = "gitCredentials are not used: name a connection in source.remote.connection, and send that";
            return Err(InvalidSubmission::Rejected(problem.to_owned()));
        }
        Ok(Self {
            authorship: Authorship { identity: body.commit_identity, co_author: body.commit_co_author },
            secrets: Secrets { connections: body.connections, github_token: body.github_token },
            ..request
        })
    }

    /// A request for the submission `text` that brings no secrets and names no author.
    pub fn new(run: Option<RunId>, text: String, edition: Edition) -> Result<Self, InvalidSubmission> {
        #[derive(Deserialize)]
        struct Given {
            environment: Option<IgnoredAny>,
        }

        Ok(Self {
            run,
            submission: Submission::parse(&text, edition)?,
            has_environment: json::parse::<Given>("submission", &text)?.environment.is_some(),
            text,
            secrets: Secrets::default(),
            authorship: Authorship::default(),
            task: None,
        })
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an object")]
pub struct Submission {
    pub title: String,
    pub graph: Graph,
    pub initial_input: Value,
    pub runtime: RuntimePlan,
    #[serde(default, deserialize_with = "null_as_default")]
    pub environment: Environment,
    pub source: Source,
    #[serde(default)]
    context_sources: Vec<Source>,
    pub submission_key: String,
}

impl Submission {
    pub fn parse(text: &str, edition: Edition) -> Result<Self, InvalidSubmission> {
        let mut submission: Self = json::parse("submission", text)?;
        submission.graph.edition = edition;
        submission.runtime.bind_requests(&submission.graph);
        for (field, text) in [("title", &submission.title), ("submissionKey", &submission.submission_key)] {
            if !(1..=256).contains(&text.chars().count()) || text.contains(char::is_control) {
                return Err(InvalidSubmission::Invalid(format!(
                    "submission.{field}: must be 1 to 256 characters, with no tab or line break"
                )));
            }
        }
        submission
            .source
            .check()
            .map_err(|problem| InvalidSubmission::Invalid(format!("submission.source.{problem}")))?;
        Ok(submission)
    }

    /// The first step of admission. `zeroshot_agents::admit` takes all of them.
    pub fn admit_graph(&self) -> Result<Program, InvalidSubmission> {
        zeroshot_graph::check_served(&self.graph)
            .and_then(|()| zeroshot_graph::admit(&self.graph, &self.initial_input, &self.runtime))
            .map_err(|errors| InvalidSubmission::Rejected(errors.to_string()))
    }

    /// Checks the delivery, the context repositories and the environment.
    pub fn check(&self, program: &Program) -> Result<(), InvalidSubmission> {
        if let Some((node, worker)) = program.git_delivery()
            && GitWorker::named(worker).is_some_and(|worker| worker.mode != "push")
            && self.source.project().is_none()
        {
            let problem =
                format!("node {node} makes a pull request, which needs a source on github.com or a remote.forge");
            return Err(InvalidSubmission::Rejected(problem));
        }
        self.context()?;
        self.comment_destination(program).transpose()?;
        self.environment.check().map_err(InvalidSubmission::Rejected)
    }

    pub fn context(&self) -> Result<Vec<Context>, InvalidSubmission> {
        context::resolve(&self.environment.context_repositories, &self.context_sources, &self.source)
            .map_err(InvalidSubmission::Rejected)
    }

    /// The destination must be on the source's forge, which the token is for. The default forge is github.com.
    pub fn comment_destination(&self, program: &Program) -> Option<Result<Destination, InvalidSubmission>> {
        let [url, scope] = program.comment_destination()?;
        let url = url.as_str().unwrap_or_default().trim().to_owned();
        let github = (ForgeKind::GitHub, ForgeKind::GitHub.public_base().to_owned());
        let (kind, base) = self.source.project().map_or(github, |project| (project.kind, project.base));
        Some(match Discussion::parse(&url, kind, &base) {
            Some((project, discussion)) => {
                Ok(Destination { url, project, discussion, scope: ReviewScope::deserialize(scope).ok() })
            }
            None => Err(InvalidSubmission::Rejected(format!(
                "the comment's url must be that of an issue or pull request at {base}"
            ))),
        })
    }

    /// The connections that hold the forge's token: the delivery node's, and the one that the source names.
    pub fn delivery_connections(&self) -> Declared {
        let of_node = self.runtime.nodes.values().find_map(Binding::delivery_connections);
        self.with_token_connection(of_node.map(declared).unwrap_or_default())
    }

    fn with_token_connection(&self, mut connections: Declared) -> Declared {
        if let Some((key, field)) = self.source.token_connection() {
            connections.entry(key.to_owned()).or_default().insert(field.to_owned());
        }
        connections
    }

    /// The connections that the hooks and the source need.
    pub fn preparation_connections(&self) -> Declared {
        let mut all = self.with_token_connection(declared(&self.environment.connections));
        if let Some(key) = self.source.connection() {
            let names = match self.source.host() {
                Some(Host::Ssh { .. }) => ["GIT_SSH_PRIVATE_KEY", "GIT_SSH_KNOWN_HOSTS"],
                _ => ["GIT_USERNAME", "GIT_PASSWORD"],
            };
            all.entry(key.to_owned()).or_default().extend(names.map(String::from));
        }
        all
    }
}

pub fn check_name_count<'a>(names: impl Iterator<Item = &'a str>) -> Result<(), String> {
    match BTreeSet::from_iter(names).len() {
        ..=MAX_NAMES => Ok(()),
        count => Err(format!("the run has {count} variables and connection fields; the limit is {MAX_NAMES}")),
    }
}

fn null_as_default<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Environment, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
