//! WebSockets that keep a page up to date. The page acknowledges each message before it gets the next, so no messages
//! pile up for a slow page.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use futures_util::{SinkExt, Stream, StreamExt, stream};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, interval_at, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

use crate::store::Selection;
use crate::web::{ApiError, AppState, MISSED_PINGS, Params, Upgrade, WebSocket};

#[derive(Deserialize)]
pub struct LiveQuery {
    run: Option<String>,
    /// Whether a new line in the run's log counts as a change.
    #[serde(default)]
    output: bool,
}

/// Tells a page when to fetch itself again: at once, and then whenever its run has changed. A page that names no run
/// is told of changes to any run.
pub async fn socket(
    State(app): State<Arc<AppState>>,
    Params(LiveQuery { run, output }): Params<LiveQuery>,
    upgrade: Upgrade,
) -> Result<Response, ApiError> {
    let changes = match run {
        Some(id) if output => ticks(app.runs.commits(id.parse().map_err(ApiError::invalid)?)).boxed(),
        Some(id) => {
            let run = app.runs.find(&id).await?;
            let follower = app.runs.follow(&run, Selection::Lifecycle, run.head);
            let later = stream::unfold(follower, async |mut follower| {
                follower.next_page().await.ok().flatten().map(|_| ((), follower))
            });
            stream::iter([()]).chain(later).boxed()
        }
        None => ticks(Some(app.runs.ledger.changes())).boxed(),
    };
    Ok(upgrade.then(move |socket| push(socket, changes.map(|()| Ok("changed".to_owned())), app.ping_interval)))
}

/// Yields at once, and then after each batch of changes, until the sender is dropped.
pub fn ticks<T>(mut changes: Option<watch::Receiver<T>>) -> impl Stream<Item = ()> {
    if let Some(changes) = &mut changes {
        changes.mark_unchanged();
    }
    let later = stream::unfold(changes, async |mut changes| {
        changes.as_mut()?.changed().await.ok()?;
        Some(((), changes))
    });
    stream::iter([()]).chain(later)
}

/// The socket closes normally only if all of `messages` were sent. After any other close, the page reconnects.
pub async fn push(
    mut socket: WebSocket,
    messages: impl Stream<Item = anyhow::Result<String>>,
    ping_interval: Duration,
) {
    let mut messages = std::pin::pin!(messages);
    let mut pings = interval_at(Instant::now() + ping_interval, ping_interval);
    let mut is_ready = true;
    let mut missed_pings = 0;
    loop {
        let message = tokio::select! {
            received = socket.next() => {
                let Some(Ok(received)) = received else { return };
                is_ready |= received.is_text();
                missed_pings = 0;
                continue;
            }
            _ = pings.tick() => {
                missed_pings += 1;
                Message::Ping(Default::default())
            }
            next = messages.next(), if is_ready => {
                is_ready = false;
                match next {
                    Some(Ok(text)) => Message::text(text),
                    Some(Err(error)) => return tracing::error!("cannot keep a page up to date: {error:#}"),
                    None => Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: Default::default() })),
                }
            }
        };
        let is_sent = matches!(timeout(ping_interval * MISSED_PINGS, socket.send(message)).await, Ok(Ok(())));
        if !is_sent || missed_pings > MISSED_PINGS {
            return;
        }
    }
}
