//! The routes. All but the static files lie behind the [`guard`], WebSocket upgrades included. In team mode, all but a
//! few also need a credential, and so does any address that is no route.

mod access;
mod body;
mod client_address;
mod clients;
mod cookies;
mod discovery;
mod downloads;
mod extract;
mod guard;
mod history;
mod hosted;
mod origin;
mod peer;
mod problem;
mod sock_diag;
mod socket;
mod tasks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::TaskTracker;
use tower_http::set_header::SetResponseHeaderLayer;
use tower_http::timeout::TimeoutLayer;
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::ids::RunId;

use self::access::SocketRun;
pub use self::client_address::ClientAddress;
pub use self::clients::Clients;
pub use self::cookies::Cookie;
pub use self::downloads::attachment;
pub use self::extract::{Params, Posted, Visit, text_of};
pub use self::hosted::run_profile;
pub use self::origin::Origin;
use self::peer::PeerListener;
pub use self::problem::Problem;
pub use self::socket::{MISSED_PINGS, Upgrade, WebSocket};
use crate::denial::Denial;
use crate::rpc::Session;
use crate::runs::Runs;
use crate::team::{Caller, Kind, Team};
use crate::{rpc, ui};

const RUN_PATH: &str = "/native-v2/run";
const SESSION_PATH: &str = "/native-v2/oecp-session";
const TASK_PATH: &str = "/native-v2/tasks/resolve";
const SOCKET_PATH: &str = "/native-v2/oecp";

/// The client has given up by then.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const DATABASE_PATIENCE: Duration = Duration::from_secs(8);
const MAX_HEAD_BYTES: usize = 64 << 10;

pub struct Site {
    pub runs: Arc<Runs>,
    pub port: u16,
    pub public_origin: Option<Origin>,
    pub ping_interval: Duration,
    pub started_at: i64,
    pub clients: Clients,
    pub sockets: TaskTracker,
    /// The operator's proxy and certificates.
    pub network: BTreeMap<String, String>,
}

impl Site {
    pub fn team(&self) -> Result<&Team, Denial> {
        self.runs.facilities.team.as_ref().ok_or_else(|| Denial::NotFound("this server is not in team mode".to_owned()))
    }

    async fn receipt(&self, dialect: Dialect, run: RunId) -> Result<Json<Value>, Problem> {
        let mut receipt = json!({"runId": run});
        if dialect.has_parts() {
            receipt["currentPartId"] = json!(self.runs.last_attempt(run).await?.attempt.id());
        }
        Ok(Json(receipt))
    }
}

pub fn serve(listener: TcpListener, site: Site) -> anyhow::Result<impl Future<Output = ()>> {
    let is_for_loopback = site.team().is_err() && site.public_origin.is_none();
    let listener = PeerListener::new(listener, site.runs.facilities.placement.clone(), is_for_loopback)?;
    let site = Arc::new(site);
    let always = |name, value| SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value));
    let in_time = TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, REQUEST_TIMEOUT);
    let (mut open, mut closed) = (Router::new(), Router::new());
    if site.team().is_ok() {
        open = hosted::open_routes()
            .merge(ui::open_team_pages())
            .layer(middleware::from_fn_with_state(body::MAX_OPEN_BYTES, body::take_in));
        closed = hosted::routes().merge(ui::team_pages());
    }
    let open = open.route("/.well-known/zeroshot-native-v2", get(discovery::document)).layer(in_time);
    let routes = Router::new()
        .route("/", get(Redirect::temporary("/ui/")))
        .route(RUN_PATH, post(submit))
        .route(SESSION_PATH, post(session))
        .route(TASK_PATH, post(tasks::resolve))
        .route(SOCKET_PATH, get(rpc_socket))
        .route("/native-v2/oecp/{dialect}", get(rpc_socket))
        .route("/metrics", get(metrics).with_state(site.runs.clone()))
        .merge(history::routes())
        .layer(in_time)
        // Some of these take as long as a workspace is large.
        .route("/api/runs/{run}/changes.patch", get(downloads::patch))
        .route("/api/runs/{run}/workspace.tar.gz", get(downloads::workspace))
        .merge(ui::pages())
        .merge(closed)
        .fallback(not_found)
        .method_not_allowed_fallback(not_found)
        .layer(middleware::from_fn_with_state(body::MAX_BYTES, body::take_in))
        .layer(middleware::from_fn_with_state(site.clone(), access::authenticate))
        .merge(open.method_not_allowed_fallback(not_found))
        .layer(middleware::from_fn_with_state(site.clone(), await_database))
        // To restart the server would not bring its database back.
        .merge(Router::new().route("/healthz", get("ok\n")).method_not_allowed_fallback(not_found))
        .layer(always(HeaderName::from_static("cross-origin-opener-policy"), "same-origin"))
        .layer(middleware::from_fn_with_state(site.clone(), guard::guard))
        .layer(middleware::from_fn(ui::explain))
        // Even the page that tells of a wrong host needs them.
        .merge(ui::assets())
        .layer(SetResponseHeaderLayer::if_not_present(header::CACHE_CONTROL, HeaderValue::from_static("no-store")))
        .layer(always(header::REFERRER_POLICY, "same-origin"))
        .layer(always(header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .layer(always(header::CONTENT_SECURITY_POLICY, ui::CONTENT_POLICY))
        .with_state(site);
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
        let (routes, http) = (TowerToHyperService::new(routes.clone()), http.clone());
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

/// A socket that is open waits for as long as it takes. A new request is told the cause before its client gives up.
async fn await_database(State(site): State<Arc<Site>>, request: Request, next: Next) -> Result<Response, Problem> {
    site.runs.ledger.reach(DATABASE_PATIENCE).await?;
    tokio::select! {
        response = next.run(request) => Ok(response),
        error = site.runs.ledger.long_outage(DATABASE_PATIENCE) => Err(error.into()),
    }
}

/// For a scraper, which should have no credential that could start a run.
pub fn serve_metrics(listener: TcpListener, runs: Arc<Runs>) -> anyhow::Result<impl Future<Output = ()>> {
    let listener = PeerListener::new(listener, runs.facilities.placement.clone(), false)?;
    Ok(accept(listener, Router::new().route("/metrics", get(metrics)).with_state(runs)))
}

async fn metrics(State(runs): State<Arc<Runs>>) -> Result<impl IntoResponse, Problem> {
    let text = runs.metrics.text(&runs.ledger, &runs.facilities).await?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

async fn submit(State(site): State<Arc<Site>>, visit: Visit, body: Body) -> Result<Json<Value>, Problem> {
    let (Visit { origin, caller, dialect }, text) = (visit, text_of(body).await?);
    site.receipt(dialect, site.runs.submit(caller, text, origin.to_string(), dialect.edition()).await?).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
struct SessionRequest {
    run_id: Option<RunId>,
    /// A token is for all of a run's parts.
    #[serde(rename = "partId")]
    _part_id: Option<RunId>,
}

/// A WebSocket's upgrade has no `User-Agent`, so its path tells the dialect.
async fn session(
    State(site): State<Arc<Site>>,
    Visit { origin, caller, dialect }: Visit,
    Posted(request): Posted<SessionRequest>,
) -> Result<Json<Value>, Problem> {
    let path =
        if dialect == Dialect::A10 { SOCKET_PATH.to_owned() } else { format!("{SOCKET_PATH}/{}", dialect.name()) };
    let mut answer = json!({"endpoint": origin.socket_url(&path)});
    if let Caller::Known(holder) = &caller {
        let run = request.run_id.map(String::from).unwrap_or_default();
        answer["bearerToken"] = site.team()?.derive(Kind::Socket, holder, &run).into();
    }
    Ok(Json(answer))
}

async fn rpc_socket(
    State(site): State<Arc<Site>>,
    Visit { origin, caller, .. }: Visit,
    name: Option<Path<String>>,
    bound: Option<Extension<SocketRun>>,
    upgrade: Upgrade,
) -> Result<Response, Problem> {
    let dialect = name.map_or(Some(Dialect::A10), |name| Dialect::named(&name));
    let dialect = dialect.ok_or_else(|| Denial::NotFound("there is no such dialect".to_owned()))?;
    let only_run = bound.map(|Extension(SocketRun(run))| run);
    let session = Session::new(site.runs.clone(), Visit { origin, caller, dialect }, only_run);
    Ok(upgrade.then(move |socket| rpc::serve(socket, session, site.ping_interval)))
}

async fn not_found(method: Method, uri: Uri) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "request.not_found", format!("there is no route {method} {}", uri.path()))
}
