//! The routes. All but the static files are behind the [`guard`], WebSocket upgrades included. In team mode, all but a
//! few also need a credential, and so does any unknown path.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tower_http::set_header::SetResponseHeaderLayer;
use tower_http::timeout::TimeoutLayer;

use crate::api::{RUN_PATH, SESSION_PATH, TASK_PATH, discovery, history, hosted, rest, session, submit, tasks};
use crate::runs::Runs;
use crate::ui;
use crate::web::peer::PeerListener;
use crate::web::{ApiError, AppState, ClientAddress, SOCKET_PATH, access, body, guard};

/// The client has given up by then.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const DATABASE_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_HEAD_BYTES: usize = 64 << 10;

pub fn serve(listener: TcpListener, app: AppState) -> anyhow::Result<impl Future<Output = ()>> {
    let is_for_loopback = app.team().is_err() && app.public_origin.is_none();
    let listener = PeerListener::new(listener, app.runs.services.placement.clone(), is_for_loopback)?;
    let app = Arc::new(app);
    let always = |name, value| SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value));
    let request_timeout = TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, REQUEST_TIMEOUT);
    let mut public = Router::new();
    let mut authenticated = Router::new();
    if app.team().is_ok() {
        public = hosted::public_routes()
            .merge(ui::public_team_pages())
            .layer(middleware::from_fn_with_state(body::MAX_PUBLIC_BYTES, body::buffer));
        authenticated = hosted::routes().merge(ui::team_pages());
    }
    let public = public.route("/.well-known/zeroshot-native-v2", get(discovery::document)).layer(request_timeout);
    let routes = Router::new()
        .route("/", get(Redirect::temporary("/ui/")))
        .route(RUN_PATH, post(submit::submit))
        .route(SESSION_PATH, post(session::create))
        .route(TASK_PATH, post(tasks::resolve))
        .route(SOCKET_PATH, get(session::socket))
        .route("/native-v2/oecp/{dialect}", get(session::socket))
        .route("/metrics", get(metrics).with_state(app.runs.clone()))
        .merge(history::routes())
        .layer(request_timeout)
        // These have no timeout, since the time for some of them grows with the size of a workspace.
        .merge(rest::routes())
        .merge(ui::pages())
        .merge(authenticated)
        .fallback(not_found)
        .method_not_allowed_fallback(not_found)
        .layer(middleware::from_fn_with_state(body::MAX_BYTES, body::buffer))
        .layer(middleware::from_fn_with_state(app.clone(), access::authenticate))
        .merge(public.method_not_allowed_fallback(not_found))
        .layer(middleware::from_fn_with_state(app.clone(), await_database))
        // The health check ignores the database, since restarting the server would not bring that back.
        .merge(Router::new().route("/healthz", get("ok\n")).method_not_allowed_fallback(not_found))
        .layer(always(HeaderName::from_static("cross-origin-opener-policy"), "same-origin"))
        .layer(middleware::from_fn_with_state(app.clone(), guard::guard))
        .layer(middleware::from_fn(ui::error_pages))
        // The static files are outside the guard, since its error page needs them.
        .merge(ui::assets())
        .layer(SetResponseHeaderLayer::if_not_present(header::CACHE_CONTROL, HeaderValue::from_static("no-store")))
        .layer(always(header::REFERRER_POLICY, "same-origin"))
        .layer(always(header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .layer(always(header::CONTENT_SECURITY_POLICY, ui::CONTENT_POLICY))
        .with_state(app);
    Ok(accept(listener, routes))
}

/// `axum::serve` would wait for the rest of a request's head for ever.
async fn accept(mut listener: PeerListener, routes: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    loop {
        let (stream, peer) = listener.accept().await;
        // Only a connection that has ended already has no address.
        let Ok(address) = stream.peer_addr() else { continue };
        let routes = TowerToHyperService::new(routes.clone());
        let http = http.clone();
        tokio::spawn(async move {
            let service = service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer.clone());
                let client = ClientAddress::of(address.ip(), request.headers());
                request.extensions_mut().insert(client);
                routes.call(request)
            });
            http.serve_connection(TokioIo::new(stream), service).with_upgrades().await
        });
    }
}

/// While the database is unreachable, fails a request with the cause before its client times out. Open sockets wait.
async fn await_database(State(app): State<Arc<AppState>>, request: Request, next: Next) -> Result<Response, ApiError> {
    app.runs.ledger.reach(DATABASE_TIMEOUT).await?;
    tokio::select! {
        response = next.run(request) => Ok(response),
        error = app.runs.ledger.long_outage(DATABASE_TIMEOUT) => Err(error.into()),
    }
}

/// For a scraper, which should have no credential that could start a run.
pub fn serve_metrics(listener: TcpListener, runs: Arc<Runs>) -> anyhow::Result<impl Future<Output = ()>> {
    let listener = PeerListener::new(listener, runs.services.placement.clone(), false)?;
    Ok(accept(listener, Router::new().route("/metrics", get(metrics)).with_state(runs)))
}

async fn metrics(State(runs): State<Arc<Runs>>) -> Result<impl IntoResponse, ApiError> {
    let text = runs.metrics.text(&runs.ledger, &runs.services.storage).await?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

async fn not_found(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "request.not_found", format!("there is no route {method} {}", uri.path()))
}
