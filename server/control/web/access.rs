//! Authentication. In team mode a request needs a credential, and a streamed response ends if that is revoked.

use std::path::Path;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, stream};

use super::{ApiError, AppState, Cookie, SOCKET_PATH};
use crate::team::{Caller, Kind};

/// The run that a socket's token is for, or an empty string. A direct target's sockets have no token.
#[derive(Clone)]
pub struct SocketRun(pub String);

/// Adds the [`Caller`] to the request's extensions.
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
    let (secret, kinds) = match (bearer_token(request.headers()), cookie) {
        (Some(secret), _) if is_socket => (secret, &[Kind::Socket][..]),
        (Some(secret), _) => (secret, &[Kind::Key, Kind::Access][..]),
        (None, Some(secret)) if !is_socket => (secret, &[Kind::Cookie][..]),
        (None, _) => {
            return Err(ApiError::unauthorized("this server needs a login, or an API key in ZEROSHOT_API_KEY"));
        }
    };
    let found = team.identify(secret, kinds).await?;
    let (principal, subject) =
        found.ok_or_else(|| ApiError::unauthorized("the key or login is unknown, has expired, or was revoked"))?;
    let run = SocketRun(subject.to_owned());
    request.extensions_mut().insert(run);
    request.extensions_mut().insert(Caller::Known(principal.clone()));

    let response = next.run(request).await;
    if response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    // The stream ends with an error, so that a client does not take half an archive for a whole one.
    let revoked = Box::pin(team.revoked(principal));
    Ok(response.map(|body| {
        Body::from_stream(stream::unfold((body.into_data_stream(), revoked), async |(mut chunks, mut revoked)| {
            let chunk = tokio::select! {
                () = &mut revoked => Err(axum::Error::new("the credential was revoked")),
                chunk = chunks.next() => chunk?,
            };
            Some((chunk, (chunks, revoked)))
        }))
    }))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}
