//! The triggers, with their caps and their last polls.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;

use super::components::Timestamp;
use super::{Page, render};
use crate::intake::triggers::{
    DEFAULT_DOLLARS_PER_DAY, DEFAULT_DOLLARS_PER_RUN, DEFAULT_RUNS_PER_DAY, DEFAULT_WORKFLOW, Trigger,
};
use crate::intake::workflows::{Delivery, Workflow};
use crate::web::{AppState, RequestContext};

#[derive(Template)]
#[template(path = "triggers.html")]
struct TriggersPage {
    context: RequestContext,
    triggers: Vec<Trigger>,
}

impl TriggersPage {
    fn last_poll(&self, trigger: &Trigger) -> Option<Timestamp> {
        trigger.stored.polled_at.map(Timestamp)
    }

    fn last_error<'a>(&self, trigger: &'a Trigger) -> Option<(Timestamp, &'a str)> {
        trigger.stored.error.as_ref().map(|(at, message)| (Timestamp(*at), message.as_str()))
    }

    fn result_of(&self, trigger: &Trigger) -> &'static str {
        match trigger.settings.delivery {
            Delivery::None => "delivers nothing",
            Delivery::Push => "pushes a branch",
            Delivery::Pr => "opens a pull request",
            Delivery::Merge => "merges its pull request",
        }
    }
}

/// Members may look, since they see these runs too.
pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    render(TriggersPage { context, triggers: app.triggers.list().await? })
}
