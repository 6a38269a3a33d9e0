//! JSON-RPC over a WebSocket. Each request is served on a task of its own.
//!
//! The hosted HTTP routes share the methods in [`runs`], [`streams`] and [`recovery`].

pub mod inbox;
mod message;
mod methods;
pub mod params;
mod rate_limit;
pub mod recovery;
pub mod runs;
mod session;
pub mod steering;
pub mod streams;
mod subscriptions;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tokio_tungstenite::tungstenite::{self, Bytes, Message};

use self::message::{Error, Incoming};
pub use self::message::{Framing, Outbox};
use self::methods::Call;
pub use self::session::{RunRef, Session};
pub use self::subscriptions::{STATUS_BYTES, Subscription};
use crate::web::{MISSED_PINGS, WebSocket};

const MAX_CONCURRENT_CALLS: usize = 256;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The client drops the socket at a frame of 16 MiB, but accepts a longer message in fragments.
const MAX_FRAME_BYTES: usize = 8 << 20;
/// Only lists and results are this long. Other lists wait for their memory, so a peer that is slow to read such a
/// frame is dropped.
const LONG_FRAME_BYTES: usize = 1 << 20;
const LONG_FRAME_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn serve(socket: WebSocket, session: Session, ping_interval: Duration) {
    let (mut sink, mut stream) = socket.split();
    let (outbox, outgoing) = Outbox::new(Framing::JsonRpc);
    let close_frame = tokio::select! {
        close_frame = receive(&mut stream, session.into(), outbox, ping_interval * MISSED_PINGS) => close_frame,
        _ = send(&mut sink, outgoing, ping_interval) => None,
    };
    let _ = timeout(CLOSE_TIMEOUT, async {
        sink.send(Message::Close(close_frame)).await.ok()?;
        // Closing on unread bytes resets the connection, and the peer may then never see why.
        let mut connection = sink.reunite(stream).ok()?.into_inner();
        connection.shutdown().await.ok()?;
        tokio::io::copy(&mut connection, &mut tokio::io::sink()).await.ok()
    })
    .await;
}

/// Serves requests until the peer leaves, times out or violates the protocol. Returns the close frame to send.
async fn receive(
    stream: &mut SplitStream<WebSocket>,
    session: Arc<Session>,
    outbox: Outbox,
    idle_timeout: Duration,
) -> Option<CloseFrame> {
    let close_frame = |code: CloseCode, reason: &'static str| Some(CloseFrame { code, reason: reason.into() });
    let mut calls = JoinSet::new();
    let mut subscriptions = HashMap::<String, AbortHandle>::new();
    for number in 1_u64.. {
        let text = match timeout(idle_timeout, stream.next()).await {
            Ok(Some(Ok(Message::Text(text)))) => text,
            Ok(Some(Ok(Message::Ping(_) | Message::Pong(_) | Message::Frame(_)))) => continue,
            Ok(Some(Ok(Message::Binary(_)))) => {
                return close_frame(CloseCode::Unsupported, "messages must be text");
            }
            Ok(Some(Err(tungstenite::Error::Capacity(_)))) => {
                return close_frame(CloseCode::Size, "a message may be 1 MiB");
            }
            Ok(Some(Err(_))) => return close_frame(CloseCode::Protocol, "the frame is not well formed"),
            Ok(Some(Ok(Message::Close(_))) | None) => break,
            Err(_) => return close_frame(CloseCode::Away, "pings went unanswered"),
        };
        while calls.try_join_next().is_some() {}
        subscriptions.retain(|_, task| !task.is_finished());

        let error_reply = match Incoming::parse(&text) {
            Ok(Incoming::Request { id, .. }) if calls.len() >= MAX_CONCURRENT_CALLS => {
                let message = format!("a socket may have {MAX_CONCURRENT_CALLS} calls and subscriptions at once");
                Error::refused("TOO_MANY_CALLS", message).reply(&id)
            }
            Ok(Incoming::Request { id, method, params }) => {
                let subscription = format!("subscription-{number}");
                let call = Call {
                    session: session.clone(),
                    outbox: outbox.clone(),
                    id,
                    subscription_id: subscription.clone(),
                };
                subscriptions.insert(subscription, calls.spawn(call.serve(method, params)));
                continue;
            }
            Ok(Incoming::Cancel { subscription }) => {
                if let Some(task) = subscriptions.remove(&subscription) {
                    task.abort();
                }
                continue;
            }
            Ok(Incoming::Ignored) => continue,
            Err(error) => error.reply(&serde_json::Value::Null),
        };
        timeout(idle_timeout, outbox.send(vec![error_reply])).await.ok()?;
    }
    None
}

async fn send(
    sink: &mut SplitSink<WebSocket, Message>,
    mut outgoing: mpsc::Receiver<Vec<String>>,
    ping_interval: Duration,
) -> tungstenite::Result<()> {
    let mut pings = interval_at(Instant::now() + ping_interval, ping_interval);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = pings.tick() => sink.feed(Message::Ping(Default::default())).await?,
            Some(messages) = outgoing.recv() => {
                for frame in messages.into_iter().flat_map(frames) {
                    if frame.len() > LONG_FRAME_BYTES {
                        timeout(LONG_FRAME_TIMEOUT, sink.send(Message::Frame(frame))).await.map_err(io::Error::from)??;
                    } else {
                        sink.feed(Message::Frame(frame)).await?;
                    }
                }
            }
        }
        sink.flush().await?;
    }
}

fn frames(message: String) -> impl Iterator<Item = Frame> {
    let text = Bytes::from(message);
    (0..text.len()).step_by(MAX_FRAME_BYTES).map(move |start| {
        let end = text.len().min(start + MAX_FRAME_BYTES);
        let kind = if start == 0 { Data::Text } else { Data::Continue };
        Frame::message(text.slice(start..end), OpCode::Data(kind), end == text.len())
    })
}
