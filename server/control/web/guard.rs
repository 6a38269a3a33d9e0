//! Whoever may submit a run may run code as the server's user. The guard keeps out web pages, and the runs themselves.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use super::peer::Peer;
use super::{ApiError, AppState};
use crate::config::Origin;

/// Adds the [`Origin`] that the client used to the request's extensions, for handlers that return URLs.
pub async fn guard(
    State(app): State<Arc<AppState>>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if let Peer::Refused(why) = peer {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "run_user_rejected", why));
    }
    let rejected = |why| ApiError::new(StatusCode::FORBIDDEN, "origin_rejected", why);
    let origin = origin_of(request.headers(), app.public_origin.as_ref(), app.port).map_err(rejected)?;
    let is_cross_origin = !matches!(header(request.headers(), "sec-fetch-site"), None | Some("same-origin" | "none"));
    if is_cross_origin && !is_page_navigation(&request) {
        return Err(rejected("a page on another site may not use this server".to_owned()));
    }
    // A page can post any other type without a CORS preflight. The OAuth routes take forms, but no cookie.
    let needs_json = request.method() == Method::POST && !request.uri().path().starts_with("/oauth/");
    let media_type = header(request.headers(), "content-type").and_then(|text| text.split(';').next());
    if needs_json && !media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        let message = "the request needs Content-Type: application/json";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "json_required", message));
    }
    request.extensions_mut().insert(origin);
    Ok(next.run(request).await)
}

fn origin_of(headers: &HeaderMap, public: Option<&Origin>, port: u16) -> Result<Origin, String> {
    let host = header(headers, "host").unwrap_or_default();
    let loopback = Origin::parse(&format!("http://{host}")).filter(Origin::is_loopback);
    // Some proxies put their upstream's loopback address in `Host`, so only these headers tell them from a tunnel.
    let is_proxied = ["forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"]
        .iter()
        .any(|name| headers.contains_key(*name));
    let origin = match (public, loopback) {
        (Some(public), loopback) if public.has_host(host) || loopback.is_some() && is_proxied => public.clone(),
        (_, Some(loopback)) => loopback,
        (Some(public), None) => {
            return Err(format!("this server's address is {public} (--public-origin), not {host}"));
        }
        (None, None) => {
            let port = host.rsplit_once(':').and_then(|(_, port)| port.parse().ok()).unwrap_or(port);
            return Err(format!(
                "this server's address is http://127.0.0.1:{port}, on its own machine or through an SSH tunnel; to \
                 serve {host}, put a TLS proxy in front and set --public-origin"
            ));
        }
    };
    if let Some(page) = header(headers, "origin")
        && Origin::parse(page).is_none_or(|page| page != origin && Some(&page) != public)
    {
        return Err(format!(
            "a page at {page} may not use this server, whose origin is {origin} (see --public-origin)"
        ));
    }
    Ok(origin)
}

/// People share links to runs. Opening a page changes nothing, and the site that had the link cannot read it.
fn is_page_navigation(request: &Request) -> bool {
    let is_page = matches!(request.uri().path().split('/').nth(1), Some("" | "ui"));
    is_page && request.method().is_safe() && header(request.headers(), "sec-fetch-dest") == Some("document")
}

/// A header that is not text counts as present and wrong.
fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn socket_for(headers: &[(&'static str, &str)]) -> Result<String, String> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        origin_of(&headers, Some(&"https://target.test".parse().unwrap()), 9).map(|origin| origin.socket_url("/"))
    }

    #[test]
    fn addresses_follow_the_way_that_the_client_came() {
        assert_eq!(socket_for(&[("host", "127.0.0.1:9")]).unwrap(), "ws://127.0.0.1:9/");
        assert_eq!(socket_for(&[("host", "[::1]:9"), ("origin", "http://[::1]:9")]).unwrap(), "ws://[::1]:9/");
        assert_eq!(socket_for(&[("host", "Target.test:443")]).unwrap(), "wss://target.test/");
        assert_eq!(
            socket_for(&[("host", "127.0.0.1:9"), ("x-forwarded-proto", "https")]).unwrap(),
            "wss://target.test/"
        );
    }

    #[test]
    fn refuses_names_that_only_look_like_ours() {
        for host in ["", "127.0.0.1.other.test", "other.test@127.0.0.1", "127.0.0.1/x", "target.test:8443"] {
            assert!(socket_for(&[("host", host)]).is_err(), "{host}");
        }
        for page in ["null", "http://127.0.0.1:3000", "http://target.test"] {
            assert!(socket_for(&[("host", "127.0.0.1:9"), ("origin", page)]).is_err(), "{page}");
        }
    }
}
