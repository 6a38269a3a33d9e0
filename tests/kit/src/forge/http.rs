//! The HTTP conventions that both forges share: JSON, pages and conditional requests.
//!
//! Checked against documentation: GitLab's paging and GitHub's `If-None-Match`. Each mock borrows the other's,
//! unchecked. Of a page's links, only `next` is sent.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use axum::response::Response;
use serde_json::{Value, json};
use url::form_urlencoded;

use crate::service::{Request, header};

/// Where both forges keep job logs: another host, which needs no token.
pub const LOG_HOST: &str = "logs.test";

pub const FULL_PAGE: usize = 100;

/// One request to an API.
pub struct Call<'a> {
    pub request: &'a Request,
    /// The segments of the path below the API's base, still encoded.
    pub path: Vec<&'a str>,
    pub body: Value,
    /// The most items that the forge gives at once, however many are asked for.
    pub page_size: usize,
    query: BTreeMap<String, String>,
}

impl<'a> Call<'a> {
    pub fn new(request: &'a Request, path: &'a str, page_size: usize) -> Self {
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let body = serde_json::from_slice(request.body()).unwrap_or_default();
        Self { request, path: path.split('/').collect(), body, page_size, query: query.into_owned().collect() }
    }

    pub fn method(&self) -> &str {
        self.request.method().as_str()
    }

    pub fn query(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.body[field].as_str()
    }

    pub fn page_of(&self, items: impl IntoIterator<Item = Value>) -> Reply {
        let number = |name, default| self.query(name).and_then(|text| text.parse().ok()).unwrap_or(default);
        let (page, size) = (number("page", 1), number("per_page", 20).min(self.page_size));
        let mut rest = items.into_iter().skip((page - 1) * size);
        let mut reply = Reply::ok(rest.by_ref().take(size).collect());
        if rest.next().is_none() {
            return reply.header("x-next-page", "");
        }
        let mut query = self.query.clone();
        query.insert("page".to_owned(), (page + 1).to_string());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let next = format!("https://{}{}?{query}", header(self.request, "host"), self.request.uri().path());
        reply.is_cut_short = size < FULL_PAGE;
        reply.header("link", format!("<{next}>; rel=\"next\"")).header("x-next-page", page + 1)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    body: Value,
    is_cut_short: bool,
}

impl Reply {
    pub fn new(status: u16, body: Value) -> Self {
        Self { status, headers: Vec::new(), body, is_cut_short: false }
    }

    pub fn ok(body: Value) -> Self {
        Self::new(200, body)
    }

    pub fn error(status: u16, message: &str) -> Self {
        Self::new(status, json!({"message": message}))
    }

    pub fn redirect_to_log(job: u64) -> Self {
        Self::new(302, Value::Null).header("location", format!("https://{LOG_HOST}/{job}?signature=made-up"))
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn answering(mut self, request: &Request) -> Response {
        let mut body = self.body.to_string();
        if request.method() == "GET" && self.status == 200 {
            // A full page keeps its tag when another appears behind it, and a client must expect that.
            // It cannot know that a shortened page is full, so the tag of such a page changes.
            let mut hasher = DefaultHasher::new();
            (&body, self.is_cut_short).hash(&mut hasher);
            let tag = format!("W/\"{:x}\"", hasher.finish());
            if header(request, "if-none-match") == tag {
                (self, body) = (Self::new(304, Value::Null), String::new());
            }
            self = self.header("etag", tag);
        }
        let response = Response::builder().status(self.status).header("content-type", "application/json");
        let response = self.headers.iter().fold(response, |response, (name, value)| response.header(*name, value));
        response.body(body.into()).unwrap()
    }
}
