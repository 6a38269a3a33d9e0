//! Carries out what a run's inbox brings.

use zeroshot_graph::NodeError;
use zeroshot_protocol::event::{Completion, Event, Level};
use zeroshot_protocol::intervention::{Action, Decision, Intervention, Occasion, Steer};
use zeroshot_protocol::link::Command;
use zeroshot_protocol::text::abridge;

use super::holds::MAX_LOGGED_BYTES;
use super::{Machine, Transition};

impl Machine {
    pub(super) fn on_intervention(&mut self, transition: &mut Transition, intervention: Intervention) {
        let held_since = transition.state.hold.as_ref().map(|hold| hold.since);
        transition.log(Level::Info, describe(&intervention));
        self.record_for_steers(transition, Event::Intervened(intervention.clone()));
        if let Some(steer) = intervention.steer() {
            self.pass_on(transition, &steer);
        }
        let author = intervention.author().to_owned();
        match intervention.action {
            // A delivery that waits for its forge is to learn of the message soon.
            Action::Steer(_) => self.timers.poll_by(transition.now),
            Action::Pause => {}
            // That poll is late by as long as the pause has lasted, which then does not count toward the wait's limit.
            Action::Resume { .. } => self.timers.poll_by(held_since.unwrap_or(transition.now)),
            Action::Decide { decision, .. } => self.on_decision(transition, decision, intervention.by),
            Action::Answer { execution, signals, output } => {
                let answer = self.answer_of(transition, execution, signals, output, format!("{author} has answered"));
                self.on_ended(transition, execution, Some(answer));
            }
            Action::Expire { execution } => {
                let cause = "nobody answered in time".to_owned();
                self.on_ended(transition, execution, Some(Completion::Failure { error: NodeError::Timeout, cause }));
            }
        }
    }

    /// Sends a message to the agents that are at work. Later ones get it with their task.
    fn pass_on(&self, transition: &mut Transition, steer: &Steer) {
        for execution in &transition.state.active {
            if self.is_agent(&execution.node) && steer.message.is_for(&execution.node) {
                transition.commands.push(Command::Steer { execution: execution.number, steer: steer.clone() });
            }
        }
    }

    fn on_decision(&mut self, transition: &mut Transition, decision: Decision, by: Option<String>) {
        self.progress.delivery_state.decided_by = by;
        self.progress.delivery_state.decision = Some(decision);
        transition.record(Event::DeliveryStateSaved(Box::new(self.progress.delivery_state.clone())));
        self.progress.deliver_again();
    }
}

/// For the log.
pub(super) fn describe(intervention: &Intervention) -> String {
    let author = intervention.author();
    let quoting = |what: String, text: &str| match text.trim() {
        "" => what,
        text => format!("{what}: {}", abridge(text, MAX_LOGGED_BYTES)),
    };
    match &intervention.action {
        Action::Steer(message) if message.occasion == Occasion::Steering => {
            quoting(format!("{author} has sent the agents a message"), &message.text)
        }
        Action::Steer(message) => quoting(format!("{author} has asked for a follow-up"), &message.text),
        Action::Pause => format!("{author} has asked the run to pause before its next node"),
        Action::Resume { note, budget } => {
            let what =
                budget.map_or("resumed the run".to_owned(), |budget| format!("set the run's budget to {budget}"));
            quoting(format!("{author} has {what}"), note.as_deref().unwrap_or_default())
        }
        Action::Decide { decision, .. } => {
            let verdict = if decision.is_approved { "approved" } else { "objected to" };
            quoting(format!("{author} has {verdict} the tree {}", decision.tree), &decision.text)
        }
        Action::Answer { signals, .. } => quoting(format!("{author} has answered"), &signals.to_string()),
        Action::Expire { .. } => "The question has expired".to_owned(),
    }
}
