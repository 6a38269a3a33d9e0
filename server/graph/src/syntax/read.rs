//! Reads nodes from their JSON form.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::{Executable, Flow, Group, Guard, InputBinding, Join, Kind, Node, Selector, WriteBinding};
use crate::name::{Count, Invalid, Labels, List, Name, Path, Reference, require};
use crate::tagged::tagged;
use crate::task::{Contract, Task};
use crate::types::Type;

const MAX_INSTRUCTION_BYTES: usize = 262_144;

/// Reasons that only the server may give.
const RESERVED_REASONS: [&str; 6] = [
    "unhandled",
    "runtime_failed",
    "runtime_lost",
    "environment_setup_failed",
    "environment_startup_failed",
    "environment_preparation_timeout",
];

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Instructions(String);

impl TryFrom<String> for Instructions {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        require!(text.len() <= MAX_INSTRUCTION_BYTES, "instructions have at most {MAX_INSTRUCTION_BYTES} bytes");
        require!(!text.trim().is_empty(), "instructions must not be blank");
        require!(!text.contains('\0'), "instructions must not contain a NUL character");
        Ok(Self(text))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Name")]
struct Reason(Name);

impl TryFrom<Name> for Reason {
    type Error = Invalid;

    fn try_from(name: Name) -> Result<Self, Invalid> {
        require!(!RESERVED_REASONS.contains(&name.as_str()), "the reason {name} is reserved for the server");
        Ok(Self(name))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum NodeKind {
    Step,
    Verifier,
    Seq,
    Choice,
    Par,
    Loop,
    Map,
    Succeed,
    Fail,
}

/// An entry of `branches`, which is read before it is known whether a `choice` or a `par` holds it.
struct Branch {
    when: Option<Box<Guard>>,
    node: Arc<Node>,
}

tagged! {
    struct NodeSlots {
        "kind" => kind: NodeKind,
        "name" => name: Name,
        "worker" => worker: Reference,
        "instructions" => instructions: Option<Instructions>,
        "input" => input: Type,
        "output" => output: Type,
        "inputBindings" => input_bindings: Vec<InputBinding>,
        "writeBindings" => write_bindings: Vec<WriteBinding>,
        "attempts" => attempts: Count,
        "timeoutMs" => timeout_ms: Option<Count>,
        "signals" => signals: BTreeMap<Name, Labels>,
        "diagnostic" => diagnostic: Type,
        "state" => state: Type,
        "promotedStatePaths" => promoted: BTreeSet<Path>,
        "children" => children: List<Arc<Node>>,
        "branches" => branches: List<Branch>,
        "when" => when: Box<Guard>,
        "node" => node: Arc<Node>,
        "otherwise" => otherwise: Option<Arc<Node>>,
        "join" => join: Join,
        "body" => body: Arc<Node>,
        "until" => until: Option<Guard>,
        "maxIterations" => max_iterations: Count,
        "maxIterationsInput" => max_iterations_input: Option<Path>,
        "over" => over: Selector,
        "maxItems" => max_items: Count,
        "bindings" => bindings: Vec<InputBinding>,
        "reason" => reason: Reason,
    }
    impl Node = node;
    impl Branch = branch;
}

impl NodeSlots {
    fn branch(&mut self) -> Result<Branch, Invalid> {
        if self.when.value.is_some() || self.node.value.is_some() {
            Ok(Branch { when: Some(self.when.take()?), node: self.node.take()? })
        } else {
            Ok(Branch { when: None, node: Arc::new(self.node()?) })
        }
    }

    fn node(&mut self) -> Result<Node, Invalid> {
        let kind = match self.kind.take()? {
            NodeKind::Step => {
                let output = self.output.take()?;
                self.executable(Contract::Step { output })?
            }
            NodeKind::Verifier => {
                let output = self.output.take()?;
                let signals = self.signals.take()?;
                let diagnostic = self.diagnostic.take()?;
                self.executable(Contract::Verifier { output, signals, diagnostic })?
            }
            NodeKind::Seq => {
                let children = self.children.take()?.0;
                self.group(Flow::Seq, children)?
            }
            NodeKind::Choice => self.choice()?,
            NodeKind::Par => self.par()?,
            NodeKind::Loop => {
                let flow = Flow::Loop {
                    until: self.until.optional(),
                    max_iterations: self.max_iterations.take()?.0,
                    max_iterations_input: self.max_iterations_input.optional(),
                };
                let body = self.body.take()?;
                self.group(flow, vec![body])?
            }
            NodeKind::Map => {
                let flow = Flow::Map { over: self.over.take()?, max_items: self.max_items.take()?.0 };
                let body = self.body.take()?;
                self.group(flow, vec![body])?
            }
            NodeKind::Succeed => Kind::Succeed { output: self.output.take()?, bindings: self.bindings.take()? },
            NodeKind::Fail => Kind::Fail { reason: self.reason.take()?.0 },
        };
        Ok(Node { name: self.name.take()?, kind })
    }

    fn executable(&mut self, contract: Contract) -> Result<Kind, Invalid> {
        Ok(Kind::Executable(Box::new(Executable {
            worker: self.worker.take()?,
            task: Task {
                instructions: self.instructions.optional().map(|text| text.0),
                contract,
                timeout_ms: self.timeout_ms.optional().map(|count| count.0),
            },
            input: self.input.take()?,
            input_bindings: self.input_bindings.take()?,
            write_bindings: self.write_bindings.take()?,
            attempts: self.attempts.take()?.0,
        })))
    }

    fn choice(&mut self) -> Result<Kind, Invalid> {
        let mut guards = Vec::new();
        let mut children = Vec::new();
        for (index, branch) in self.branches.take()?.0.into_iter().enumerate() {
            let missing = || Invalid(format!("branches[{index}] of a choice must have `when` and `node`"));
            guards.push(*branch.when.ok_or_else(missing)?);
            children.push(branch.node);
        }
        children.extend(self.otherwise.optional());
        self.group(Flow::Choice { guards }, children)
    }

    fn par(&mut self) -> Result<Kind, Invalid> {
        let mut children = Vec::new();
        for (index, branch) in self.branches.take()?.0.into_iter().enumerate() {
            require!(branch.when.is_none(), "branches[{index}] of a par must be a node, without `when`");
            children.push(branch.node);
        }
        let join = self.join.take()?;
        self.group(Flow::Par { join }, children)
    }

    fn group(&mut self, flow: Flow, children: Vec<Arc<Node>>) -> Result<Kind, Invalid> {
        Ok(Kind::Group(Box::new(Group { state: self.state.take()?, promoted: self.promoted.take()?, flow, children })))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum JoinKind {
    All,
    Any,
    Quorum,
    First,
}

tagged! {
    struct JoinSlots {
        "kind" => kind: JoinKind,
        "count" => count: Count,
        "when" => when: Guard,
    }
    impl Join = build;
}

impl JoinSlots {
    fn build(&mut self) -> Result<Join, Invalid> {
        Ok(match self.kind.take()? {
            JoinKind::All => Join::All,
            JoinKind::Any => Join::Any,
            JoinKind::Quorum => Join::Quorum { count: self.count.take()?.0 },
            JoinKind::First => Join::First { when: self.when.take()? },
        })
    }
}
