//! Takes in a request's body before its handler starts, within limits on its size, its time, and all bodies together.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::ApiError;
use crate::readable;

pub const MAX_BYTES: usize = 4 << 20;
/// For routes that anyone can reach.
pub const MAX_OPEN_BYTES: usize = 16 << 10;
/// The client has given up by then.
const TIMEOUT: Duration = Duration::from_secs(30);
/// An ordinary submission is smaller, and so gets in however many large ones are on their way.
const UNCOUNTED_BYTES: usize = 64 << 10;

static ROOM: Semaphore = Semaphore::const_new(32 << 20);

pub async fn take_in(State(limit): State<usize>, request: Request, next: Next) -> Result<Response, ApiError> {
    let (parts, mut body) = request.into_parts();
    let slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "request.timeout", "the request's body came too slowly");
    match timeout(TIMEOUT, read(&mut body, limit)).await.map_err(slow)? {
        // What is made of a large body is large too, so its room is held until it has been answered.
        Ok((bytes, _room)) => Ok(next.run(Request::from_parts(parts, bytes.into())).await),
        Err(problem) => {
            // A client that is cut off while it is still sending never reads the refusal.
            tokio::spawn(timeout(
                Duration::from_secs(5),
                body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok())).count(),
            ));
            Err(problem)
        }
    }
}

async fn read(body: &mut Body, limit: usize) -> Result<(Vec<u8>, SemaphorePermit<'static>), ApiError> {
    let busy = |_| anyhow::anyhow!("too many large requests are on their way; try again in a moment");
    let (announced, mut bytes) = (body.size_hint().lower(), Vec::new());
    let mut room = ROOM.try_acquire_many(0).map_err(busy)?;
    while announced.max(bytes.len() as u64) <= limit as u64 {
        let frame = std::future::poll_fn(|context| std::pin::Pin::new(&mut *body).poll_frame(context)).await;
        let Some(frame) = frame else { return Ok((bytes, room)) };
        let chunk = frame.map_err(ApiError::invalid)?.into_data().unwrap_or_default();
        if bytes.len() + chunk.len() > UNCOUNTED_BYTES {
            room.merge(ROOM.try_acquire_many(chunk.len() as u32).map_err(busy)?);
        }
        bytes.extend_from_slice(&chunk);
    }
    let message = format!("the request is larger than the limit of {}", readable::size(limit as u64).replace(".0", ""));
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request.too_large", message))
}
