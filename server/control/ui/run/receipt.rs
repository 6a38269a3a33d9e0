//! What a run's page says about how its change was verified.

use zeroshot_graph::Binding;
use zeroshot_protocol::checks::{Assessment, CheckResult, Finding};
use zeroshot_protocol::event::{DeliveryState, Event};
use zeroshot_protocol::project::{Check, ProjectFile};
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::submission::Submission;

use super::view::ExecutionView;
use crate::ui::components::{Badge, Status};

/// The events that a receipt is made of.
#[derive(Default)]
pub struct ReceiptEvents {
    admin_project: ProjectFile,
    repository_project: ProjectFile,
    assessment: Option<Assessment>,
    delivery: DeliveryState,
}

pub struct ReceiptView<'a> {
    /// Each check, with its latest result if it has run.
    pub checks: Vec<(Check, Option<&'a CheckResult>)>,
    /// Whether the run has changed nothing, and so needs no check.
    pub is_unchanged: bool,
    /// The rest is empty unless every check has passed on one tree.
    pub findings: &'a [Finding],
    /// Each with its model.
    pub reviews: Vec<(&'a ExecutionView, &'a str)>,
    pub approval: Option<String>,
    pub commit: Option<&'a str>,
}

impl ReceiptEvents {
    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::AdminProjectRead(file) => self.admin_project = file.clone(),
            Event::ProjectRead(file) => self.repository_project = file.clone(),
            Event::Assessed(assessment) => self.assessment = Some(assessment.clone()),
            Event::DeliveryStateSaved(state) => self.delivery = (**state).clone(),
            _ => {}
        }
    }

    /// A step may change the files.
    pub fn note_step(&mut self) {
        self.assessment = None;
    }

    pub fn view<'a>(
        &'a self,
        state: &'a RunState,
        submission: &'a Submission,
        reviews: Vec<&'a ExecutionView>,
    ) -> ReceiptView<'a> {
        let results = self.assessment.as_ref().map_or(&state.checks, |assessment| &assessment.results);
        let mut checks = Vec::new();
        for check in ProjectFile::combine(&self.admin_project, &self.repository_project).checks {
            let result = results.iter().find(|result| result.name == check.name);
            checks.push((check, result));
        }
        let mut view = ReceiptView {
            checks,
            is_unchanged: false,
            findings: &[],
            reviews: Vec::new(),
            approval: None,
            commit: None,
        };
        let Some(assessment) = &self.assessment else { return view };
        view.is_unchanged = assessment.results.is_empty();
        view.findings = &assessment.findings;
        for review in reviews {
            if let Some(Binding::Agent(agent)) = submission.runtime.nodes.get(&review.execution.node) {
                view.reviews.push((review, &agent.model));
            }
        }
        view.approval = self.delivery.approval_of(&assessment.tree).describe(str::to_owned);
        let pushed = self.delivery.pushed.as_ref().filter(|pushed| pushed.reviewed.last() == Some(&assessment.tree));
        view.commit = pushed.map(|pushed| pushed.head.as_str());
        view
    }
}

pub fn badge_of(result: &CheckResult) -> Badge {
    let status = if result.has_passed() { Status::Succeeded } else { Status::Failed };
    status.badge(result.outcome.in_words())
}

pub fn sentence_of(finding: &Finding) -> String {
    finding.describe(|name| format!("“{name}”"))
}
