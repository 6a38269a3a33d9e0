//! In team mode, nothing behind this is reached without a credential, and no stream outlasts one.

use std::path::Path;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, stream};

use super::{ApiError, AppState, Cookie, SOCKET_PATH};
use crate::team::{Caller, Kind};

/// The run that a socket's token is for, or an empty text. A direct target's sockets have none.
#[derive(Clone)]
pub struct SocketRun(pub String);

/// Passes on the [`Caller`].
pub async fn authenticate(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let Ok(team) = app.team() else {
        request.extensions_mut().insert(Caller::Anyone);
        return Ok(next.run(request).await);
    };
    let is_socket = Path::new(request.uri().path()).starts_with(SOCKET_PATH);
    let cookie = request.extensions().get().and_then(|origin| Cookie::Session.read(request.headers(), origin));
    let (secret, kinds) = match (bearer_in(request.headers()), cookie) {
        (Some(secret), _) if is_socket => (secret, &[Kind::Socket][..]),
        (Some(secret), _) => (secret, &[Kind::Key, Kind::Access][..]),
        (None, Some(secret)) if !is_socket => (secret, &[Kind::Cookie][..]),
        (None, _) => return Err(unauthorized("this server needs a login, or an API key in ZEROSHOT_API_KEY")),
    };
    let found = team.identify(secret, kinds).await?;
    let (principal, subject) =
        found.ok_or_else(|| unauthorized("the key or login is unknown, has expired, or was revoked"))?;
    let run = SocketRun(subject.to_owned());
    request.extensions_mut().insert(run);
    request.extensions_mut().insert(Caller::Known(principal.clone()));

    let response = next.run(request).await;
    if response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    // It breaks off, so that half an archive is not taken for a whole one.
    let dismissal = Box::pin(team.revoked(principal));
    Ok(response.map(|body| {
        Body::from_stream(stream::unfold((body.into_data_stream(), dismissal), async |(mut chunks, mut dismissal)| {
            let chunk = tokio::select! {
                () = &mut dismissal => Err(axum::Error::new("the credential was revoked")),
                chunk = chunks.next() => chunk?,
            };
            Some((chunk, (chunks, dismissal)))
        }))
    }))
}

pub fn unauthorized(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
}

fn bearer_in(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}
