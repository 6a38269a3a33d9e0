//! An HTTP error, in the only format from which the client shows the message.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};
use zeroshot_protocol::submission::InvalidSubmission;
use zeroshot_protocol::text::plain;

use crate::error::ServiceError;

const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    pub details: Option<Box<Value>>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: plain(&message.to_string(), MAX_MESSAGE_BYTES).into_owned(), details: None }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "request.invalid", message)
    }

    pub fn unauthorized(message: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    }
}

impl From<ServiceError> for ApiError {
    fn from(error: ServiceError) -> Self {
        let (status, code) = match error {
            ServiceError::Refused(InvalidSubmission::Invalid(_)) => return Self::invalid(error),
            ServiceError::Refused(InvalidSubmission::Rejected(_) | InvalidSubmission::Connections(_)) => {
                (StatusCode::BAD_REQUEST, "run.rejected")
            }
            ServiceError::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden"),
            ServiceError::NoConnection(_) => (StatusCode::BAD_REQUEST, "connection_unavailable"),
            ServiceError::NeedsToken { host, message } => {
                let details = Some(Box::new(json!({"host": host})));
                return Self { details, ..ServiceError::NoConnection(message).into() };
            }
            ServiceError::TooMany(_) => (StatusCode::TOO_MANY_REQUESTS, "rate_limited"),
            ServiceError::NotFound(_) => (StatusCode::NOT_FOUND, "request.not_found"),
            ServiceError::Conflict(_) | ServiceError::IdInUse(_) => (StatusCode::CONFLICT, "request.conflict"),
            ServiceError::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "target.unavailable"),
        };
        Self::new(status, code, error)
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        ServiceError::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self { status, code, message, details } = &self;
        if *status != StatusCode::NOT_FOUND {
            tracing::warn!(code, why = message, "refused a request");
        }
        let mut body = json!({"code": code, "message": message});
        if let Some(details) = details {
            body["details"] = json!(details);
        }
        // For a browser, a layer of the router turns the extension into an error page.
        (*status, Extension(self), Json(body)).into_response()
    }
}
