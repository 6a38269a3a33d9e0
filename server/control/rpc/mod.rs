//! JSON-RPC over a WebSocket: the socket's life. Each request is served on a task of its own.

mod message;
mod methods;
mod pace;
mod subscriptions;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::WebSocketUpgrade;
use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use self::message::{Error, Incoming, Outbox};
use self::methods::Call;
use crate::runs::Runs;

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_CALLS_AT_ONCE: usize = 256;
const MISSED_PINGS: u32 = 3;

pub fn accept(upgrade: WebSocketUpgrade, runs: Arc<Runs>, ping_interval: Duration) -> Response {
    let upgrade = upgrade
        .read_buffer_size(4 << 10)
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES);
    upgrade.on_upgrade(move |socket| async move {
        let (mut sink, mut stream) = socket.split();
        let (outbox, outgoing) = Outbox::new();
        let farewell = tokio::select! {
            farewell = receive(&mut stream, runs, outbox, ping_interval * MISSED_PINGS) => farewell,
            _ = send(&mut sink, outgoing, ping_interval) => None,
        };
        let _ = timeout(Duration::from_secs(1), sink.send(Message::Close(farewell))).await;
    })
}

/// Serves requests until the peer leaves, falls silent or breaks the rules. Returns what to tell it.
async fn receive(
    stream: &mut SplitStream<WebSocket>,
    runs: Arc<Runs>,
    outbox: Outbox,
    patience: Duration,
) -> Option<CloseFrame> {
    let farewell = |code: u16, reason: &'static str| Some(CloseFrame { code, reason: reason.into() });
    let mut calls = JoinSet::new();
    let mut subscriptions = HashMap::<String, AbortHandle>::new();
    for number in 1_u64.. {
        let text = match timeout(patience, stream.next()).await {
            Ok(Some(Ok(Message::Text(text)))) => text,
            Ok(Some(Ok(Message::Ping(_) | Message::Pong(_)))) => continue,
            Ok(Some(Ok(Message::Binary(_)))) => {
                return farewell(close_code::UNSUPPORTED, "messages must be text");
            }
            Ok(Some(Err(_))) => {
                return farewell(close_code::SIZE, "a message must be well formed and at most 1 MiB");
            }
            Ok(Some(Ok(Message::Close(_))) | None) => break,
            Err(_) => return farewell(close_code::AWAY, "pings went unanswered"),
        };
        while calls.try_join_next().is_some() {}
        subscriptions.retain(|_, task| !task.is_finished());

        let refusal = match Incoming::parse(&text) {
            Ok(Incoming::Request { id, .. }) if calls.len() >= MAX_CALLS_AT_ONCE => {
                let message =
                    format!("a socket may have {MAX_CALLS_AT_ONCE} calls and subscriptions at once");
                Error::refused("TOO_MANY_CALLS", message).reply(&id)
            }
            Ok(Incoming::Request { id, method, params }) => {
                let subscription = format!("subscription-{number}");
                let call = Call {
                    runs: runs.clone(),
                    outbox: outbox.clone(),
                    id,
                    subscription: subscription.clone(),
                };
                subscriptions.insert(subscription, calls.spawn(call.serve(method, params)));
                continue;
            }
            Ok(Incoming::Cancel { subscription }) => {
                subscriptions.remove(&subscription).inspect(AbortHandle::abort);
                continue;
            }
            Ok(Incoming::Ignored) => continue,
            Err(error) => error.reply(&serde_json::Value::Null),
        };
        timeout(patience, outbox.send(vec![refusal])).await.ok()?;
    }
    None
}

async fn send(
    sink: &mut SplitSink<WebSocket, Message>,
    mut outgoing: mpsc::Receiver<Vec<String>>,
    ping_interval: Duration,
) -> Result<(), axum::Error> {
    let mut pings = interval_at(Instant::now() + ping_interval, ping_interval);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = pings.tick() => sink.feed(Message::Ping(Default::default())).await?,
            Some(messages) = outgoing.recv() => {
                for message in messages {
                    sink.feed(Message::text(message)).await?;
                }
            }
        }
        sink.flush().await?;
    }
}
