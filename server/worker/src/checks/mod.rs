//! Runs a project's checks, and keeps their results where no agent can reach them: in this process, and in the ledger.
//!
//! The [`gate`] has them pass before a change goes on. An agent [`requests`] them with `zeroshot-check`.

mod agents;
mod attribution;
mod execution;
mod files;
mod findings;
mod gate;
mod known_files;
mod listener;
mod requests;
mod results;

use std::cell::RefCell;

use tokio::sync::Mutex;
use zeroshot_protocol::event::{Level, Origin};

use self::agents::Agents;
pub use self::agents::AtWork;
use self::attribution::Unattributed;
use self::files::Files;
pub use self::gate::Failures;
use self::gate::GateResult;
use self::known_files::KnownFiles;
pub use self::listener::{COMMAND, Listener};
use self::requests::SharedAnswer;
use self::results::Results;
use crate::home::Homes;
use crate::run::{Logger, Run};
use crate::workspace::Reviews;

pub struct Checks<'a> {
    run: &'a Run,
    homes: &'a Homes<'a>,
    reviews: &'a Reviews<'a>,
    pub agents: Agents,
    pub results: Results,
    files: Files<'a>,
    known_files: KnownFiles<'a>,
    /// Checks share the workspace, so one runs at a time. It is taken before the lock that keeps nodes from starting.
    lock: Mutex<()>,
    latest_answer: RefCell<Option<SharedAnswer>>,
    unattributed: RefCell<Vec<Unattributed>>,
    /// The gate's latest result and its tree, until an agent works again.
    latest_gate: RefCell<Option<(String, GateResult)>>,
}

impl<'a> Checks<'a> {
    pub fn new(run: &'a Run, homes: &'a Homes<'a>, reviews: &'a Reviews<'a>) -> Self {
        Self {
            run,
            homes,
            reviews,
            agents: Agents::default(),
            results: Results::default(),
            files: Files::new(run),
            known_files: KnownFiles::new(run),
            lock: Mutex::new(()),
            latest_answer: RefCell::default(),
            unattributed: RefCell::default(),
            latest_gate: RefCell::default(),
        }
    }

    /// Must be called as soon as an agent is due to start, so that no other takes itself for the last.
    pub fn count_agent(&self) -> AtWork<'_> {
        self.latest_gate.take();
        self.agents.add()
    }

    async fn log(&self, text: &str) {
        Logger::new(self.run, Origin::Check, None).messages(vec![(Level::Info, format!("{text}\n"))]).await;
    }
}
