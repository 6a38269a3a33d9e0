//! Extractors that reject a request with an [`ApiError`].

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::json;

use super::{ApiError, AppState};
use crate::config::Origin;
use crate::team::Caller;

/// Who is calling, at which address of the server, and in which dialect.
pub struct RequestContext {
    pub origin: Origin,
    pub caller: Caller,
    pub dialect: Dialect,
}

impl FromRequestParts<Arc<AppState>> for RequestContext {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<AppState>) -> Result<Self, ApiError> {
        let (Some(origin), Some(caller)) = (parts.extensions.get().cloned(), parts.extensions.get().cloned()) else {
            return Err(ApiError::unauthorized("this route is not open"));
        };
        Ok(Self { origin, caller, dialect: app.clients.rule_for(&parts.headers).dialect })
    }
}

/// The query string.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Query::try_from_uri(&parts.uri).map(|Query(params)| Self(params)).map_err(ApiError::invalid)
    }
}

/// The value of a route's only parameter. Any other is an error, so that a mistyped name is not silently ignored.
pub fn only_param(query: Option<String>, wanted: &str) -> Result<Option<String>, String> {
    let mut found = None;
    for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        if name != wanted {
            return Err(format!("there is no parameter {name}, only {wanted}"));
        }
        found = Some(value.into_owned());
    }
    Ok(found)
}

/// The body, as JSON. No body at all counts as `{}`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let text = text_of(request.into_body()).await?;
        json::parse("request", if text.is_empty() { "{}" } else { &text }).map(Self).map_err(ApiError::invalid)
    }
}

/// Needs no limit of its own, since [`super::body::buffer`] has already read the body.
pub async fn text_of(body: Body) -> Result<String, ApiError> {
    let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(ApiError::invalid)?;
    let text = str::from_utf8(&bytes).map_err(|error| ApiError::invalid(format!("the body is not UTF-8: {error}")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
