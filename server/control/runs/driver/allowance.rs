//! Keeps a run's worker told of what its agents may spend, and of the limits that other runs have met.

use std::collections::BTreeMap;
use std::future::pending;

use tokio::sync::watch;
use zeroshot_protocol::event::{Event, Failure};
use zeroshot_protocol::intervention::{Action, Intervention};
use zeroshot_protocol::link::{Command, Report};
use zeroshot_protocol::model_wait::{Allowance, Blocked};
use zeroshot_protocol::spending::Cost;

use super::Driver;
use super::load::cannot_go_on;
use crate::runs::Services;
use crate::runs::backoffs::ByKey;
use crate::runs::machine::{Input, Machine, UserLimit, ceiling};
use crate::runs::scheduler::time_until;
use crate::store::{Journal, Owner, now};

/// What a run shares with others.
pub struct SharedLimits {
    /// The run's owner, if that is a user, and the news of their spending.
    user: Option<(Owner, watch::Receiver<()>)>,
    user_limit: Option<UserLimit>,
    backoffs: watch::Receiver<ByKey>,
    /// What the worker has been told.
    pub sent: Option<SentLimits>,
}

#[derive(Clone, PartialEq)]
pub struct SentLimits {
    ceiling: Option<Cost>,
    /// When each ends.
    backoffs: BTreeMap<String, i64>,
}

impl SharedLimits {
    pub fn new(services: &Services, owner: Option<&Owner>, journal: &mut Journal) -> Self {
        let user = owner.filter(|owner| owner.user_id().is_some()).map(|user| {
            let changes = services.budgets.changes_for(user);
            let mut news = changes.subscribe();
            news.mark_changed();
            journal.tell_of_charges(changes);
            (user.clone(), news)
        });
        Self { user, user_limit: None, backoffs: services.backoffs.subscribe(), sent: None }
    }

    /// Safe to cancel.
    pub async fn changed(&mut self) {
        let of_user = async {
            let Some((_, news)) = &mut self.user else { return pending().await };
            // The senders live as long as the server.
            let _ = news.changed().await;
            news.mark_changed();
        };
        tokio::select! {
            () = of_user => {}
            _ = self.backoffs.changed() => {}
        }
    }
}

impl Driver {
    /// Gives the machine what is left of the owner's budget, if that may have changed.
    pub(super) async fn update_user_limit(&mut self, machine: &mut Machine, input: &Input) -> Result<(), Failure> {
        let Some((user, news)) = &mut self.shared_limits.user else { return Ok(()) };
        let is_new_month = self.shared_limits.user_limit.is_some_and(|limit| limit.resets_at <= now());
        // The commit below would say that the report in hand has been taken.
        if matches!(input, Input::Report(_)) || !(news.has_changed().unwrap_or(false) || is_new_month) {
            return Ok(());
        }
        self.journal.commit().await;
        news.mark_unchanged();
        let limit =
            self.services.budgets.user_limit(&self.ledger, user, self.journal.state()).await.map_err(cannot_go_on)?;
        self.shared_limits.user_limit = limit;
        machine.set_user_limit(limit);
        Ok(())
    }

    pub(super) fn share_backoff(&self, input: &Input) {
        if let Input::Report(Report::Blocked { blocked: Blocked::Provider { key, backoff, .. }, .. }) = input {
            self.services.backoffs.note(self.attempt.id(), key, *backoff);
        }
    }

    pub(super) fn end_backoff_on_resume(&self, event: &Event) {
        if let Event::Intervened(Intervention { action: Action::Resume { .. }, .. }) = event {
            self.services.backoffs.end_for(self.attempt.id());
        }
    }

    /// `None` if the run has no worker, or that has the allowance already.
    pub(super) fn next_allowance(&mut self) -> Option<Command> {
        self.worker.as_ref()?;
        let state = self.journal.state();
        let limits = SentLimits {
            ceiling: ceiling(state, self.shared_limits.user_limit),
            backoffs: self.services.backoffs.current(),
        };
        if self.shared_limits.sent.replace(limits.clone()).as_ref() == Some(&limits) {
            return None;
        }
        let SentLimits { ceiling, backoffs } = limits;
        let backoffs = backoffs.into_iter().map(|(key, until)| (key, time_until(until))).collect();
        Some(Command::Allow(Allowance { spent: state.spending.priced, ceiling, backoffs }))
    }
}
