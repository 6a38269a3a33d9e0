//! Sockets to a page. The page answers each message once it has dealt with it, so nothing queues for a slow one.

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
pub struct Subject {
    run: Option<String>,
    /// Whether a line of its log counts as a change.
    #[serde(default)]
    output: bool,
}

/// Tells a page when to fetch itself again: at once, and then whenever its run, or else any run, has changed.
pub async fn socket(
    State(app): State<Arc<AppState>>,
    Params(Subject { run, output }): Params<Subject>,
    upgrade: Upgrade,
) -> Result<Response, ApiError> {
    let changes = match run {
        Some(id) if output => ticks(app.runs.commits(id.parse().map_err(ApiError::invalid)?).await).boxed(),
        Some(id) => {
            let run = app.runs.find(&id).await?;
            let milestones = app.runs.follow(&run, Selection::Lifecycle, run.head).await;
            let later = stream::unfold(milestones, async |mut milestones| {
                milestones.next_page().await.ok().flatten().map(|_| ((), milestones))
            });
            stream::iter([()]).chain(later).boxed()
        }
        None => ticks(Some(app.runs.ledger.changes())).boxed(),
    };
    Ok(upgrade.then(move |socket| push(socket, changes.map(|()| Ok("changed".to_owned())), app.ping_interval)))
}

/// One at once, and one after any number of changes, until there will be no more.
pub fn ticks<T>(mut changes: Option<watch::Receiver<T>>) -> impl Stream<Item = ()> {
    changes.as_mut().map(watch::Receiver::mark_unchanged);
    let later = stream::unfold(changes, async |mut changes| {
        changes.as_mut()?.changed().await.ok()?;
        Some(((), changes))
    });
    stream::iter([()]).chain(later)
}

/// The close is a normal one only if all of `messages` were sent. After any other, the page connects again.
pub async fn push(mut socket: WebSocket, messages: impl Stream<Item = anyhow::Result<String>>, ping: Duration) {
    let (mut messages, mut pings) = (std::pin::pin!(messages), interval_at(Instant::now() + ping, ping));
    let (mut is_ready, mut missed_pings) = (true, 0);
    loop {
        let message = tokio::select! {
            heard = socket.next() => {
                let Some(Ok(heard)) = heard else { return };
                (is_ready, missed_pings) = (is_ready || heard.is_text(), 0);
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
        let is_sent = matches!(timeout(ping * MISSED_PINGS, socket.send(message)).await, Ok(Ok(())));
        if !is_sent || missed_pings > MISSED_PINGS {
            return;
        }
    }
}
