//! Questions, messages and the record of interventions, as later clients see them. They call that record's entries
//! *vectors*.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};
use zeroshot_graph::{Labels, Name, Type};

use super::Identity;
use crate::event::Event;
use crate::hold::{Hold, HoldKind};
use crate::intervention::{Action, Intervention, Mode, Steer};
use crate::steers::{SentSteer, Steers};
use crate::text::plain;

const MAX_LISTED: usize = 20;
const EXCERPT_BYTES: usize = 200;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<'a> {
    id: String,
    text: &'a str,
    signals: &'a BTreeMap<Name, Labels>,
    output: &'a Type,
    expires_at: Option<i64>,
}

impl<'a> Request<'a> {
    /// `None` unless the hold is a question.
    pub fn of(hold: &'a Hold) -> Option<Self> {
        let question = hold.question()?;
        Some(Self {
            id: hold.id(),
            text: &question.text,
            signals: &question.signals,
            output: &question.output,
            expires_at: hold.until,
        })
    }
}

pub(super) fn suspension_reason(hold: &Hold) -> &'static str {
    if hold.question().is_some() { "request" } else { "command" }
}

/// The latest messages of a run.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SteerSummaries {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    steers: Vec<SteerSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    omitted_steers: Option<usize>,
}

impl SteerSummaries {
    pub fn of(steers: &Steers) -> Self {
        let omitted = steers.all.len().saturating_sub(MAX_LISTED);
        Self {
            steers: steers.all[omitted..].iter().map(SteerSummary::of).collect(),
            omitted_steers: (omitted > 0).then_some(omitted),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SteerSummary {
    id: String,
    mode: Mode,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<Name>,
    created_at: i64,
    text_bytes: usize,
    excerpt: String,
    received_executions: usize,
    executions: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    executions_omitted: Option<usize>,
}

impl SteerSummary {
    pub fn of(SentSteer { steer, receipts }: &SentSteer) -> Self {
        let omitted = receipts.len().saturating_sub(MAX_LISTED);
        Self {
            id: steer.id.clone(),
            mode: steer.message.mode,
            node: steer.message.node.clone(),
            created_at: steer.at,
            text_bytes: steer.message.text.len(),
            excerpt: plain(&steer.message.text, EXCERPT_BYTES).into_owned(),
            received_executions: receipts.len(),
            executions: receipts[omitted..].iter().map(|receipt| receipt.execution.to_string()).collect(),
            executions_omitted: (omitted > 0).then_some(omitted),
        }
    }
}

/// One entry of the record.
pub struct Vector {
    pub id: String,
    identity: Identity,
    kind: &'static str,
    created_at: i64,
    /// The fields that both forms have.
    common: Value,
    only_in_summary: Value,
    only_in_full: Value,
}

impl Vector {
    fn new(identity: Identity, id: String, kind: &'static str, created_at: i64, common: Value) -> Self {
        Self { id, identity, kind, created_at, common, only_in_summary: Value::Null, only_in_full: Value::Null }
    }

    /// The first entry of an attempt that goes on from `resumed_from`.
    pub fn continuation(identity: Identity, resumed_from: &str, created_at: i64) -> Self {
        let id = format!("continuation-{resumed_from}");
        Self::new(identity, id, "continuation", created_at, json!({"resumedFrom": resumed_from}))
    }

    /// The entries for one attempt's events, each of which comes with its time.
    pub fn all_in<'a>(identity: Identity, events: impl IntoIterator<Item = (i64, &'a Event)>) -> Vec<Self> {
        let mut vectors = Vec::new();
        let mut request_id = String::new();
        for (time, event) in events {
            match event {
                Event::Held(hold) => {
                    request_id = hold.id();
                    vectors.extend(Self::of_hold(identity, hold));
                }
                Event::Intervened(intervention) => {
                    vectors.extend(Self::of_intervention(identity, intervention, &request_id));
                }
                Event::SteerReceived(receipt) => {
                    let id = format!("{}.{time}-{}", receipt.steer, receipt.execution.number);
                    let execution = receipt.execution.to_string();
                    let common = json!({"steerId": receipt.steer, "execution": execution});
                    let only_in_full = json!({"conversation": execution, "nodeInstance": receipt.instance});
                    vectors.push(Self { only_in_full, ..Self::new(identity, id, "steer_receipt", time, common) });
                }
                _ => {}
            }
        }
        vectors
    }

    fn of_hold(identity: Identity, hold: &Hold) -> Option<Self> {
        let new = |kind, common| Self::new(identity, hold.id(), kind, hold.since, common);
        Some(match &hold.kind {
            HoldKind::Question(question) => Self {
                only_in_full: json!(question),
                ..new("request", json!({"node": hold.node, "expiresAt": hold.until}))
            },
            HoldKind::Time => new("wait", json!({"node": hold.node, "dueAt": hold.until})),
            HoldKind::Pause => new("suspension", json!({"reason": suspension_reason(hold), "node": hold.node})),
            HoldKind::Approval { .. } => return None,
        })
    }

    fn of_intervention(identity: Identity, intervention: &Intervention, request_id: &str) -> Option<Self> {
        if let Some(Steer { id, at, message, .. }) = intervention.steer() {
            let mut common = json!({"mode": message.mode});
            if let Some(node) = message.node {
                common["node"] = json!(node);
            }
            return Some(Self {
                only_in_summary: json!({"textBytes": message.text.len()}),
                only_in_full: json!({"text": message.text}),
                ..Self::new(identity, id, "steer", at, common)
            });
        }
        let new =
            |kind, common| Self::new(identity, format!("{kind}-{}", intervention.id()), kind, intervention.at, common);
        Some(match &intervention.action {
            Action::Pause => new("suspend_request", Value::Null),
            Action::Answer { signals, output, .. } => Self {
                only_in_full: json!({"answer": {"signals": signals, "output": output}}),
                ..new("answer", json!({"requestId": request_id}))
            },
            Action::Expire { .. } => new("expiry", json!({"requestId": request_id})),
            Action::Steer(_) | Action::Resume { .. } | Action::Decide { .. } => return None,
        })
    }

    pub fn summary(&self) -> Value {
        self.with(&self.only_in_summary)
    }

    pub fn full(&self) -> Value {
        self.with(&self.only_in_full)
    }

    fn with(&self, more: &Value) -> Value {
        let mut entry = json!(self.identity);
        let head = json!({"id": self.id, "kind": self.kind, "createdAt": self.created_at});
        for fields in [&head, &self.common, more] {
            for (name, value) in fields.as_object().into_iter().flatten() {
                entry[name] = value.clone();
            }
        }
        entry
    }
}
