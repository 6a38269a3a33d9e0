//! Charges a response once: at its last event, or else when its body ends or is cut off.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::Response;
use hyper::header::CONTENT_TYPE;
use reqwest::Body;

use super::Upstream;
use crate::proxy::frames::Frames;
use crate::proxy::gate::Passage;
use crate::proxy::meter::Meter;
use crate::proxy::refusals::Refusal;

pub struct Metering {
    upstream: Arc<Upstream>,
    /// `None` once the response is charged.
    passage: Option<Passage>,
    model: String,
    request_bytes: usize,
    frames: Frames,
    meter: Meter,
}

impl Metering {
    /// Returns the same response, whose bytes the meter sees on their way.
    pub fn start(
        upstream: Arc<Upstream>,
        passage: Passage,
        model: String,
        request_bytes: usize,
        response: Response<Body>,
    ) -> Response<Body> {
        let content_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let frames = Frames::of(content_type.unwrap_or_default());
        let mut metering =
            Self { upstream, passage: Some(passage), model, request_bytes, frames, meter: Meter::default() };
        response.map(|body| {
            Body::wrap(body.map_frame(move |frame| {
                if let Some(bytes) = frame.data_ref() {
                    metering.read(bytes);
                }
                frame
            }))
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
        let Some(_passage) = self.passage.take() else { return };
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
                self.upstream.heed(Refusal::in_stream(error));
            }
            None => gate.note_answer(),
        }
    }
}

impl Drop for Metering {
    fn drop(&mut self) {
        self.frames.finish(|event| self.meter.read(event));
        self.settle();
    }
}
