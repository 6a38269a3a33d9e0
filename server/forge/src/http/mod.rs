//! A JSON API over HTTPS. The token is sent to one origin only, and appears in no error message.

pub mod client;
mod reply;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{DATE, HeaderMap, HeaderName, HeaderValue, IF_NONE_MATCH, LOCATION};
use reqwest::{Client, Method, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

pub use reply::Reply;

use crate::{Error, Result};

const MAX_BODY: usize = 32 << 20;
const MAX_LIST: usize = 64 << 20;
pub const MAX_PAGES: usize = 100;
const PAGE_SIZE: usize = 100;
const MAX_REDIRECTS: usize = 5;
/// A [`crate::PullPoller`] outlives the pull requests that it has polled, so a cache that is full starts afresh.
const MAX_CACHED_REPLIES: usize = 20_000;
const MAX_CACHED_BYTES: usize = 64 << 20;

pub struct Api {
    client: Client,
    root: Url,
    token: Arc<str>,
    /// Sent with every request. They include the token.
    headers: HeaderMap,
    /// The last answer to each GET that had an ETag. GitHub does not count a 304 against the token's limit.
    cache: Mutex<HashMap<Url, Arc<Reply>>>,
    last_date: Mutex<Option<String>>,
    request_count: AtomicU32,
}

impl Api {
    /// `headers` turns the token into the headers of every request. Without a token there are none, and requests see
    /// only what is public.
    pub fn open(
        root: &str,
        token: Option<&str>,
        network: &BTreeMap<String, String>,
        headers: impl FnOnce(&str) -> Vec<(&'static str, String)>,
    ) -> Result<Self> {
        let token = token.map(bare_token);
        if token == Some("") {
            return Err(Error::Denied("there is no token for the forge".into()));
        }
        let headers = token.map(headers).into_iter().flatten().map(|(name, value)| {
            let mut value = HeaderValue::try_from(value)
                .map_err(|_| Error::Denied("the token has a line break or a control character in it".into()))?;
            value.set_sensitive(true);
            Ok((HeaderName::from_static(name), value))
        });
        Ok(Self {
            headers: headers.collect::<Result<_>>()?,
            client: client::build(network, true)?,
            root: parse(root)?,
            token: token.unwrap_or_default().into(),
            cache: Mutex::default(),
            last_date: Mutex::default(),
            request_count: AtomicU32::default(),
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.get_reply(&self.url(path)?).await?.json()
    }

    /// The caller handles any status that [`Reply::check_common_errors`] lets through.
    pub async fn get_any(&self, path: &str) -> Result<Arc<Reply>> {
        self.get_reply(&self.url(path)?).await
    }

    /// `None` on a 404.
    pub async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let reply = self.get_reply(&self.url(path)?).await?;
        if reply.status == StatusCode::NOT_FOUND { Ok(None) } else { reply.json().map(Some) }
    }

    /// Returns every page or an error, never a part of the list.
    pub async fn list<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<T>> {
        let mut url = self.url(path)?;
        url.query_pairs_mut().extend_pairs(query).append_pair("per_page", &PAGE_SIZE.to_string());
        let mut items = Vec::new();
        let mut bytes = 0;
        for _ in 0..MAX_PAGES {
            let reply = self.get_reply(&url).await?;
            bytes += reply.body.len();
            if bytes > MAX_LIST {
                break;
            }
            let page: Vec<T> = reply.json()?;
            let is_full = page.len() >= PAGE_SIZE;
            items.extend(page);
            let Some(next) = reply.next_page(&url)? else {
                // A full last page keeps its ETag when another page appears behind it.
                if is_full {
                    self.cache().remove(&url);
                }
                return Ok(items);
            };
            url = next;
        }
        Err(Error::Refused(format!("the list at {path} is over {MAX_PAGES} pages or {} MiB", MAX_LIST >> 20)))
    }

    /// The caller handles any status that [`Reply::check_common_errors`] lets through.
    pub async fn send(&self, method: Method, path: &str, body: &Value) -> Result<Reply> {
        self.send_to(method, &self.url(path)?, body).await
    }

    pub async fn send_to(&self, method: Method, url: &Url, body: &Value) -> Result<Reply> {
        let response = self.request(&method, url, Some(body), None).await?;
        self.read(&method, url, response).await
    }

    /// The last `bytes` of a text, which the forge may keep on another host.
    pub async fn tail(&self, path: &str, bytes: usize) -> Result<String> {
        let url = self.url(path)?;
        let failed = |error| transport_error(&Method::GET, &url, error);
        let mut response = self.request(&Method::GET, &url, None, None).await?;
        for _ in 0..MAX_REDIRECTS {
            let Some(elsewhere) = redirection(&response) else { break };
            response = self.client.get(elsewhere).send().await.map_err(failed)?;
        }
        if !response.status().is_success() {
            return Err(Error::Refused(self.read(&Method::GET, &url, response).await?.error_message()));
        }
        let mut tail = VecDeque::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            tail.extend(&chunk[..]);
            tail.drain(..tail.len().saturating_sub(bytes));
        }
        let text = String::from_utf8_lossy(tail.make_contiguous());
        // Replacement characters are longer than the bytes that they stand for.
        let start = text.ceil_char_boundary(text.len().saturating_sub(bytes));
        Ok(text[start..].trim_start_matches(char::REPLACEMENT_CHARACTER).to_owned())
    }

    /// The `Date` header of the latest answer that had one.
    pub fn last_date(&self) -> Option<String> {
        self.last_date.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// How many answers since the last call were not a 304.
    pub fn take_request_count(&self) -> u32 {
        self.request_count.swap(0, Ordering::Relaxed)
    }

    fn note_answer(&self, response: &Response) {
        if let Some(date) = response.headers().get(DATE).and_then(|date| date.to_str().ok()) {
            *self.last_date.lock().unwrap_or_else(PoisonError::into_inner) = Some(date.to_owned());
        }
        if response.status() != StatusCode::NOT_MODIFIED {
            self.request_count.fetch_add(1, Ordering::Relaxed);
        }
    }

    async fn get_reply(&self, url: &Url) -> Result<Arc<Reply>> {
        let cached = self.cache().get(url).cloned();
        let etag = cached.as_ref().and_then(|reply| reply.header("etag"));
        let response = self.request(&Method::GET, url, None, etag).await?;
        if response.status() == StatusCode::NOT_MODIFIED
            && let Some(cached) = cached
        {
            return Ok(cached);
        }
        let reply = Arc::new(self.read(&Method::GET, url, response).await?);
        if reply.status.is_success() && reply.header("etag").is_some() {
            let mut cache = self.cache();
            let bytes: usize = cache.values().map(|reply| reply.body.len()).sum();
            if cache.len() >= MAX_CACHED_REPLIES || bytes > MAX_CACHED_BYTES {
                cache.clear();
            }
            cache.insert(url.clone(), reply.clone());
        }
        Ok(reply)
    }

    /// Follows redirects within the forge, as after a repository's renaming, unless they would change the method.
    async fn request(&self, method: &Method, url: &Url, body: Option<&Value>, etag: Option<&str>) -> Result<Response> {
        let mut target = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.client.request(method.clone(), target).headers(self.headers.clone());
            if let Some(body) = body {
                request = request.json(body);
            }
            if let Some(etag) = etag {
                request = request.header(IF_NONE_MATCH, etag);
            }
            let response = request.send().await.map_err(|error| transport_error(method, url, error))?;
            self.note_answer(&response);
            let keeps_method = method == Method::GET || matches!(response.status().as_u16(), 307 | 308);
            match redirection(&response) {
                Some(next) if keeps_method && next.origin() == self.root.origin() => target = next,
                _ => return Ok(response),
            }
        }
        Err(Error::Refused(format!("{} is redirected without end", call(method, url))))
    }

    async fn read(&self, method: &Method, url: &Url, mut response: Response) -> Result<Reply> {
        let call = call(method, url);
        if let Some(elsewhere) = redirection(&response) {
            let origin = elsewhere.origin().ascii_serialization();
            return Err(Error::Refused(format!("{call} is redirected to {origin}, and is not sent again")));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| transport_error(method, url, error))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BODY {
                return Err(Error::Refused(format!("the answer to {call} is over {} MiB", MAX_BODY >> 20)));
            }
        }
        let status = response.status();
        let headers = response.headers().clone();
        Reply { call, token: self.token.clone(), headers, body, status }.check_common_errors()
    }

    fn url(&self, path: &str) -> Result<Url> {
        parse(&format!("{}{path}", self.root.as_str().trim_end_matches('/')))
    }

    fn cache(&self) -> MutexGuard<'_, HashMap<Url, Arc<Reply>>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A token without what came along when it was pasted.
pub fn bare_token(token: &str) -> &str {
    token.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

pub fn parse(address: &str) -> Result<Url> {
    Url::parse(address).map_err(|error| Error::Refused(format!("{address} is no address: {error}")))
}

/// A name as one segment of a path.
pub fn segment(name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(name, RESERVED).to_string()
}

fn redirection(response: &Response) -> Option<Url> {
    let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection())?;
    response.url().join(location.to_str().ok()?).ok()
}

fn call(method: &Method, url: &Url) -> String {
    format!("{method} {}{}", url.authority(), url.path())
}

fn transport_error(method: &Method, url: &Url, error: reqwest::Error) -> Error {
    // A retry cannot mend a bad address or certificate.
    let is_permanent = error.is_builder() || client::is_bad_certificate(&error);
    let had_no_effect = error.is_connect();
    // The address of a job's log is itself a credential.
    let cause = format!("{} failed: {}", call(method, url), causes(&error.without_url()));
    if is_permanent { Error::Refused(cause) } else { Error::Transient { cause, retry_after: None, had_no_effect } }
}

fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}

#[cfg(test)]
mod tests {
    use testkit::service::{LOOPBACK, Service};
    use testkit::tls::Authority;

    use super::*;

    fn error_from(host: &Service, trusted: &Authority) -> Error {
        let network = [("SSL_CERT_FILE".to_owned(), trusted.certificate().display().to_string())].into();
        let api = Api::open(&format!("https://{}/api", host.address), None, &network, |_| Vec::new()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(api.get::<Value>("/user")).unwrap_err()
    }

    #[test]
    fn a_dropped_connection_is_worth_a_retry_and_a_bad_certificate_is_not() {
        let authority = Authority::create();
        let acceptor = authority.acceptor(LOOPBACK);
        let host = Service::tcp(LOOPBACK, move |stream| {
            let handshake = acceptor.accept(stream);
            async { handshake.await.map(drop) }
        });

        assert!(matches!(error_from(&host, &authority), Error::Transient { .. }));
        assert!(matches!(error_from(&host, &Authority::create()), Error::Refused(_)));
    }
}
