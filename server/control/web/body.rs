//! Buffers a request's body before its handler starts. It limits the body's size, the time to receive it, and the
//! memory for all bodies together.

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
pub const MAX_PUBLIC_BYTES: usize = 16 << 10;
/// The client has given up by then.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A body up to this size needs no permits, so an ordinary submission is accepted even when the budget is exhausted.
const UNCOUNTED_BYTES: usize = 64 << 10;

/// Has a permit for each byte that large bodies may take together.
static MEMORY_BUDGET: Semaphore = Semaphore::const_new(32 << 20);

pub async fn buffer(State(limit): State<usize>, request: Request, next: Next) -> Result<Response, ApiError> {
    let (parts, mut body) = request.into_parts();
    let slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "request.timeout", "the request's body came too slowly");
    match timeout(READ_TIMEOUT, read(&mut body, limit)).await.map_err(slow)? {
        // What a handler parses from a large body is large too, so the permits are held until it has responded.
        Ok((bytes, _permits)) => Ok(next.run(Request::from_parts(parts, bytes.into())).await),
        Err(error) => {
            // A client that is cut off while it is still sending never reads the error.
            tokio::spawn(timeout(DRAIN_TIMEOUT, drain(body)));
            Err(error)
        }
    }
}

async fn drain(body: Body) {
    let mut chunks = body.into_data_stream();
    while let Some(Ok(_)) = chunks.next().await {}
}

async fn read(body: &mut Body, limit: usize) -> Result<(Vec<u8>, SemaphorePermit<'static>), ApiError> {
    let busy = |_| anyhow::anyhow!("too many large requests are on their way; try again in a moment");
    let announced = body.size_hint().lower();
    let mut bytes = Vec::new();
    let mut permits = MEMORY_BUDGET.try_acquire_many(0).map_err(busy)?;
    while announced.max(bytes.len() as u64) <= limit as u64 {
        let frame = std::future::poll_fn(|context| std::pin::Pin::new(&mut *body).poll_frame(context)).await;
        let Some(frame) = frame else { return Ok((bytes, permits)) };
        let chunk = frame.map_err(ApiError::invalid)?.into_data().unwrap_or_default();
        if bytes.len() + chunk.len() > UNCOUNTED_BYTES {
            permits.merge(MEMORY_BUDGET.try_acquire_many(chunk.len() as u32).map_err(busy)?);
        }
        bytes.extend_from_slice(&chunk);
    }
    let message = format!("the request is larger than the limit of {}", readable::size(limit as u64).replace(".0", ""));
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request.too_large", message))
}
