//! What the forms of a run's pages need to know.

use zeroshot_graph::{Name, Type};
use zeroshot_protocol::hold::Question;
use zeroshot_protocol::intervention::Occasion;
use zeroshot_protocol::secrets::Declared;
use zeroshot_protocol::submission::Submission;

use crate::store::StoredRun;
use crate::web::{AppState, RequestContext};

/// One field of a question's output.
pub struct AnswerField<'a> {
    pub name: &'a Name,
    pub ty: &'a Type,
    pub is_required: bool,
}

pub fn answer_fields(question: &Question) -> Vec<AnswerField<'_>> {
    question
        .output
        .fields()
        .map(|(name, field)| AnswerField { name, ty: &field.ty, is_required: field.required })
        .collect()
}

/// The values for which a resume or a follow-up must ask. Only the run's owner can bring any.
pub async fn missing_connections(
    app: &AppState,
    context: &RequestContext,
    run: &StoredRun,
    submission: &Submission,
) -> anyhow::Result<Declared> {
    let owner = run.attempt.owner.as_ref();
    if run.state.result.is_none() || context.caller.owner() != owner {
        return Ok(Declared::new());
    }
    app.runs.services.connections.missing(owner, zeroshot_agents::needed_connections(submission)).await
}

pub fn occasion_name(occasion: &Occasion) -> &'static str {
    match occasion {
        Occasion::Steering => "Message",
        Occasion::Objection => "Objection",
        Occasion::FollowUp | Occasion::FollowUpAfterMerge | Occasion::FollowUpAfterClose => "Follow-up",
    }
}
