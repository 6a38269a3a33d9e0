//! Starts a run from a profile's page. All of its secrets are stored connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::json;
use zeroshot_protocol::source::{Remote, Source};
use zeroshot_protocol::submission::RunRequest;

use crate::profiles::submission_of;
use crate::runs::{NewRun, new_run_id, on_blocking_thread};
use crate::store::Profile;
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

#[derive(Deserialize)]
pub struct StartForm {
    title: String,
    repository: String,
    branch: String,
    revision: String,
    /// The key of the connection with the source's credential. It may be empty.
    connection: String,
    input: String,
}

impl StartForm {
    fn source(&self) -> Source {
        let connection = Some(self.connection.trim().to_owned()).filter(|key| !key.is_empty());
        let mut repository = self.repository.trim();
        if let Some(path) = repository.strip_prefix("https://github.com/")
            && connection.is_none()
        {
            repository = path.trim_end_matches('/').trim_end_matches(".git");
        }
        Source {
            repository: repository.to_owned(),
            branch: self.branch.trim().to_owned(),
            revision: self.revision.trim().to_lowercase(),
            remote: repository.contains(':').then(|| Remote { url: repository.to_owned(), connection, forge: None }),
        }
    }

    /// The submission's text, which is what the ledger keeps.
    fn submission(&self, profile: Profile, id: RunId, input: &Value) -> serde_json::Result<String> {
        let fields = BTreeMap::from([
            ("submissionKey".to_owned(), to_raw_value(&id)?),
            ("title".to_owned(), to_raw_value(self.title.trim())?),
            ("initialInput".to_owned(), to_raw_value(input)?),
            ("source".to_owned(), to_raw_value(&self.source())?),
        ]);
        Ok(submission_of(profile, fields)?.to_string())
    }
}

pub async fn start(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(name): Path<String>,
    JsonBody(form): JsonBody<StartForm>,
) -> Result<Json<Value>, ApiError> {
    let profile = super::find(&app, &context, &name).await?;
    let edition = profile.edition;
    let id = new_run_id()?;
    let input: Value = json::parse("input", form.input.trim_start_matches('\u{feff}')).map_err(ApiError::invalid)?;
    let text = form.submission(profile, id, &input).context("cannot read the stored profile")?;
    let request = on_blocking_thread(move || RunRequest::new(Some(id), text, edition)).await?;
    let run = app.runs.submit(NewRun::submitted(request, context.caller, context.origin.to_string())).await?;
    Ok(Json(json!({"page": format!("/ui/runs/{run}")})))
}
