//! Writes an outline out in the graph language.

use std::collections::BTreeSet;

use anyhow::Context;
use serde_json::{Value, json};
use zeroshot_graph::{Contract, GitWorker, Type};

use super::outline::{Agent, Condition, GitDelivery, Guard, Node};
use super::pieces::prompt;

/// The state's fields. All but the task are empty until a node writes them.
const TEXTS: [&str; 8] = ["task", "plan", "reproduction", "title", "description", "base", "findings", "feedback"];
/// A list in the state that stays empty. The language has no node that does nothing, but a map over this does nothing.
const EMPTY_LIST: &str = "nothing";
const RECEIPT: &str = "receipt";

pub(super) fn graph(root: &Node) -> anyhow::Result<Value> {
    Ok(json!({
        "profile": "openengine.graph.full/v1",
        "initialInput": texts(&["task"]),
        "policy": {"policy": "policy.native-v2@1", "default": "deny"},
        "root": Scope { receipt: None }.node(root)?,
    }))
}

#[derive(Clone, Copy)]
struct Scope<'a> {
    /// The type of the delivery's output. Only the groups that need it declare it, since a team's profile must be small.
    receipt: Option<&'a Type>,
}

impl Scope<'_> {
    fn node(self, node: &Node) -> anyhow::Result<Value> {
        Ok(match node {
            Node::Seq { name, children } => self.seq(name, self.nodes(children)?),
            Node::Par { name, children } => {
                self.group("par", name, json!({"branches": self.nodes(children)?, "join": {"kind": "all"}}))
            }
            Node::Loop { name, rounds, until, children } => {
                let body = self.seq(&format!("{name}_round"), self.nodes(children)?);
                let mut fields = json!({"body": body, "maxIterations": rounds});
                if let Some(until) = until {
                    fields["until"] = guard(until);
                }
                self.group("loop", name, fields)
            }
            Node::Choice { name, branches, otherwise } => {
                let branches = Vec::from_iter(branches.iter().map(|branch| (&branch.when, &branch.then)));
                self.choice(name, &branches, otherwise.as_deref())?
            }
            Node::If { when: Condition::Always, then, .. } => self.node(then)?,
            Node::If { name, when: Condition::Guard(when), then } => self.choice(name, &[(when, then)], None)?,
            Node::Skip { name } => self.skip(name),
            Node::Step(agent) => step(agent)?,
            Node::Verifier(agent) => verifier(step(agent)?, json!(agent.signals), 1),
            Node::Review(agent) => verifier(step(agent)?, json!({"verdict": ["accepted", "rejected"]}), 2),
            Node::Delivery(node) => delivery(node)?,
            Node::Succeed { name, reads } => self.succeed(name, reads),
            Node::Fail { reason } => fail(reason),
        })
    }

    fn nodes(self, nodes: &[Node]) -> anyhow::Result<Vec<Value>> {
        nodes.iter().map(|node| self.node(node)).collect()
    }

    fn seq(self, name: &str, children: Vec<Value>) -> Value {
        self.group("seq", name, json!({"children": children}))
    }

    fn choice(self, name: &str, branches: &[(&Guard, &Node)], otherwise: Option<&Node>) -> anyhow::Result<Value> {
        let mut routes = Vec::new();
        for (when, then) in branches {
            routes.push(json!({"when": guard(when), "node": self.node(then)?}));
        }
        let otherwise = match otherwise {
            Some(node) => self.node(node)?,
            None => self.skip(&format!("{name}_skip")),
        };
        Ok(self.group("choice", name, json!({"branches": routes, "otherwise": otherwise})))
    }

    fn skip(self, name: &str) -> Value {
        let body = fail(&format!("{name}_unreachable"));
        self.group("map", name, json!({"over": from_state(&[EMPTY_LIST]), "maxItems": 1, "body": body}))
    }

    /// Every text that is written inside the group comes out of it.
    fn group(self, kind: &str, name: &str, mut fields: Value) -> Value {
        let mut state = texts(&TEXTS);
        state["fields"][EMPTY_LIST] = json!({"type": {"kind": "array", "items": Type::Null}, "required": true});
        if let Some(receipt) = self.receipt {
            state["fields"][RECEIPT] = json!({"type": receipt, "required": false});
        }
        let promoted = Vec::from_iter(written_in(&fields).into_iter().map(|field| [field]));
        fields["promotedStatePaths"] = json!(promoted);
        fields["state"] = state;
        fields["kind"] = kind.into();
        fields["name"] = name.into();
        fields
    }

    fn succeed(self, name: &str, reads: &[String]) -> Value {
        let (output, bindings) = match self.receipt {
            Some(receipt) => {
                let from_receipt = |field: &str| json!({"target": [field], "value": from_state(&[RECEIPT, field])});
                (json!(receipt), receipt.fields().map(|(field, _)| from_receipt(field.as_str())).collect())
            }
            None => (texts(reads), bindings(reads)),
        };
        json!({"kind": "succeed", "name": name, "output": output, "bindings": bindings})
    }
}

fn step(agent: &Agent) -> anyhow::Result<Value> {
    let Agent { name, worker, prompts, reads, writes, timeout_ms, .. } = agent;
    let mut node = json!({
        "kind": "step", "name": name, "worker": worker.clone().unwrap_or(format!("workflow.{name}@1")),
        "instructions": prompt(prompts)?, "attempts": 1,
        "input": texts(reads), "inputBindings": bindings(reads),
        "output": texts(writes),
        "writeBindings": Vec::from_iter(writes.iter().map(|field| write(&[field], name, "out", field))),
    });
    if let Some(timeout) = timeout_ms {
        node["timeoutMs"] = json!(timeout);
    }
    Ok(node)
}

fn verifier(mut step: Value, signals: Value, attempts: u64) -> Value {
    step["kind"] = "verifier".into();
    step["signals"] = signals;
    step["diagnostic"] = texts(&["message"]);
    step["attempts"] = attempts.into();
    step
}

fn delivery(GitDelivery { name, worker, reads, message_to, then }: &GitDelivery) -> anyhow::Result<Value> {
    let git = GitWorker::named(worker).with_context(|| format!("{worker} does not deliver"))?;
    let Contract::Verifier { output, signals, diagnostic } = git.contract_with_repairs() else {
        anyhow::bail!("{worker} is not a verifier");
    };
    let mut writes = vec![write(&[message_to], name, "diagnostic", "message")];
    writes.extend(output.fields().map(|(field, _)| write(&[RECEIPT, field.as_str()], name, "out", field.as_str())));
    let node = json!({
        "kind": "verifier", "name": name, "worker": worker, "attempts": 1,
        "input": texts(reads), "inputBindings": bindings(reads),
        "output": output, "signals": signals, "diagnostic": diagnostic, "writeBindings": writes,
    });
    let scope = Scope { receipt: Some(&output) };
    Ok(scope.seq("delivering", vec![node, scope.node(then)?]))
}

fn fail(reason: &str) -> Value {
    json!({"kind": "fail", "name": reason, "reason": reason})
}

fn guard(written: &Guard) -> Value {
    let has_label = |source: &str, [node, field, label]: &[String; 3]| {
        let control = json!({"name": node, "source": source, "field": field});
        json!({"kind": "in", "value": control, "labels": [label]})
    };
    match written {
        Guard::Error(node) => {
            let labels = ["crash", "malformed", "refusal", "timeout"];
            json!({"kind": "in", "value": {"name": node, "source": "error"}, "labels": labels})
        }
        Guard::Signal(signal) => has_label("signal", signal),
        Guard::Group(control) => has_label("group", control),
        Guard::Any(guards) => json!({"kind": "any", "guards": Vec::from_iter(guards.iter().map(guard))}),
        Guard::Not(inner) => json!({"kind": "not", "guard": guard(inner)}),
    }
}

/// A record of these required strings, or null if there are none.
fn texts(names: &[impl AsRef<str>]) -> Value {
    if names.is_empty() {
        return json!(Type::Null);
    }
    let fields = names.iter().map(|name| (name.as_ref(), json!({"type": Type::String, "required": true})));
    json!({"kind": "record", "fields": Value::from_iter(fields)})
}

fn from_state(path: &[&str]) -> Value {
    json!({"source": "state", "path": path})
}

fn bindings(reads: &[String]) -> Value {
    reads.iter().map(|field| json!({"target": [field], "value": from_state(&[field])})).collect()
}

fn write(target: &[&str], node: &str, channel: &str, field: &str) -> Value {
    json!({"target": target, "value": {"node": node, "channel": channel, "path": [field]}})
}

/// The state's texts that the nodes in `value` write.
fn written_in(value: &Value) -> BTreeSet<&'static str> {
    match value {
        Value::Object(_) if let Some(writes) = value["writeBindings"].as_array() => {
            TEXTS.into_iter().filter(|text| writes.iter().any(|write| write["target"][0] == *text)).collect()
        }
        Value::Object(fields) => fields.values().flat_map(written_in).collect(),
        Value::Array(items) => items.iter().flat_map(written_in).collect(),
        _ => BTreeSet::new(),
    }
}
