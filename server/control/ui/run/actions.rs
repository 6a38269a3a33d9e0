//! What can be done to a run from its pages, and not through `/api`.

use std::sync::Arc;

use axum::extract::{Path, State};

use crate::error::ServiceError;
use crate::web::{ApiError, AppState, RequestContext};

pub async fn discard(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
) -> Result<(), ApiError> {
    let was_kept = app.runs.discard_workspace(&context.caller, app.runs.find(&run).await?).await?;
    if !was_kept && !app.runs.find(&run).await?.ends_its_chain() {
        let message = "the workspace is in use: the run is live, or has been resumed";
        return Err(ServiceError::Conflict(message.to_owned()).into());
    }
    Ok(())
}

pub async fn delete(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
) -> Result<(), ApiError> {
    Ok(app.runs.delete(&context.caller, app.runs.find(&run).await?).await?)
}
