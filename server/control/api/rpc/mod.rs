//! JSON-RPC over a WebSocket: the socket's life. Each request is served on a task of its own.

mod message;
mod methods;
mod pace;
mod recovery;
mod session;
mod streams;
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
pub use self::methods::Call;
pub use self::session::{Session, Subject};
use crate::web::{MISSED_PINGS, WebSocket};

const MAX_CALLS_AT_ONCE: usize = 256;
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);
/// The client drops the socket at a frame of 16 MiB, but takes a longer message in pieces.
const MAX_FRAME_BYTES: usize = 8 << 20;
/// Only lists and results are so long. Others wait for their room, so a peer that does not read them is dropped.
const LONG_FRAME_BYTES: usize = 1 << 20;
const LONG_FRAME_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn serve(socket: WebSocket, session: Session, ping_interval: Duration) {
    let (mut sink, mut stream) = socket.split();
    let (outbox, outgoing) = Outbox::new(Framing::JsonRpc);
    let farewell = tokio::select! {
        farewell = receive(&mut stream, session.into(), outbox, ping_interval * MISSED_PINGS) => farewell,
        _ = send(&mut sink, outgoing, ping_interval) => None,
    };
    let _ = timeout(FAREWELL_TIMEOUT, async {
        sink.send(Message::Close(farewell)).await.ok()?;
        // Closing on unread bytes resets the connection, and the peer may then never see why.
        let mut connection = sink.reunite(stream).ok()?.into_inner();
        connection.shutdown().await.ok()?;
        tokio::io::copy(&mut connection, &mut tokio::io::sink()).await.ok()
    })
    .await;
}

/// Serves requests until the peer leaves, falls silent or breaks the rules. Returns what to tell it.
async fn receive(
    stream: &mut SplitStream<WebSocket>,
    session: Arc<Session>,
    outbox: Outbox,
    time_limit: Duration,
) -> Option<CloseFrame> {
    let farewell = |code: CloseCode, reason: &'static str| Some(CloseFrame { code, reason: reason.into() });
    let mut calls = JoinSet::new();
    let mut subscriptions = HashMap::<String, AbortHandle>::new();
    for number in 1_u64.. {
        let text = match timeout(time_limit, stream.next()).await {
            Ok(Some(Ok(Message::Text(text)))) => text,
            Ok(Some(Ok(Message::Ping(_) | Message::Pong(_) | Message::Frame(_)))) => continue,
            Ok(Some(Ok(Message::Binary(_)))) => {
                return farewell(CloseCode::Unsupported, "messages must be text");
            }
            Ok(Some(Err(tungstenite::Error::Capacity(_)))) => {
                return farewell(CloseCode::Size, "a message may be 1 MiB");
            }
            Ok(Some(Err(_))) => return farewell(CloseCode::Protocol, "the frame is not well formed"),
            Ok(Some(Ok(Message::Close(_))) | None) => break,
            Err(_) => return farewell(CloseCode::Away, "pings went unanswered"),
        };
        while calls.try_join_next().is_some() {}
        subscriptions.retain(|_, task| !task.is_finished());

        let refusal = match Incoming::parse(&text) {
            Ok(Incoming::Request { id, .. }) if calls.len() >= MAX_CALLS_AT_ONCE => {
                let message = format!("a socket may have {MAX_CALLS_AT_ONCE} calls and subscriptions at once");
                Error::refused("TOO_MANY_CALLS", message).reply(&id)
            }
            Ok(Incoming::Request { id, method, params }) => {
                let subscription = format!("subscription-{number}");
                let call =
                    Call { session: session.clone(), outbox: outbox.clone(), id, subscription: subscription.clone() };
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
        timeout(time_limit, outbox.send(vec![refusal])).await.ok()?;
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
        let (end, kind) =
            (text.len().min(start + MAX_FRAME_BYTES), if start == 0 { Data::Text } else { Data::Continue });
        Frame::message(text.slice(start..end), OpCode::Data(kind), end == text.len())
    })
}
