//! Charges a request once: at its answer's last event, or else when that ends or is cut off.

use std::sync::Arc;

use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::header::CONTENT_TYPE;
use reqwest::Body;

use super::{Asked, Upstream};
use crate::proxy::frames::Frames;
use crate::proxy::gate::InFlight;
use crate::proxy::meter::Meter;
use crate::proxy::refusals::Refusal;
use crate::proxy::{Blocker, Outage};

pub struct Metering {
    upstream: Arc<Upstream>,
    /// `None` once the response is charged.
    in_flight: Option<InFlight>,
    model: String,
    request_bytes: usize,
    /// Whether the provider may be at work on the request, and so would bill it.
    has_begun: bool,
    /// The connection to the provider has failed in mid-answer.
    is_broken: bool,
    has_all_bytes: bool,
    frames: Frames,
    meter: Meter,
}

impl Metering {
    pub fn new(upstream: Arc<Upstream>, in_flight: InFlight, asked: &Asked, request_bytes: usize) -> Self {
        Self {
            upstream,
            in_flight: Some(in_flight),
            model: asked.model.clone(),
            request_bytes,
            // A stream's head comes as soon as the work begins, but that of any other answer only when it is done.
            has_begun: !asked.stream.unwrap_or(false),
            is_broken: false,
            has_all_bytes: false,
            frames: Frames::of(""),
            meter: Meter::default(),
        }
    }

    /// For a request that has failed. It counts as in flight until this is dropped.
    pub fn waive(&mut self) {
        self.has_begun = false;
    }

    /// Returns the same response, whose bytes the meter sees on their way.
    pub fn watch(mut self, response: Response<Body>) -> Response<Body> {
        let content_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        self.frames = Frames::of(content_type.unwrap_or_default());
        self.has_begun = true;
        response.map(|body| {
            let frames = stream::unfold((self, body), async |(mut metering, mut body)| {
                let frame = body.frame().await;
                match &frame {
                    Some(Ok(frame)) => metering.read(frame.data_ref().map_or(&[], |bytes| bytes)),
                    Some(Err(_)) => metering.is_broken = true,
                    None => metering.has_all_bytes = true,
                }
                Some((frame?, (metering, body)))
            });
            Body::wrap(StreamBody::new(frames))
        })
    }

    /// The charge comes before the last event is passed on, so the budget is known for the CLI's next request.
    fn read(&mut self, bytes: &[u8]) {
        self.frames.push(bytes, |event| self.meter.read(event));
        if self.meter.has_ended || self.meter.error.is_some() {
            self.settle();
        }
    }

    fn settle(&mut self) {
        let Some(_in_flight) = self.in_flight.take().filter(|_| self.has_begun) else { return };
        let Upstream { gate, provider, .. } = &*self.upstream;
        if let Some((tokens, is_estimate)) = self.meter.tokens(self.request_bytes) {
            // A deployment's name has no price, but the model behind it may have one.
            let mut names = [&self.model].into_iter().chain(&self.meter.model);
            let priced = names.find_map(|name| Some((name, gate.models.prices.of(*provider, name)?)));
            let cost = priced.as_ref().map(|(_, price)| price.of_request(tokens, self.meter.hour_writes));
            gate.charge(priced.map_or(&self.model, |(name, _)| name), tokens, cost, is_estimate);
        }
        match &self.meter.error {
            Some(error) => {
                self.upstream.close_gate_for(Refusal::in_stream(error));
            }
            None if self.is_broken || (self.has_all_bytes && self.meter.expects_end && !self.meter.has_ended) => {
                let cause = "its answer broke off".to_owned();
                gate.close(Blocker::Outage(Outage { cause, retry_after: None, is_shared: false }));
            }
            None if self.meter.has_answer() => gate.note_answer(),
            None => {}
        }
    }
}

impl Drop for Metering {
    fn drop(&mut self) {
        self.frames.finish(|event| self.meter.read(event));
        self.settle();
    }
}
