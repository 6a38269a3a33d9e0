//! The arguments of one `zeroshot run`.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::client::{Client, template};
use super::graph::{asking, executables, patched, question};
use super::model::{self, Model};
use super::process::{Output, Running};
use super::repository::Repository;
use super::run::{Ended, Run};

pub const OPENAI_KEY: &str = "sk-made-up-openai-0123456789";

/// By default: the template `single-worker`, on Codex with OpenAI, at the repository's present head.
#[derive(Clone)]
pub struct Job {
    client: Client,
    repository: Repository,
    graph: Graph,
    input: Value,
    /// The runtime of every node, unless there is a `plan`.
    uniform_runtime: Value,
    plan: Option<Value>,
    environment: Value,
    flags: BTreeMap<&'static str, String>,
    /// The client's environment, from which it takes the values of connections.
    secrets: BTreeMap<String, String>,
}

#[derive(Clone)]
enum Graph {
    Template(String),
    Custom(Value),
    /// Without a name, the default one.
    Profile(Option<String>),
}

impl Job {
    pub fn new(client: &Client, repository: &Repository) -> Self {
        Self {
            client: client.clone(),
            repository: repository.clone(),
            graph: Graph::Template("single-worker".to_owned()),
            input: json!({"task": "Say hello"}),
            uniform_runtime: json!({"harness": "codex", "provider": "openai", "model": "scripted"}),
            plan: None,
            environment: json!({}),
            flags: BTreeMap::from([
                ("--title", "A test".to_owned()),
                ("--repository", repository.url.clone()),
                ("--branch", "main".to_owned()),
                ("--revision", repository.head()),
            ]),
            secrets: BTreeMap::from([("OPENAI_API_KEY".to_owned(), OPENAI_KEY.to_owned())]),
        }
    }

    /// Takes arguments such as `software-change --delivery none`.
    pub fn template(self, arguments: &str) -> Self {
        Self { graph: Graph::Template(arguments.to_owned()), ..self }
    }

    /// Also makes the input an empty record.
    pub fn graph(self, graph: Value) -> Self {
        Self { graph: Graph::Custom(graph), input: json!({}), ..self }
    }

    /// A graph that asks `text`, written as client 10.19 needs it: the question has instructions, and an agent's binding.
    pub fn asking(self, text: &str, changes: Value) -> Self {
        let question = patched(patched(question(), &json!({"instructions": "Ask."})), &changes);
        self.graph(asking(question)).input(json!({"text": text})).plan(json!({}))
    }

    pub fn profile(self, name: Option<&str>) -> Self {
        Self { graph: Graph::Profile(name.map(String::from)), ..self }
    }

    pub fn by(self, client: &Client) -> Self {
        Self { client: client.clone(), ..self }
    }

    pub fn input(self, input: Value) -> Self {
        Self { input, ..self }
    }

    /// Patches the runtime that all nodes share.
    pub fn runtime(self, patch: Value) -> Self {
        Self { uniform_runtime: patched(self.uniform_runtime, &patch), ..self }
    }

    /// Binds each node by itself, with its own name as its model, and patches that plan.
    pub fn plan(self, patch: Value) -> Self {
        Self { plan: Some(patch), ..self }
    }

    /// Runs `codex` or `claude` with that maker's own provider.
    pub fn harness(self, harness: &str) -> Self {
        let provider = if harness == "claude" { "anthropic" } else { "openai" };
        self.runtime(json!({"harness": harness, "provider": provider}))
            .secret("ANTHROPIC_API_KEY", "sk-made-up-anthropic-0123456789")
    }

    /// Runs `codex` or `claude` against a scripted model.
    pub fn through_gateway(self, harness: &str, model: &Model) -> Self {
        self.runtime(json!({"harness": harness, "provider": "gateway"}))
            .secret("GATEWAY_BASE_URL", &model.url())
            .secret("GATEWAY_API_KEY", model::KEY)
    }

    pub fn setup(mut self, script: impl ToString) -> Self {
        self.environment["setup"] = script.to_string().into();
        self
    }

    pub fn startup(mut self, script: impl ToString) -> Self {
        self.environment["startup"] = script.to_string().into();
        self
    }

    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.environment["variables"][name] = value.into();
        self
    }

    /// Declares a connection for the hooks, and gives its value.
    pub fn hook_secret(self, name: &str, value: &str) -> Self {
        self.hook_connection(&name.to_lowercase(), &[name]).secret(name, value)
    }

    pub fn hook_connection(mut self, key: &str, names: &[&str]) -> Self {
        self.environment["connections"][key] = json!(names);
        self
    }

    pub fn no_environment(self) -> Self {
        Self { environment: Value::Null, ..self }
    }

    /// Leaves them to a hosted target.
    pub fn without_secrets(self) -> Self {
        Self { secrets: BTreeMap::new(), ..self }
    }

    pub fn secret(mut self, name: &str, value: &str) -> Self {
        self.secrets.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Fetches the source over HTTPS with these credentials.
    pub fn git_login(self, user: &str, password: &str) -> Self {
        self.flag("--source-connection", "git").secret("GIT_USERNAME", user).secret("GIT_PASSWORD", password)
    }

    pub fn flag(mut self, name: &'static str, value: &str) -> Self {
        self.flags.insert(name, value.to_owned());
        self
    }

    /// Leaves it to the client to find the source, from the checkout that it is started in.
    pub fn source_from_checkout(mut self) -> Self {
        self.flags.retain(|name, _| !["--repository", "--branch", "--revision"].contains(name));
        self
    }

    /// Takes the input and the source from the issue or pull request at `url`.
    pub fn task_from(self, url: &str) -> Self {
        self.source_from_checkout().flag("--task-from", url)
    }

    /// Submits the job and leaves it running.
    #[track_caller]
    pub fn start(&self) -> Run {
        let receipt = self.try_to_start().succeeded().lines().pop().expect("a receipt");
        self.client.run_with_id(receipt["runId"].as_str().expect("a run ID"))
    }

    #[track_caller]
    pub fn try_to_start(&self) -> Output {
        Running::start(self.command().arg("--detach")).finish()
    }

    /// Submits the job and follows it to its end.
    #[track_caller]
    pub fn run(&self) -> Ended {
        let output = self.try_to_run();
        let id = output.lines().iter().find_map(|line| line["runId"].as_str().map(str::to_owned));
        let Some(id) = id else { panic!("the job was not accepted: {}", output.stderr) };
        Ended::new(self.client.run_with_id(&id), output)
    }

    #[track_caller]
    pub fn try_to_run(&self) -> Output {
        Running::start(&mut self.command()).finish()
    }

    /// A body for the submission route, for tests that alter it. It declares the OpenAI key only.
    pub fn request(&self) -> Value {
        let id = Uuid::now_v7().to_string();
        let url = &self.flags["--repository"];
        json!({
            "runId": id,
            "submission": {
                "title": self.flags["--title"], "graph": self.whole_graph(), "initialInput": self.input,
                "runtime": self.whole_plan(), "environment": self.environment, "submissionKey": id,
                "source": {
                    "repository": url, "remote": {"url": url},
                    "branch": self.flags["--branch"], "revision": self.flags["--revision"],
                },
            },
            "connections": {"openai": {"OPENAI_API_KEY": OPENAI_KEY}},
        })
    }

    /// Such a body for a lane that the client may not know, with the `fields` of its provider's connection.
    pub fn request_on(&self, harness: &str, provider: &str, fields: &[(&str, &str)]) -> Value {
        let mut request = self.clone().runtime(json!({"harness": harness, "provider": provider})).request();
        request["connections"] = json!({provider: Value::from_iter(fields.iter().copied())});
        let bindings = request["submission"]["runtime"]["nodes"].as_object_mut().unwrap().values_mut();
        let names = Vec::from_iter(fields.iter().map(|(name, _)| name));
        bindings.for_each(|binding| binding["connections"] = json!({provider: names}));
        request
    }

    fn command(&self) -> Command {
        let mut command = self.client.command(&["run"]);
        command.current_dir(&self.repository.checkout).envs(&self.secrets);
        command.args(self.flags.iter().flat_map(|(name, value)| [*name, value]));
        match &self.graph {
            Graph::Template(arguments) => command.arg("--template").args(arguments.split(' ')),
            Graph::Custom(graph) => command.arg("--graph").arg(self.client.file(graph)),
            Graph::Profile(name) => command.args(name.iter().flat_map(|name| ["--profile", name])),
        };
        match self.plan {
            _ if matches!(self.graph, Graph::Profile(_)) => &mut command,
            Some(_) => command.arg("--runtime-config").arg(self.client.file(&self.whole_plan())),
            None => command.arg("--uniform-runtime-config").arg(self.client.file(&self.uniform_runtime)),
        };
        if !self.flags.contains_key("--task-from") {
            command.arg("--input").arg(self.client.file(&self.input));
        }
        if self.environment.is_null() {
            command.arg("--no-environment");
        } else if self.environment != json!({}) {
            command.arg("--environment").arg(self.client.file(&self.environment));
        }
        command
    }

    fn whole_graph(&self) -> Value {
        match &self.graph {
            Graph::Template(arguments) => template(arguments),
            Graph::Custom(graph) => graph.clone(),
            Graph::Profile(_) => panic!("only the server has a profile's graph"),
        }
    }

    fn whole_plan(&self) -> Value {
        let nodes: Map<_, _> = executables(&self.whole_graph())
            .iter()
            .map(|node| node["name"].as_str().unwrap())
            .map(|name| (name.to_owned(), json!({"kind": "agent", "model": name})))
            .collect();
        let (harness, provider) = (&self.uniform_runtime["harness"], &self.uniform_runtime["provider"]);
        let plan = json!({"harness": harness, "provider": provider, "size": "medium", "nodes": nodes});
        patched(plan, self.plan.as_ref().unwrap_or(&json!({})))
    }
}
