//! An HTTP refusal, in the one shape whose message the client shows.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use zeroshot_protocol::submission::Refusal;
use zeroshot_protocol::text::plain;

use crate::runs::SubmitError;

const MAX_MESSAGE_BYTES: usize = 1024;

pub struct Problem {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: plain(&message.to_string(), MAX_MESSAGE_BYTES).into_owned() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "request.invalid", message)
    }
}

impl From<SubmitError> for Problem {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::Refused(Refusal::Invalid(_)) => Self::invalid(error),
            SubmitError::Refused(Refusal::Rejected(_)) => {
                Self::new(StatusCode::BAD_REQUEST, "run.rejected", error)
            }
            SubmitError::Conflict(_) => Self::new(StatusCode::CONFLICT, "request.conflict", error),
            SubmitError::Unavailable(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "target.unavailable", error)
            }
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, code, message } = self;
        if status != StatusCode::NOT_FOUND {
            tracing::warn!(code, why = message, "refused a request");
        }
        (status, Json(serde_json::json!({"code": code, "message": message}))).into_response()
    }
}
