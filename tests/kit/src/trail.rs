//! A job of three nodes, each of which adds its name to the file `trail` and leaves the next a note.
//!
//! The trail tells which work a workspace holds, and the agent's calls tell which nodes ran.

use serde_json::{Value, json};

use super::agent::{Call, Turn};
use super::download::Files;
use super::gate::Gate;
use super::graph::{record, rooted_at};
use super::job::Job;
use super::prompt::review;
use super::run::{Ended, Run};
use super::world::{Builder, World};

pub const NODES: [&str; 3] = ["one", "two", "three"];

/// The agent for the job.
pub fn walk(call: &Call) -> Turn {
    turn(call.model(), "accepted", "")
}

/// Adds `node` to the trail, runs `script`, and gives `verdict`.
pub fn turn(node: &str, verdict: &str, script: &str) -> Turn {
    Turn::answer(review(verdict, &format!("from {node}"))).after_running(format!("echo {node} >>trail\n{script}"))
}

/// A node that rejects or breaks fails the run, with the reason `NODE_failed`.
pub fn graph() -> Value {
    let done = json!({"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []});
    rooted_at(NODES.iter().rev().fold(done, |rest, node| stage(node, rest)))
}

fn stage(node: &str, rest: Value) -> Value {
    let [note, message] = ["note", "message"].map(|name| record(&[(name, json!({"kind": "string"}), true)]));
    let work = json!({
        "kind": "verifier", "name": node, "worker": format!("test.{node}@1"), "instructions": "Walk on.",
        "input": note, "output": {"kind": "null"}, "attempts": 1,
        "signals": {"verdict": ["accepted", "rejected"]}, "diagnostic": message,
        "inputBindings": [{"target": ["note"], "value": {"source": "state", "path": ["note"]}}],
        "writeBindings": [
            {"target": ["note"], "value": {"node": node, "channel": "diagnostic", "path": ["message"]}},
        ],
    });
    let verdict = json!({"name": node, "source": "signal", "field": "verdict"});
    let check = json!({
        "kind": "choice", "name": format!("{node}_check"), "state": note, "promotedStatePaths": [],
        "branches": [{"when": {"kind": "in", "value": verdict, "labels": ["accepted"]}, "node": rest}],
        "otherwise": {"kind": "fail", "name": format!("{node}_failure"), "reason": format!("{node}_failed")},
    });
    json!({
        "kind": "seq", "name": format!("{node}_stage"), "state": note, "promotedStatePaths": [],
        "children": [work, check],
    })
}

impl World {
    pub fn for_trail() -> Builder {
        Self::with().agent(walk)
    }

    pub fn trail(&self) -> Job {
        self.job().graph(graph()).plan(json!({}))
    }

    /// Has `node` reject at its next execution, after it has added to the trail.
    pub fn fail_next(&self, node: &str) {
        self.agent.once(node, turn(node, "rejected", ""));
    }

    /// Has `node` wait at its next execution, after it has added to the trail.
    pub fn hold_next(&self, node: &str) -> Gate {
        let gate = self.gate();
        self.agent.once(node, turn(node, "accepted", &gate.to_string()));
        gate
    }

    /// A run whose trail is `one two`, and which failed there.
    #[track_caller]
    pub fn failed_run(&self) -> Ended {
        self.fail_next("two");
        self.trail().run().failed_with("two_failed")
    }

    /// A run whose trail is `one two`, and which waits there.
    #[track_caller]
    pub fn held_run(&self) -> (Run, Gate) {
        let gate = self.hold_next("two");
        let run = self.trail().start();
        gate.wait_for_arrivals(1);
        (run, gate)
    }

    /// The nodes that have been started in any run, such as `one two two`.
    pub fn nodes_run(&self) -> String {
        self.agent.calls().iter().map(Call::model).collect::<Vec<_>>().join(" ")
    }
}

impl Files {
    /// Such as `one two`.
    #[track_caller]
    pub fn trail(&self) -> String {
        if self.has("trail") { self.read("trail").trim_end().replace('\n', " ") } else { String::new() }
    }
}

impl Run {
    #[track_caller]
    pub fn trail(&self) -> String {
        self.files().trail()
    }
}
