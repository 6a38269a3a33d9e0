//! One request, from the agent to its provider and back.

mod metering;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Context;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Request, Response, StatusCode, Uri};
use reqwest::Body;
use serde::Deserialize;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::sync::OwnedSemaphorePermit;
use url::Url;
use zeroshot_agents::Variables;
use zeroshot_forge::client::is_bad_certificate;
use zeroshot_graph::Provider;
use zeroshot_protocol::prices::no_price;

use self::metering::Metering;
use super::refusals::{Outage, Refusal};
use super::routes::Route;
use super::{Blocker, Gate};
use crate::output::SHORTEST_SECRET;

/// Above what any provider takes.
const MAX_REQUEST_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 1 << 20;
const CREDENTIAL_HEADERS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];
/// These concern one connection, or would let an agent reach another host or route than the one that was checked.
const DROPPED_HEADERS: [&str; 15] = [
    "host",
    "connection",
    "keep-alive",
    "upgrade",
    "te",
    "expect",
    "transfer-encoding",
    "content-length",
    "proxy-authorization",
    "proxy-connection",
    "set-cookie",
    "x-forwarded-host",
    "x-http-method-override",
    "x-original-url",
    "x-rewrite-url",
];

pub struct Credential {
    token: String,
    key: String,
}

impl Credential {
    pub fn new(field: &str, token: String, key: String) -> anyhow::Result<Self> {
        HeaderValue::try_from(&key)
            .with_context(|| format!("{field} has a line break or a control character in it"))?;
        Ok(Self { token, key })
    }

    /// The header with the key in place of the token, if it has the token.
    fn swap(&self, header: &HeaderValue) -> Option<HeaderValue> {
        let text = header.to_str().ok()?;
        let (scheme, token) = text.split_at(text.find(' ').map_or(0, |space| space + 1));
        let is_ours = bool::from(token.as_bytes().ct_eq(self.token.as_bytes()));
        HeaderValue::try_from(format!("{scheme}{}", self.key)).ok().filter(|_| is_ours)
    }
}

/// Where one execution's requests go.
pub struct Upstream {
    pub gate: Arc<Gate>,
    pub base: Url,
    pub credentials: Vec<Credential>,
    pub network: Variables,
    pub provider: Provider,
}

/// A request as the provider gets it.
struct Outgoing {
    method: hyper::Method,
    url: Url,
    headers: HeaderMap,
    body: Bytes,
}

/// An answer of the proxy's own.
struct Rejection(StatusCode, String);

/// What the proxy must know of a request to count it.
#[derive(Deserialize)]
pub struct Asked {
    model: String,
    stream: Option<bool>,
    /// The usage of such a response comes only with a later request.
    background: Option<bool>,
}

impl Asked {
    fn of(model_in_path: Option<String>, request: &Outgoing) -> Result<Self, String> {
        if let Some(model) = model_in_path {
            let stream =
                request.url.path().ends_with("-stream") || request.url.path().ends_with(":streamGenerateContent");
            return Ok(Self { model, stream: Some(stream), background: None });
        }
        let asked: Self = serde_json::from_slice(&request.body)
            .map_err(|error| format!("the body must be uncompressed JSON that names a model: {error}"))?;
        if asked.background == Some(true) {
            return Err("a request for the background cannot be counted".to_owned());
        }
        Ok(asked)
    }
}

impl Upstream {
    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let Rejection(status, message) = match self.forward(request).await {
            Ok(response) => return Ok(response),
            Err(rejection) => rejection,
        };
        // Every CLI finds the message in this shape.
        let error = json!({"type": "invalid_request_error", "message": format!("The model proxy: {message}")});
        let mut response = Response::new(Body::from(json!({"type": "error", "error": error}).to_string()));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(response)
    }

    async fn forward(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Rejection> {
        let (Parts { method, uri, headers, .. }, body) = request.into_parts();
        let headers = self.headers_with_key(headers)?;
        let path = uri.path().strip_prefix(self.base.path().trim_end_matches('/'));
        let route = path.and_then(|path| Route::of(&method, path)).ok_or_else(|| {
            Rejection(StatusCode::NOT_FOUND, format!("{method} {} is not a request to a model", uri.path()))
        })?;
        let (body, _memory) = self.read_body(body).await?;
        let request = Outgoing { method, url: self.url_for(&uri, &route), headers, body };
        let Route::Generation { model } = route else {
            let failed = |error| Rejection(StatusCode::BAD_GATEWAY, format!("{error:#}"));
            let response = self.send(&request).await.map_err(failed)?;
            return Ok(if response.status().is_success() {
                response
            } else {
                self.read_error(response).await.map(Body::from)
            });
        };
        let asked = Asked::of(model, &request).map_err(|problem| Rejection(StatusCode::BAD_REQUEST, problem))?;
        self.generate(request, asked).await
    }

    /// Sends the request until the provider has an answer that the CLI should see.
    async fn generate(self: Arc<Self>, request: Outgoing, asked: Asked) -> Result<Response<Body>, Rejection> {
        loop {
            let in_flight = self.gate.pass().await;
            let models = &self.gate.models;
            if models.has_budget() && models.prices.of(self.provider, &asked.model).is_none() {
                return Err(Rejection(StatusCode::BAD_REQUEST, no_price(&asked.model)));
            }
            let mut metering = Metering::new(self.clone(), in_flight, &asked, request.body.len());
            let response = match self.send(&request).await {
                Ok(response) if response.status().is_success() => return Ok(metering.watch(response)),
                Ok(response) => response,
                Err(error) => {
                    metering.waive();
                    self.gate.close(blocker_after(&error));
                    continue;
                }
            };
            metering.waive();
            let response = self.read_error(response).await;
            if !self.close_gate_for(Refusal::of_response(response.status(), response.headers(), response.body())) {
                return Ok(response.map(Body::from));
            }
        }
    }

    /// Returns whether it has closed the gate.
    fn close_gate_for(&self, refusal: Refusal) -> bool {
        match refusal {
            Refusal::Outage(outage) => self.gate.close(Blocker::Outage(outage)),
            Refusal::Final(cause) => self.gate.close(Blocker::Failure(cause)),
            Refusal::ForTheCli => return false,
        }
        true
    }

    fn headers_with_key(&self, mut headers: HeaderMap) -> Result<HeaderMap, Rejection> {
        let mut has_token = false;
        for name in CREDENTIAL_HEADERS {
            let given = headers.remove(name);
            if let Some(key) = given.and_then(|given| self.credentials.iter().find_map(|it| it.swap(&given))) {
                headers.insert(name, key);
                has_token = true;
            }
        }
        if !has_token {
            return Err(Rejection(StatusCode::UNAUTHORIZED, "the request lacks this execution's token".to_owned()));
        }
        drop_headers(&mut headers);
        // The meter reads the answer as it passes.
        headers.insert("accept-encoding", HeaderValue::from_static("identity"));
        Ok(headers)
    }

    fn url_for(&self, uri: &Uri, route: &Route) -> Url {
        let mut url = self.base.clone();
        // Pi adds the version for some of a router's models, and not for others.
        url.set_path(&uri.path().replacen("/v1/v1/", "/v1/", 1));
        url.set_query(uri.query());
        if *route == Route::BedrockProfiles
            && let Some(region) = self.base.host_str().and_then(|host| host.strip_prefix("bedrock-runtime."))
        {
            // What is left of a valid host is valid.
            let _ = url.set_host(Some(&format!("bedrock.{region}")));
        }
        url
    }

    async fn read_body(&self, mut body: Incoming) -> Result<(Bytes, OwnedSemaphorePermit), Rejection> {
        let reserve = |bytes: usize| {
            let permit = self.gate.models.request_memory.clone().try_acquire_many_owned(bytes as u32);
            permit.map_err(|_| Rejection(StatusCode::SERVICE_UNAVAILABLE, "too many large requests at once".to_owned()))
        };
        let mut bytes = Vec::new();
        let mut memory = reserve(0)?;
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| Rejection(StatusCode::BAD_REQUEST, error.to_string()))?;
            let Some(data) = frame.data_ref() else { continue };
            if bytes.len() + data.len() > MAX_REQUEST_BYTES {
                let limit = format!("a request may have {} MiB", MAX_REQUEST_BYTES >> 20);
                return Err(Rejection(StatusCode::PAYLOAD_TOO_LARGE, limit));
            }
            memory.merge(reserve(data.len())?);
            bytes.extend_from_slice(data);
        }
        Ok((bytes.into(), memory))
    }

    async fn send(&self, request: &Outgoing) -> anyhow::Result<Response<Body>> {
        let client = self.gate.models.client(&self.base, &self.network).await?;
        let sending = client.request(request.method.clone(), request.url.clone()).headers(request.headers.clone());
        let response = sending.body(request.body.clone()).send().await.map_err(reqwest::Error::without_url)?;
        self.gate.note_reached();
        let mut response = Response::from(response);
        drop_headers(response.headers_mut());
        *response.version_mut() = hyper::Version::HTTP_11;
        Ok(response)
    }

    /// A provider's error may quote the key.
    async fn read_error(&self, response: Response<Body>) -> Response<String> {
        let (mut head, body) = response.into_parts();
        // The status tells enough if the body cannot be read.
        let bytes = Limited::new(body, MAX_ERROR_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let mut text = String::from_utf8_lossy(&bytes).into_owned();
        for Credential { key, .. } in self.credentials.iter().filter(|it| it.key.len() >= SHORTEST_SECRET) {
            text = text.replace(key, "[REDACTED]");
        }
        // The CLI would take its token there.
        head.headers.remove("location");
        Response::from_parts(head, text)
    }
}

fn drop_headers(headers: &mut HeaderMap) {
    for name in DROPPED_HEADERS {
        headers.remove(name);
    }
}

/// For a request that got no answer.
fn blocker_after(error: &anyhow::Error) -> Blocker {
    match error.downcast_ref::<reqwest::Error>() {
        Some(failure) if !failure.is_builder() && !is_bad_certificate(failure) => {
            let cause = format!("no answer: {}", error.root_cause());
            Blocker::Outage(Outage { cause, retry_after: None, is_shared: false })
        }
        _ => Blocker::Failure(format!("it cannot reach the provider: {error:#}")),
    }
}
