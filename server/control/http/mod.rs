//! The routes. All but the static files lie behind the [`guard`], WebSocket upgrades included.

mod downloads;
mod guard;
mod history;
mod origin;
mod peer;
mod problem;
mod socket;
mod tasks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::TaskTracker;
use tower_http::set_header::SetResponseHeaderLayer;
use tower_http::timeout::TimeoutLayer;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::json;

pub use self::downloads::attachment;
pub use self::origin::Origin;
use self::peer::{Peer, PeerListener};
pub use self::problem::Problem;
pub use self::socket::{MISSED_PINGS, Upgrade, WebSocket};
use crate::runs::Runs;
use crate::{rpc, ui};

const RUN_PATH: &str = "/native-v2/run";
const SESSION_PATH: &str = "/native-v2/oecp-session";
const TASK_PATH: &str = "/native-v2/tasks/resolve";
const SOCKET_PATH: &str = "/native-v2/oecp";

const MAX_BODY_BYTES: usize = 4 << 20;
/// The client has given up by then.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Site {
    pub runs: Arc<Runs>,
    pub port: u16,
    pub public_origin: Option<Origin>,
    pub ping_interval: Duration,
    pub started_at: i64,
    pub sockets: TaskTracker,
    /// The operator's proxy and certificates.
    pub network: BTreeMap<String, String>,
}

pub fn serve(listener: TcpListener, site: Site) -> anyhow::Result<impl Future<Output = std::io::Result<()>>> {
    let listener = PeerListener::new(listener, site.runs.facilities.placement.clone())?;
    let site = Arc::new(site);
    let always = |name, value| SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value));
    let routes = Router::new()
        .route("/", get(Redirect::temporary("/ui/")))
        .route("/healthz", get("ok\n"))
        .route("/.well-known/zeroshot-native-v2", get(discovery))
        .route(RUN_PATH, post(submit))
        .route(SESSION_PATH, post(session))
        .route(TASK_PATH, post(tasks::resolve))
        .route(SOCKET_PATH, get(rpc_socket))
        .merge(history::routes())
        .layer(TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, REQUEST_TIMEOUT))
        // These take as long as a workspace is large.
        .route("/api/runs/{run}/changes.patch", get(downloads::patch))
        .route("/api/runs/{run}/workspace.tar.gz", get(downloads::workspace))
        .merge(ui::pages())
        .fallback(not_found)
        .method_not_allowed_fallback(not_found)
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
    Ok(axum::serve(listener, routes.into_make_service_with_connect_info::<Peer>()).into_future())
}

async fn discovery(Extension(origin): Extension<Origin>) -> Json<Value> {
    Json(json!({
        "kind": "zeroshot.native-v2-target/v2",
        "authentication": "none",
        "audience": "controller",
        "runPath": RUN_PATH,
        "sessionPath": SESSION_PATH,
        "oecpPath": SOCKET_PATH,
        "extensions": {
            "comment_delivery": {"kind": "openengine.comment-delivery/v1"},
            "task_resolution": {"kind": "openengine.task-resolution/v1", "resolve": TASK_PATH},
            "git_transport": {"kind": "openengine.git-transport/v1"},
            "node_runtime_lanes": {"kind": "openengine.node-runtime-lanes/v1"},
            "run_history": history::extension(&origin),
            "workspace_checkpoints": {"kind": "openengine.workspace-checkpoints/v1"},
            "workspace_recovery": {"kind": "openengine.workspace-recovery/v1"},
        },
    }))
}

async fn submit(
    State(site): State<Arc<Site>>,
    Extension(origin): Extension<Origin>,
    body: Body,
) -> Result<Json<Value>, Problem> {
    let run = site.runs.submit(text_of(body).await?, origin.to_string()).await?;
    Ok(Json(json!({"runId": run})))
}

async fn session(Extension(origin): Extension<Origin>, body: Body) -> Result<Json<Value>, Problem> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, expecting = "an object")]
    struct Session {
        #[serde(rename = "runId")]
        _run: Option<RunId>,
    }
    json::parse::<Session>("request", &text_of(body).await?).map_err(Problem::invalid)?;
    Ok(Json(json!({"endpoint": origin.socket_url(SOCKET_PATH)})))
}

async fn rpc_socket(State(site): State<Arc<Site>>, Extension(origin): Extension<Origin>, upgrade: Upgrade) -> Response {
    upgrade.then(move |socket| rpc::serve(socket, site.runs.clone(), origin.to_string(), site.ping_interval))
}

async fn not_found(method: Method, uri: Uri) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "request.not_found", format!("there is no route {method} {}", uri.path()))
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
