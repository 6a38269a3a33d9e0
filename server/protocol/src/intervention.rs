//! What people do to a run, short of stopping it.
//!
//! These types are part of the ledger's stored format. Times are Unix milliseconds.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use zeroshot_graph::Name;

use crate::spending::Cost;

/// For a message, an objection, a note, a follow-up or an answer.
pub const MAX_TEXT_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intervention {
    /// From 1 in each attempt. Two callers who saw the same state choose the same number, and only one is stored.
    pub number: u64,
    pub at: i64,
    /// `None` on a direct target, and for the server's own timer.
    pub by: Option<String>,
    pub action: Action,
    /// Whether the attempt is to end here. Later clients expect a run to go on in a successor.
    pub hands_over: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Steer(Message),
    Pause,
    /// The note is a message for the agents.
    Resume {
        note: Option<String>,
        /// A new budget for the run.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        budget: Option<Cost>,
    },
    Decide {
        execution: u64,
        decision: Decision,
    },
    Answer {
        execution: u64,
        signals: Value,
        output: Value,
    },
    /// A question's deadline has passed. It goes through the inbox too, so that it and an answer cannot both win.
    Expire {
        execution: u64,
    },
}

/// A person's approval of a tree, or objection to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub tree: String,
    pub is_approved: bool,
    /// An approval's may be empty.
    pub text: String,
}

/// A person's words for the agents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub text: String,
    pub mode: Mode,
    /// If given, no other node gets the message.
    pub node: Option<Name>,
    pub occasion: Occasion,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// For every execution from now on, in later attempts too.
    #[default]
    Standing,
    /// For one execution of each node instance.
    Once,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Occasion {
    Steering,
    Objection,
    /// The files have the earlier work.
    FollowUp,
    FollowUpAfterMerge,
    /// The earlier work's pull request was closed, so the files lack that work.
    FollowUpAfterClose,
}

/// A message, with who sent it and when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Steer {
    pub id: String,
    pub at: i64,
    pub by: Option<String>,
    pub message: Message,
}

impl Intervention {
    /// Unique among a run's attempts.
    pub fn id(&self) -> String {
        format!("{}-{}", self.at, self.number)
    }

    /// An objection is a message too, so that reviewers in later rounds do not ask for the change to be put back.
    pub fn steer(&self) -> Option<Steer> {
        let message = match &self.action {
            Action::Steer(message) => message.clone(),
            Action::Resume { note: Some(text), .. } => Message::standing(text.clone(), Occasion::Steering),
            Action::Decide { decision, .. } if !decision.is_approved => {
                Message::standing(decision.text.clone(), Occasion::Objection)
            }
            _ => return None,
        };
        Some(Steer { id: format!("steer-{}", self.id()), at: self.at, by: self.by.clone(), message })
    }

    /// For the start of a sentence.
    pub fn author(&self) -> &str {
        self.by.as_deref().unwrap_or("Someone")
    }
}

impl Message {
    pub fn standing(text: String, occasion: Occasion) -> Self {
        Self { text, mode: Mode::Standing, node: None, occasion }
    }

    pub fn is_for(&self, node: &Name) -> bool {
        self.node.as_ref().is_none_or(|only| only == node)
    }
}

impl Occasion {
    pub fn is_follow_up(self) -> bool {
        matches!(self, Self::FollowUp | Self::FollowUpAfterMerge | Self::FollowUpAfterClose)
    }
}

/// Checks what a person has typed.
pub fn check_text(text: &str) -> Result<(), String> {
    if text.trim().is_empty() {
        return Err("the text is empty".to_owned());
    }
    if text.len() > MAX_TEXT_BYTES {
        return Err(format!("the text has {} bytes; the limit is {MAX_TEXT_BYTES}", text.len()));
    }
    match text.chars().find(|character| character.is_control() && !"\t\r\n".contains(*character)) {
        Some(control) => Err(format!("the text has the control character U+{:04X}; take it out", u32::from(control))),
        None => Ok(()),
    }
}
