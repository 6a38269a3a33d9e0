//! One poll of one trigger.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;
use zeroshot_forge::{Error, Event, EventFeed};
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::text::abridge;

use super::Triggers;
use super::settings::Settings;
use crate::runs::ForgeAccess;
use crate::store::{Ledger, StoredRun, StoredTrigger};

/// A forge may list an event some time after it has happened.
const OVERLAP_MILLISECONDS: i64 = 5 * 60_000;
/// A request can be conditional only while its address stays the same, so the time in it moves in steps.
const STEP_MILLISECONDS: i64 = 10 * 60_000;
const MAX_ERROR_BYTES: usize = 2000;

/// Whether a later poll must come back to an event.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Done,
    Postponed,
}

pub struct Poll<'a> {
    pub triggers: &'a Triggers,
    pub ledger: &'a Ledger,
    pub trigger: &'a StoredTrigger,
    pub settings: Settings,
    pub forge: ForgeKind,
    pub feed: Arc<EventFeed>,
    /// By the forge's clock. Earlier events have been dealt with, or came before the trigger.
    since: i64,
}

/// What has come of a poll. One issue's error keeps no other issue waiting.
#[derive(Default)]
struct Report {
    /// The forge's time, if no event is left for later.
    read_until: Option<i64>,
    first_error: Option<anyhow::Error>,
    /// What the forge has asked for. It ends the poll.
    pause: Option<Duration>,
}

impl Report {
    fn note_error(&mut self, error: anyhow::Error) {
        if let Some(Error::Transient { retry_after: Some(pause), .. }) = error.downcast_ref() {
            self.pause = Some(*pause);
        }
        self.first_error.get_or_insert(error);
    }

    /// Returns whether the poll may go on.
    fn note_events(&mut self, outcome: anyhow::Result<Progress>) -> bool {
        if !matches!(outcome, Ok(Progress::Done)) {
            self.read_until = None;
        }
        if let Err(error) = outcome {
            self.note_error(error);
        }
        self.pause.is_none()
    }
}

impl Triggers {
    pub(super) async fn poll(&self, trigger: &StoredTrigger) -> anyhow::Result<()> {
        let mut report = Report::default();
        match self.intake.forge_access(&trigger.repository, self.owner().as_ref()).await {
            Ok(access) if !self.feeds.may_poll(&access).await => return Ok(()),
            Ok(access) => {
                if let Err(error) = self.poll_with(trigger, &access, &mut report).await {
                    report.note_error(error);
                }
            }
            Err(error) => report.note_error(error.into()),
        }
        let error = report.first_error.map(|error| abridge(&format!("{error:#}"), MAX_ERROR_BYTES).into_owned());
        if let Some(error) = &error
            && trigger.error.as_ref().is_none_or(|(_, earlier)| earlier != error)
        {
            warn!(repository = trigger.repository, label = trigger.label, "a trigger's poll failed: {error}");
        }
        let read_until = report.read_until.unwrap_or(trigger.read_until);
        self.runs.ledger.record_poll(&trigger.id, read_until, error.as_deref()).await
    }

    async fn poll_with(
        &self,
        trigger: &StoredTrigger,
        access: &ForgeAccess,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let poll = Poll {
            triggers: self,
            ledger: &self.runs.ledger,
            trigger,
            settings: Settings::of(trigger)?,
            forge: access.project.kind,
            feed: self.feeds.open(access).await?,
            since: window_start(trigger.began_at, trigger.read_until),
        };
        if let Err(error) = poll.run(report).await {
            report.note_error(error);
        }
        self.feeds.charge(access, poll.feed.take_request_count(), report.pause).await;
        Ok(())
    }
}

impl Poll<'_> {
    async fn run(&self, report: &mut Report) -> anyhow::Result<()> {
        let mut updates = self.feed.updates(self.since).await?;
        report.read_until = Some(self.feed.time()?);
        updates.open_issues.retain(|issue| issue.has_label(&self.trigger.label));
        updates.open_issues.sort_by_key(|issue| issue.number);
        for issue in &updates.open_issues {
            if !report.note_events(self.take_label(issue).await) {
                return Ok(());
            }
        }
        for (number, url) in &updates.pulls {
            if !report.note_events(self.take_commands(*number, url).await) {
                return Ok(());
            }
        }
        for status in self.ledger.unsettled_trigger_statuses(&self.trigger.id).await? {
            if let Err(error) = self.update_comment(status).await {
                report.note_error(error);
            }
            if report.pause.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// The name of the event's author, if it is new and counts. One that does not count is recorded, so that it never will.
    pub async fn author_of_new(&self, event: &Event, key: &str) -> anyhow::Result<Option<String>> {
        if event.at < self.since || self.ledger.is_event_handled(key).await? {
            return Ok(None);
        }
        if let Some(actor) = &event.actor
            && self.feed.is_person_with_write_access(actor).await?
        {
            return Ok(Some(actor.name.clone()));
        }
        self.ledger.record_event(&self.trigger.id, key, None).await?;
        Ok(None)
    }

    /// The end of the attempts that resume the run or follow it up.
    pub async fn latest_attempt(&self, run: Option<StoredRun>) -> anyhow::Result<Option<StoredRun>> {
        let Some(mut run) = run else { return Ok(None) };
        while let Some(next) = self.triggers.runs.next_after(&run).await?
            && let Some(next) = self.ledger.run(next).await?
        {
            run = next;
        }
        Ok(Some(run))
    }
}

fn window_start(began_at: i64, read_until: i64) -> i64 {
    let start = read_until.saturating_sub(OVERLAP_MILLISECONDS);
    began_at.max(start - start.rem_euclid(STEP_MILLISECONDS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_overlaps_the_last_poll_moves_in_steps_and_never_precedes_the_trigger() {
        let minute_of_start = |read_until: i64| window_start(63 * 60_000, read_until * 60_000) / 60_000;
        assert_eq!([63, 74, 75, 84, 85].map(minute_of_start), [63, 63, 70, 70, 80]);
    }
}
