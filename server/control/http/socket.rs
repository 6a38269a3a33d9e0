//! Turns a request into a WebSocket. axum's own cannot send a message in fragments, which the client needs.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_util::task::TaskTracker;

use super::{Problem, Site};
use crate::team::Caller;

/// A peer that is silent for this many intervals is dropped.
pub const MISSED_PINGS: u32 = 3;
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub type WebSocket = WebSocketStream<TokioIo<Upgraded>>;

pub struct Upgrade {
    response: Response,
    connection: OnUpgrade,
    sockets: TaskTracker,
    /// Ends when the caller may no longer have the socket.
    dismissal: BoxFuture<'static, ()>,
}

impl FromRequest<Arc<Site>> for Upgrade {
    type Rejection = Problem;

    async fn from_request(mut request: Request, site: &Arc<Site>) -> Result<Self, Problem> {
        let response = create_response_with_body(&request, Body::empty).map_err(Problem::invalid)?;
        let dismissal = match request.extensions().get().and_then(Caller::holder) {
            Some(holder) => site.team()?.dismissal(holder.clone()).boxed(),
            None => std::future::pending().boxed(),
        };
        Ok(Self { response, connection: hyper::upgrade::on(&mut request), sockets: site.sockets.clone(), dismissal })
    }
}

impl Upgrade {
    pub fn then<F: Future<Output = ()> + Send>(self, serve: impl FnOnce(WebSocket) -> F + Send + 'static) -> Response {
        let limit = Some(MAX_MESSAGE_BYTES);
        let config = WebSocketConfig::default().read_buffer_size(4 << 10).max_message_size(limit).max_frame_size(limit);
        self.sockets.spawn(async move {
            if let Ok(connection) = self.connection.await {
                let socket = WebSocket::from_raw_socket(TokioIo::new(connection), Role::Server, Some(config)).await;
                tokio::select! {
                    () = serve(socket) => {}
                    () = self.dismissal => {}
                }
            }
        });
        self.response
    }
}
