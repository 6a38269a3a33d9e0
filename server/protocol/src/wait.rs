//! A delivery that waits for its forge. The worker hands the wait to control, which polls until there is work again.
//!
//! These types are part of the ledger's stored format.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The pull request as the worker left it. While the forge shows nothing else, the worker has nothing to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PullWatch {
    pub number: u64,
    pub url: String,
    /// Whether it may be in a merge queue, which it must leave if the wait ends without a merge.
    pub may_be_queued: bool,
}

/// What must happen before a delivery can go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Awaited {
    /// It follows the words "Waiting for".
    pub what: String,
    /// `None` for people, who may take any time.
    pub limit: Option<Duration>,
}

/// Times are Unix milliseconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub execution: u64,
    /// How many times the execution has been handed to control, this time included.
    pub round: u32,
    pub pull: PullWatch,
    pub awaited: Awaited,
    /// When the wait for `awaited` began.
    pub since: i64,
    /// When the node's own timeout ends.
    pub deadline: Option<i64>,
    /// The time that earlier waits of this execution took, by what they awaited. A forge works its state out anew
    /// whenever the base moves, and that must not start the count toward a limit again.
    pub earlier: BTreeMap<String, Duration>,
}

impl Awaited {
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
