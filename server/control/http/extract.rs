//! What handlers take from a request. Each is refused in our own way.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::json;

use super::access::unauthorized;
use super::{Origin, Problem, Site};
use crate::team::Caller;

const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_OPEN_BODY_BYTES: usize = 16 << 10;

/// Who has come, and by which address.
pub struct Visit {
    pub origin: Origin,
    pub caller: Caller,
    pub dialect: Dialect,
}

impl FromRequestParts<Arc<Site>> for Visit {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Result<Self, Problem> {
        let known = parts.extensions.get().cloned().zip(parts.extensions.get().cloned());
        let (origin, caller) = known.ok_or_else(|| unauthorized("this route is not open"))?;
        Ok(Self { origin, caller, dialect: site.clients.rule_for(&parts.headers).dialect })
    }
}

/// The query string.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Query::try_from_uri(&parts.uri).map(|Query(params)| Self(params)).map_err(Problem::invalid)
    }
}

/// The body, as JSON.
pub struct Posted<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Posted<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        json::parse("request", &text_of(request.into_body()).await?).map(Self).map_err(Problem::invalid)
    }
}

pub async fn text_of(body: Body) -> Result<String, Problem> {
    let announced = body.size_hint().lower();
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while announced.max(bytes.len() as u64) <= MAX_BODY_BYTES as u64 {
        let Some(chunk) = chunks.next().await else {
            let text = String::from_utf8(bytes)
                .map_err(|error| Problem::invalid(format!("the body is not UTF-8: {error}")))?;
            return Ok(text.trim_start_matches('\u{feff}').to_owned());
        };
        bytes.extend_from_slice(&chunk.map_err(Problem::invalid)?);
    }
    // A client that is cut off while it is still sending never reads the refusal.
    tokio::spawn(tokio::time::timeout(Duration::from_secs(5), async move {
        while let Some(Ok(_)) = chunks.next().await {}
    }));
    let message = format!("the request is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
    Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "request.too_large", message))
}

/// For routes that anyone can reach.
pub async fn only_short(request: Request) -> Result<Request, Problem> {
    let (parts, body) = request.into_parts();
    let bytes = axum::body::to_bytes(body, MAX_OPEN_BODY_BYTES).await.map_err(Problem::invalid)?;
    Ok(Request::from_parts(parts, bytes.into()))
}
