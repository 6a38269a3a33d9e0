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

/// For all the long messages that sockets have been sent. A socket keeps its buffer, and so its share, until it closes.
static ROOM: Semaphore = Semaphore::const_new(32 << 20);

type Observer = Box<dyn FnMut(&[u8]) + Send>;
pub type WebSocket = WebSocketStream<InspectReader<InspectWriter<TokioIo<Upgraded>, Observer>, Observer>>;

pub struct Upgrade {
    response: Response,
    connection: OnUpgrade,
    sockets: TaskTracker,
    /// Ends when the caller may no longer have the socket.
    dismissal: BoxFuture<'static, ()>,
}

impl FromRequest<Arc<AppState>> for Upgrade {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, app: &Arc<AppState>) -> Result<Self, ApiError> {
        let response = create_response_with_body(&request, Body::empty).map_err(ApiError::invalid)?;
        let dismissal = match request.extensions().get().and_then(Caller::principal) {
            Some(principal) => app.team()?.revoked(principal.clone()).boxed(),
            None => std::future::pending().boxed(),
        };
        Ok(Self { response, connection: hyper::upgrade::on(&mut request), sockets: app.sockets.clone(), dismissal })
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
                    () = self.dismissal => {}
                    () = overflow.cancelled() => {}
                }
            }
        });
        self.response
    }
}

/// Charges a socket for what it sends without having been answered. The token tells when there is no room left.
fn meter() -> (Observer, Observer, CancellationToken) {
    let (unanswered, overflow) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
    let (answered, on_overflow, mut share) = (unanswered.clone(), overflow.clone(), ROOM.try_acquire_many(0).ok());
    let reads = move |bytes: &[u8]| {
        let Some(share) = &mut share else { return };
        // A buffer holds a message and a frame at most.
        let needed = (unanswered.fetch_add(bytes.len(), Relaxed) + bytes.len()).min(2 * MAX_MESSAGE_BYTES);
        match ROOM.try_acquire_many(needed.saturating_sub(UNCOUNTED_BYTES + share.num_permits()) as u32) {
            Ok(more) => share.merge(more),
            Err(_) => on_overflow.cancel(),
        }
    };
    (Box::new(reads), Box::new(move |_| answered.store(0, Relaxed)), overflow)
}
