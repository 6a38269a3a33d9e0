//! Small submissions, for the tests of the machine and of the scheduler.

use std::net::TcpListener;
use std::time::Duration;

use serde_json::{Map, Value, json};
use uuid::Uuid;
use zeroshot_protocol::link::Settings;

pub const MODEL_KEY: &str = "made-up-model-key";
pub const DELIVERY: &str = "ship";

/// Agent steps with these names, in order.
pub fn steps(names: &[&str]) -> Value {
    let nodes = names.iter().map(|name| step(name)).collect();
    let bindings = names.iter().map(|name| (name.to_string(), agent())).collect();
    submission(nodes, bindings)
}

/// The step `work`, a delivery that merges on a GitLab at `forge`, and the step `repair`.
pub fn shipping(forge: &str) -> Value {
    let outcomes = json!(["merged", "conflict", "ci_failed"]);
    let required = |kind: Value| json!({"type": kind, "required": true});
    let mut receipt = Map::new();
    for name in ["repository", "targetBranch", "headRevision", "pullRequestId"] {
        receipt.insert(name.to_owned(), required(json!({"kind": "string"})));
    }
    for (name, values) in [("version", json!(["v1"])), ("mode", json!(["merge"])), ("outcome", outcomes.clone())] {
        receipt.insert(name.to_owned(), required(json!({"kind": "enum", "values": values})));
    }
    let delivery = json!({
        "kind": "verifier", "name": DELIVERY, "worker": "builtin.git-delivery.merge@1",
        "input": {"kind": "null"}, "output": {"kind": "record", "fields": receipt},
        "signals": {"delivery": outcomes},
        "diagnostic": {"kind": "record", "fields": {"message": required(json!({"kind": "string"}))}},
        "inputBindings": [], "writeBindings": [], "attempts": 1, "timeoutMs": 36_000_000,
    });
    let bindings = Map::from_iter([
        ("work".to_owned(), agent()),
        (DELIVERY.to_owned(), json!({"kind": "git_delivery", "connections": {"forge": ["GITLAB_TOKEN"]}})),
        ("repair".to_owned(), agent()),
    ]);
    let mut submission = submission(vec![step("work"), delivery, step("repair")], bindings);
    submission["source"]["remote"] = json!({
        "url": format!("{forge}/acme/app.git"),
        "forge": {"provider": "source.gitlab", "repository": "acme/app", "baseUrl": forge},
    });
    submission
}

/// The node `request` with the worker `builtin.request.KIND@1`, which gets `input`, and then the step `after`.
pub fn requesting(kind: &str, input: Value) -> Value {
    let mut fields = Map::new();
    let mut bindings = Vec::new();
    for (name, value) in input.as_object().unwrap() {
        let ty = json!({"kind": if value.is_string() { "string" } else { "integer" }});
        fields.insert(name.clone(), json!({"type": ty, "required": true}));
        bindings.push(json!({"target": [name], "value": {"source": "state", "path": [name]}}));
    }
    let input_type = json!({"kind": "record", "fields": fields});
    let signals = if kind == "ask" { json!({"decision": ["no", "yes"]}) } else { json!({"wait": ["elapsed"]}) };
    let request = json!({
        "kind": "verifier", "name": "request", "worker": format!("builtin.request.{kind}@1"),
        "input": input_type, "output": {"kind": "null"}, "signals": signals, "diagnostic": {"kind": "null"},
        "inputBindings": bindings, "writeBindings": [], "attempts": 1,
    });
    let bindings = Map::from_iter([("request".to_owned(), json!({"kind": "request"})), ("after".to_owned(), agent())]);
    let mut submission = submission(vec![request, step("after")], bindings);
    submission["initialInput"] = input;
    submission["graph"]["initialInput"] = input_type.clone();
    submission["graph"]["root"]["state"] = input_type;
    submission
}

/// The steps `one` and `two` in a par, of which one runs at a time.
pub fn taking_turns() -> Value {
    let par = json!({
        "kind": "par", "name": "both", "state": {"kind": "record", "fields": {}}, "promotedStatePaths": [],
        "branches": [step("one"), step("two")], "join": {"kind": "all"},
    });
    let mut submission =
        submission(vec![par], ["one", "two"].map(|name| (name.to_owned(), agent())).into_iter().collect());
    submission["runtime"]["maxConcurrency"] = 1.into();
    submission
}

/// The body of a client's request, with the secrets that `submission` declares.
pub fn request(submission: Value) -> String {
    let mut connections = json!({"model": {"OPENAI_API_KEY": MODEL_KEY}});
    if submission["runtime"]["nodes"].get(DELIVERY).is_some() {
        connections["forge"] = json!({"GITLAB_TOKEN": "made-up-forge-token"});
    }
    json!({"runId": Uuid::now_v7().to_string(), "submission": submission, "connections": connections}).to_string()
}

fn submission(mut nodes: Vec<Value>, bindings: Map<String, Value>) -> Value {
    let empty = json!({"kind": "record", "fields": {}});
    nodes.push(json!({"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []}));
    json!({
        "title": "A test", "submissionKey": Uuid::now_v7().to_string(), "initialInput": {},
        "source": {"repository": "acme/app", "branch": "main", "revision": "a".repeat(40)},
        "runtime": {"harness": "codex", "provider": "openai", "size": "medium", "nodes": bindings},
        "graph": {
            "profile": "openengine.graph.full/v1", "initialInput": empty,
            "policy": {"policy": "policy.native-v2@1", "default": "deny"},
            "root": {"kind": "seq", "name": "run", "state": empty, "promotedStatePaths": [], "children": nodes},
        },
    })
}

fn step(name: &str) -> Value {
    json!({
        "kind": "step", "name": name, "worker": format!("test.{name}@1"), "instructions": format!("Be {name}."),
        "input": {"kind": "null"}, "output": {"kind": "null"}, "inputBindings": [], "writeBindings": [], "attempts": 1,
    })
}

fn agent() -> Value {
    json!({"kind": "agent", "model": "made-up", "connections": {"model": ["OPENAI_API_KEY"]}})
}

pub fn settings() -> Settings {
    Settings {
        path: String::new(),
        network: Default::default(),
        variables: Default::default(),
        docker_host: None,
        memory_limit: None,
        confinement: None,
        setup_image: None,
        max_log_bytes: 0,
        git_stall_timeout: Duration::ZERO,
        commit_author: "A Test <test@example.com>".parse().unwrap(),
        prices: Default::default(),
        provider_wait: Duration::ZERO,
    }
}

/// A port that never answers, so that a wait for it does not end.
pub struct SilentForge(TcpListener);

impl SilentForge {
    pub fn start() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    pub fn base(&self) -> String {
        format!("https://{}", self.0.local_addr().unwrap())
    }
}
