//! An HTTP refusal, in the one shape whose message the client shows.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use zeroshot_protocol::submission::Refusal;
use zeroshot_protocol::text::plain;

use crate::runs::Denial;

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

impl From<Denial> for Problem {
    fn from(denial: Denial) -> Self {
        let (status, code) = match denial {
            Denial::Refused(Refusal::Invalid(_)) => return Self::invalid(denial),
            Denial::Refused(Refusal::Rejected(_) | Refusal::Connections(_)) => {
                (StatusCode::BAD_REQUEST, "run.rejected")
            }
            Denial::NotFound(_) => (StatusCode::NOT_FOUND, "request.not_found"),
            Denial::Conflict(_) | Denial::IdInUse(_) => (StatusCode::CONFLICT, "request.conflict"),
            Denial::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "target.unavailable"),
        };
        Self::new(status, code, denial)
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
