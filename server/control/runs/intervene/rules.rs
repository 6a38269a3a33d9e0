//! Whether a run takes a person's request, has taken it already, or refuses it. No I/O.

use serde_json::{Value, json};
use zeroshot_protocol::event::Event;
use zeroshot_protocol::hold::{Hold, HoldKind};
use zeroshot_protocol::intervention::{Action, Decision, Intervention, MAX_TEXT_BYTES, Message, check_text};
use zeroshot_protocol::model_wait::Obstacle;
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::steers::Steers;

use crate::error::ServiceError;

/// The same words from the same caller within this time are a repeated request. Later, they are meant again.
const REPEAT_MILLISECONDS: i64 = 60_000;

/// These are bounded, since every request reads a run's interventions. Everything else has a bound of its own.
const MAX_PAUSES: usize = 200;
const MAX_RESUMES: usize = 1000;

/// With an `execution` or a `tree`, a request is only for the hold that has it.
pub enum Request {
    Steer(Message),
    Pause,
    Resume { note: Option<String>, budget: Option<Cost> },
    Decide { is_approved: bool, text: String, execution: Option<u64>, tree: Option<String> },
    Answer { signals: Value, output: Value, execution: Option<u64> },
}

pub struct Situation<'a> {
    pub state: &'a RunState,
    pub events: &'a [(i64, Event)],
    pub by: &'a Option<String>,
    pub hands_over: bool,
    /// The execution whose request was last shown to anyone.
    pub shown: u64,
    pub now: i64,
}

impl Situation<'_> {
    /// What is to be stored. A repeat needs nothing.
    pub fn action_for(&self, request: &Request) -> Result<Option<Action>, ServiceError> {
        match request {
            Request::Steer(message) => self.steer(message),
            Request::Pause => self.pause(),
            Request::Resume { note, budget } => self.resume(note, *budget),
            Request::Decide { is_approved, text, execution, tree } => {
                self.decide(*is_approved, text, *execution, tree.as_deref())
            }
            Request::Answer { signals, output, execution } => self.answer(signals, output, *execution),
        }
    }

    fn steer(&self, message: &Message) -> Result<Option<Action>, ServiceError> {
        check_text(&message.text).map_err(ServiceError::invalid)?;
        let steers = self.steers();
        if let Some(last) = steers.all.last().map(|sent| &sent.steer)
            && last.message == *message
            && last.by == *self.by
            && self.now - last.at < REPEAT_MILLISECONDS
        {
            return Ok(None);
        }
        if self.state.is_ending() {
            return Err(conflict("the run has ended, so no agent would get the message. Follow the run up instead"));
        }
        steers.check_room_for(&message.text).map_err(ServiceError::Conflict)?;
        Ok(Some(Action::Steer(message.clone())))
    }

    fn pause(&self) -> Result<Option<Action>, ServiceError> {
        if self.state.is_ending() {
            return Err(conflict("the run has ended, so there is nothing to pause"));
        }
        if self.state.is_pause_requested {
            return Ok(None);
        }
        if self.interventions().filter(|it| it.action == Action::Pause).count() >= MAX_PAUSES {
            return Err(conflict(format!("an attempt can be paused {MAX_PAUSES} times")));
        }
        Ok(Some(Action::Pause))
    }

    /// It ends a pause, has agents try their provider now, or sets another budget.
    fn resume(&self, note: &Option<String>, budget: Option<Cost>) -> Result<Option<Action>, ServiceError> {
        let resume = Action::Resume { note: note.clone(), budget };
        let is_held = self.hold().is_some_and(|hold| hold.kind == HoldKind::Pause);
        // A successor can go on only from a run that has come to rest.
        let ends_pause = self.state.is_pause_requested && (is_held || !self.hands_over);
        let waits = self.state.model_waits.iter().filter(|wait| !wait.is_retrying && !self.hands_over);
        let (for_budget, for_provider): (Vec<_>, Vec<_>) = waits.partition(|wait| wait.obstacle.is_budget());
        let spent = self.state.total_spending().priced;
        let new_budget = budget.filter(|budget| Some(*budget) != self.state.budget.limit);
        if new_budget.is_some_and(|budget| budget <= spent) {
            return Err(ServiceError::invalid(format!("the run has spent {spent}, so its budget must be more")));
        }
        if !self.state.is_ending() && (ends_pause || new_budget.is_some() || !for_provider.is_empty()) {
            if let Some(text) = note {
                self.steers().check_room_for(text).map_err(ServiceError::Conflict)?;
            }
            let resumes = self.interventions().filter(|it| matches!(it.action, Action::Resume { .. }));
            if !ends_pause && resumes.count() >= MAX_RESUMES {
                return Err(conflict(format!("an attempt can be resumed {MAX_RESUMES} times")));
            }
            return Ok(Some(resume));
        }
        if let Some(wait) = for_budget.first().filter(|_| !self.state.is_ending()) {
            let is_runs_own = matches!(wait.obstacle, Obstacle::RunBudget(_));
            let advice = if is_runs_own { format!(". Give a budgetUsd above {spent}") } else { String::new() };
            return Err(conflict(format!("the run is waiting for {}{advice}", wait.obstacle.what())));
        }
        let last = self.interventions().rfind(|it| matches!(it.action, Action::Pause | Action::Resume { .. }));
        match last.filter(|last| last.action != Action::Pause) {
            Some(last) if (note.is_none() || last.action == resume) && last.hands_over == self.hands_over => Ok(None),
            Some(last) => Err(conflict(format!("{} has already resumed the run", who(last)))),
            None => Err(conflict(format!("the run is not paused{}", self.what_it_does()))),
        }
    }

    fn decide(
        &self,
        is_approved: bool,
        text: &str,
        execution: Option<u64>,
        tree: Option<&str>,
    ) -> Result<Option<Action>, ServiceError> {
        let is_blank = text.trim().is_empty();
        if is_blank && !is_approved {
            return Err(ServiceError::invalid("an objection needs a text, which tells the worker what to change"));
        }
        if !is_blank {
            check_text(text).map_err(ServiceError::invalid)?;
        }
        let is_meant = |its_execution: u64, its_tree: &str| {
            execution.is_none_or(|wanted| wanted == its_execution) && tree.is_none_or(|wanted| wanted == its_tree)
        };
        let open = match self.hold() {
            Some(Hold { kind: HoldKind::Approval { tree }, execution: Some(execution), .. }) => {
                Some((*execution, tree))
            }
            _ => None,
        };
        let is_named = execution.is_some() || tree.is_some();
        if let Some((execution, tree)) = open
            && is_meant(execution, tree)
            && (is_named || !self.may_be_unseen(execution))
        {
            if !is_approved {
                self.steers().check_room_for(text).map_err(ServiceError::Conflict)?;
            }
            let decision = Decision { tree: tree.clone(), is_approved, text: text.to_owned() };
            return Ok(Some(Action::Decide { execution, decision }));
        }

        for earlier in self.interventions().rev() {
            let Action::Decide { execution, decision } = &earlier.action else { continue };
            if !is_meant(*execution, &decision.tree) {
                continue;
            }
            if earlier.by == *self.by && decision.is_approved == is_approved && decision.text == text {
                return Ok(None);
            }
            let verdict = if decision.is_approved { "approved" } else { "objected to" };
            return Err(conflict(format!("{} has already {verdict} this change", who(earlier))));
        }
        Err(match open {
            Some((_, tree)) => conflict(format!("the run awaits approval of another change, the tree {tree}")),
            None => conflict(format!("the run awaits no approval{}", self.what_it_does())),
        })
    }

    fn answer(&self, signals: &Value, output: &Value, execution: Option<u64>) -> Result<Option<Action>, ServiceError> {
        let bytes = json!([signals, output]).to_string().len();
        if bytes > MAX_TEXT_BYTES {
            return Err(ServiceError::invalid(format!("the answer has {bytes} bytes; the limit is {MAX_TEXT_BYTES}")));
        }
        let is_meant = |hold: &&Hold| {
            let is_unseen = self.hold() == Some(hold) && hold.execution.is_some_and(|it| self.may_be_unseen(it));
            hold.question().is_some() && execution.map_or(!is_unseen, |it| hold.execution == Some(it))
        };
        let mut asked =
            self.events.iter().filter_map(|(_, event)| if let Event::Held(hold) = event { Some(hold) } else { None });
        let Some(hold) = asked.rfind(is_meant) else {
            return Err(conflict(format!("the run has asked no such question{}", self.what_it_does())));
        };
        let (Some(question), Some(execution)) = (hold.question(), hold.execution) else {
            return Err(conflict("the run has asked no such question"));
        };
        let accepted = question.accept(signals, output);
        let is_overdue = hold.until.is_some_and(|deadline| deadline <= self.now);
        if self.hold() == Some(hold) && !is_overdue {
            let (signals, output) =
                accepted.map_err(|mismatch| ServiceError::invalid(format!("the answer's {mismatch}")))?;
            return Ok(Some(Action::Answer { execution, signals, output }));
        }

        let answers_it =
            |it: &&Intervention| matches!(it.action, Action::Answer { execution: its, .. } if its == execution);
        let Some(earlier) = self.interventions().find(answers_it) else {
            return Err(conflict(if is_overdue {
                "the question has expired"
            } else {
                "the run ended before it had an answer"
            }));
        };
        let is_same =
            accepted.is_ok_and(|(signals, output)| earlier.action == Action::Answer { execution, signals, output });
        if is_same && earlier.by == *self.by && earlier.hands_over == self.hands_over {
            return Ok(None);
        }
        Err(conflict(format!("{} has already answered this question", who(earlier))))
    }

    /// Just after one request was answered, an answer that names none is a repeat or has lost a race. It must not settle
    /// the next request before anyone has looked at that.
    fn may_be_unseen(&self, execution: u64) -> bool {
        let settles_the_same_kind = |it: &&Intervention| match it.action {
            Action::Decide { .. } => self.hold().is_some_and(|hold| hold.question().is_none()),
            Action::Answer { .. } => self.hold().is_some_and(|hold| hold.question().is_some()),
            _ => false,
        };
        let last = self.interventions().rfind(settles_the_same_kind);
        self.shown != execution && last.is_some_and(|last| self.now - last.at < REPEAT_MILLISECONDS)
    }

    fn steers(&self) -> Steers {
        Steers::of(self.events.iter().map(|(_, event)| event))
    }

    fn hold(&self) -> Option<&Hold> {
        self.state.hold.as_ref().filter(|_| !self.state.is_ending())
    }

    fn interventions(&self) -> impl DoubleEndedIterator<Item = &Intervention> {
        self.events.iter().filter_map(|(_, event)| if let Event::Intervened(it) = event { Some(it) } else { None })
    }

    /// For the end of a refusal.
    fn what_it_does(&self) -> String {
        match self.state.waiting_for() {
            Some(waiting) => format!(": it is waiting for {}", waiting.what()),
            None if self.state.is_ending() => ": it has ended".to_owned(),
            None => String::new(),
        }
    }
}

fn who(intervention: &Intervention) -> &str {
    intervention.by.as_deref().unwrap_or("someone")
}

fn conflict(message: impl Into<String>) -> ServiceError {
    ServiceError::Conflict(message.into())
}
