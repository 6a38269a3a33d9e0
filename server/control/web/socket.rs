//! Turns a request into a WebSocket. axum's own cannot send a message in fragments, which the client needs.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_util::io::{InspectReader, InspectWriter};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{ApiError, AppState};
use crate::team::Caller;

/// A peer that is silent for this many intervals is dropped.
pub const MISSED_PINGS: u32 = 15;
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const UNCOUNTED_BYTES: usize = 32 << 10;

/// Bounds the memory for long incoming messages on all sockets together. A socket keeps its buffer until it closes, and
/// so keeps its permits too.
static MEMORY_BUDGET: Semaphore = Semaphore::const_new(32 << 20);

type Observer = Box<dyn FnMut(&[u8]) + Send>;
pub type WebSocket = WebSocketStream<InspectReader<InspectWriter<TokioIo<Upgraded>, Observer>, Observer>>;

pub struct Upgrade {
    response: Response,
    connection: OnUpgrade,
    sockets: TaskTracker,
    /// Completes when the caller's credential is no longer valid.
    revoked: BoxFuture<'static, ()>,
}

impl FromRequest<Arc<AppState>> for Upgrade {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, app: &Arc<AppState>) -> Result<Self, ApiError> {
        let response = create_response_with_body(&request, Body::empty).map_err(ApiError::invalid)?;
        let revoked = match request.extensions().get().and_then(Caller::principal) {
            Some(principal) => app.team()?.revoked(principal.clone()).boxed(),
            None => std::future::pending().boxed(),
        };
        Ok(Self { response, connection: hyper::upgrade::on(&mut request), sockets: app.sockets.clone(), revoked })
    }
}

impl Upgrade {
    pub fn then<F: Future<Output = ()> + Send>(self, serve: impl FnOnce(WebSocket) -> F + Send + 'static) -> Response {
        let limit = Some(MAX_MESSAGE_BYTES);
        let config = WebSocketConfig::default().read_buffer_size(4 << 10).max_message_size(limit).max_frame_size(limit);
        self.sockets.spawn(async move {
            if let Ok(connection) = self.connection.await {
                let (reads, writes, overflow) = meter();
                let connection = InspectReader::new(InspectWriter::new(TokioIo::new(connection), writes), reads);
                let socket = WebSocket::from_raw_socket(connection, Role::Server, Some(config)).await;
                tokio::select! {
                    () = serve(socket) => {}
                    () = self.revoked => {}
                    () = overflow.cancelled() => {}
                }
            }
        });
        self.response
    }
}

/// Takes permits for the bytes that a socket has received since it last sent any. Returns the observers of reads and
/// of writes, and a token that is cancelled when the budget is exhausted.
fn meter() -> (Observer, Observer, CancellationToken) {
    let unanswered = Arc::new(AtomicUsize::new(0));
    let writes: Observer = Box::new({
        let unanswered = unanswered.clone();
        move |_| unanswered.store(0, Relaxed)
    });
    let overflow = CancellationToken::new();
    let on_overflow = overflow.clone();
    let mut permits = MEMORY_BUDGET.try_acquire_many(0).ok();
    let reads = move |bytes: &[u8]| {
        let Some(permits) = &mut permits else { return };
        // A buffer holds a message and a frame at most.
        let needed = (unanswered.fetch_add(bytes.len(), Relaxed) + bytes.len()).min(2 * MAX_MESSAGE_BYTES);
        match MEMORY_BUDGET.try_acquire_many(needed.saturating_sub(UNCOUNTED_BYTES + permits.num_permits()) as u32) {
            Ok(more) => permits.merge(more),
            Err(_) => on_overflow.cancel(),
        }
    };
    (Box::new(reads), writes, overflow)
}
