//! A delivery that waits for its forge. The worker hands the wait to control, which polls until there is work again.
//!
//! These types are part of the ledger's stored format.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The pull request as the worker left it. While the forge shows nothing else, the worker has nothing to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PullWatch {
    pub number: u64,
    pub url: String,
    /// Whether it may be in a merge queue, which it must leave if the wait ends without a merge.
    pub may_be_queued: bool,
    /// The reviewed commit, as the remote has it.
    pub head: String,
    /// The branch that the pull request must go into.
    pub base: String,
    /// Whether the delivery merges the pull request, or ends when it is ready.
    pub merges: bool,
    /// The digests of the feedback that earlier rounds dealt with. `None` if the delivery ignores feedback.
    pub handled_feedback: Option<BTreeSet<String>>,
    /// The ID of the merge queue's last removal before `may_be_queued` was set. Any other removal is new.
    pub earlier_removal: Option<String>,
    /// The base's tip when the worker last checked, for a queued pull request, that the base had lost no commits.
    pub checked_base_tip: Option<String>,
    /// The worker has a check to run, and goes on as soon as the run's hooks have run again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_hooks: bool,
    pub progress: WatchProgress,
}

/// What only the worker needs, to go on as if it had never paused. Times are Unix milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WatchProgress {
    /// The base branch's commit that the workspace last took in.
    pub review_base: String,
    /// When the forge first showed `head`. The grace period for its checks counts from then.
    pub head_seen_at: Option<i64>,
    /// Whether the forge has been asked to merge the base into `head`, though its answer may have been lost.
    pub is_update_requested: bool,
    pub update_accepted_at: Option<i64>,
    pub merge_accepted_at: Option<i64>,
    pub merge_refusals: usize,
    pub unclear_merge_answers: u32,
}

/// What must happen before a delivery can go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Awaited {
    /// It follows the words "Waiting for".
    pub what: String,
    /// `None` for people, who may take any time.
    pub limit: Option<Duration>,
    /// Whether a person must act on the forge.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_person: bool,
}

/// Times are Unix milliseconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub execution: u64,
    /// How many times the execution has been handed to control, this time included.
    pub round: u32,
    pub pull: Box<PullWatch>,
    pub awaited: Awaited,
    /// When this round began.
    pub began_at: i64,
    /// When the wait for `awaited` began.
    pub since: i64,
    /// How much of the time since then nobody looked at the forge. It does not count toward the limit.
    pub unobserved: Duration,
    /// When the node's own timeout ends.
    pub deadline: Option<i64>,
    /// The time that earlier waits of this execution took, by what they awaited. A forge works its state out anew
    /// whenever the base moves, and that must not start the count toward a limit again.
    pub earlier: BTreeMap<String, Duration>,
}

impl Awaited {
    /// For anything but a person.
    pub fn new(what: impl Into<String>, limit: Option<Duration>) -> Self {
        Self { what: what.into(), limit, is_person: false }
    }

    pub fn person(what: impl Into<String>) -> Self {
        Self { what: what.into(), limit: None, is_person: true }
    }

    /// With its limit, for the log.
    pub fn describe(&self) -> String {
        match self.limit {
            Some(limit) => format!("{}, for at most {}", self.what, in_words(limit)),
            None => self.what.clone(),
        }
    }
}

pub fn in_words(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds} seconds"),
        seconds @ ..7200 => format!("{} minutes", seconds / 60),
        seconds => format!("{} hours", seconds / 3600),
    }
}
