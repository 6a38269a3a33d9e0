//! The gate: nothing is reviewed, delivered or called a success until the worker has had every check pass on it.

use std::collections::{BTreeMap, VecDeque};

use serde_json::Value;
use zeroshot_graph::{Action, Ending, Name, Outcome};
use zeroshot_protocol::checks::{Assessment, CheckPlan, CheckResult, Finding};
use zeroshot_protocol::event::{Event, Reason};
use zeroshot_protocol::link::Command;
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::text::abridge;

use super::failure_summary::diagnostic_message;
use super::{LISTEN, Machine, Next, Transition, fail};

/// Each command carries the stored results. An older one is needed only if the files go back to its tree.
const MAX_STORED_RESULTS: usize = 128;
/// Several of these go into the next worker's input.
const MAX_OBJECTION_BYTES: usize = 64 << 10;

/// What is known about the run's files.
#[derive(Default)]
pub struct Evidence {
    /// Those that can be reused, oldest first.
    results: VecDeque<CheckResult>,
    /// `None` once the files may have changed.
    assessment: Option<Assessment>,
    /// Each review's node and verdict, since the last work.
    pub(super) verdicts: Vec<(Name, String)>,
    /// The reviews among those whose latest outcome is anything but `accepted`.
    pub(super) objections: BTreeMap<Name, Objection>,
}

pub(super) enum Objection {
    Rejected(String),
    NoAnswer,
}

impl Evidence {
    pub(super) fn apply(&mut self, event: &Event) {
        match event {
            Event::Checked(result) | Event::PriorCheck(result) if result.is_reusable() => {
                if self.results.len() == MAX_STORED_RESULTS {
                    self.results.pop_front();
                }
                self.results.push_back(result.clone());
            }
            Event::Assessed(assessment) => self.assessment = Some(assessment.clone()),
            _ => {}
        }
    }

    /// What the successor of a run with these events takes over.
    pub fn results_in(events: &[Event]) -> Vec<CheckResult> {
        let mut evidence = Self::default();
        for event in events {
            evidence.apply(event);
        }
        evidence.results.into()
    }

    pub(super) fn note_work(&mut self) {
        self.assessment = None;
        self.verdicts.clear();
        self.objections.clear();
    }

    pub(super) fn findings(&self) -> &[Finding] {
        self.assessment.as_ref().map_or(&[], |assessment| &assessment.findings)
    }

    /// A delivery that has not succeeded may have merged the base into the workspace.
    pub(super) fn note_failed_delivery(&mut self) {
        self.assessment = None;
    }

    pub(super) fn note_review(&mut self, node: &Name, outcome: &Outcome) {
        let verdict = match outcome {
            Outcome::Error(error) => format!("no answer ({error})"),
            Outcome::Answer(answer) => {
                let labels = answer["signals"].as_object().into_iter().flat_map(|signals| signals.values());
                let labels = Vec::from_iter(labels.filter_map(Value::as_str));
                if labels.is_empty() { "done".to_owned() } else { labels.join(", ") }
            }
        };
        match outcome {
            Outcome::Error(_) => self.objections.insert(node.clone(), Objection::NoAnswer),
            Outcome::Answer(_) if verdict == "accepted" => self.objections.remove(node),
            Outcome::Answer(answer) => {
                let message = abridge(&diagnostic_message(&answer["diagnostic"]), MAX_OBJECTION_BYTES).into_owned();
                self.objections.insert(node.clone(), Objection::Rejected(message))
            }
        };
        self.verdicts.push((node.clone(), verdict));
    }
}

impl Machine {
    pub(super) fn check_plan(&self) -> CheckPlan {
        let evidence = &self.progress.evidence;
        CheckPlan {
            checks: self.progress.project().checks,
            critical: self.progress.critical_patterns(),
            stored: evidence.results.iter().cloned().collect(),
            assessment: evidence.assessment.clone(),
            merged_base: self.progress.delivery_state.merged_base.clone(),
        }
    }

    /// Whether other work is sure to come after the execution that starts now, since only one may run at a time.
    pub(super) fn has_work_in_line(&self) -> bool {
        let program = &self.progress.program;
        let is_work = |action: &Action| matches!(action, Action::Start(execution) if program.is_work(&execution.node));
        program.concurrency() == 1 && self.progress.actions.iter().any(is_work)
    }

    /// Whether `action` must wait for an assessment.
    pub(super) fn is_gated(&self, state: &RunState, action: &Action) -> bool {
        let is_judgement = match action {
            Action::Start(execution) => self.progress.program.is_judgement(&execution.node),
            Action::Finish(ending) => matches!(ending, Ending::Succeeded { .. }),
            Action::Cancel { .. } | Action::Checkpoint(_) => false,
        };
        let asks_for_paths =
            matches!(action, Action::Start(it) if self.progress.program.asks_for_critical_paths(&it.node));
        let has_something_to_assess = || {
            !self.progress.project().checks.is_empty()
                || (asks_for_paths && !self.progress.critical_patterns().is_empty())
        };
        // A review that runs beside other work has no fixed tree. A delivery and a success always come alone.
        self.progress.evidence.assessment.is_none()
            && state.active.is_empty()
            && is_judgement
            && has_something_to_assess()
    }

    pub(super) fn assess(&mut self, transition: &mut Transition) -> Next {
        if !self.has_worker {
            return Next::StartWorker { runs_hooks: true };
        }
        if transition.state.needs_hooks {
            self.plan_hooks(&transition.state);
            return self.advance(transition);
        }
        // A server that takes over arrives at the same number, so the worker does the work once.
        let number = self.progress.outcomes;
        self.assessing = Some(number);
        self.is_at_rest = false;
        transition.commands.push(Command::Assess { number, plan: Box::new(self.check_plan()) });
        LISTEN
    }

    pub(super) fn on_assessed(
        &mut self,
        transition: &mut Transition,
        number: usize,
        outcome: Result<Assessment, String>,
    ) -> Option<Next> {
        // After a takeover, the worker may answer twice.
        self.assessing.take_if(|asked| *asked == number)?;
        match outcome {
            Ok(assessment) => self.record_evidence(transition, Event::Assessed(assessment)),
            Err(cause) => return Some(fail(Reason::ChecksFailed.because(cause))),
        }
        None
    }

    pub(super) fn record_evidence(&mut self, transition: &mut Transition, event: Event) {
        self.progress.evidence.apply(&event);
        transition.record(event);
    }
}
