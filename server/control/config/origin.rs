//! The scheme, host and port by which a client knows this server.

use std::fmt;
use std::str::FromStr;

use url::{Host, Url};

#[derive(Clone, Debug, PartialEq)]
pub struct Origin(Url);

impl Origin {
    pub fn parse(text: &str) -> Option<Self> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        (url.as_str() == format!("{}/", url.origin().ascii_serialization())).then_some(Self(url))
    }

    /// Whether a `Host` header names this origin.
    pub fn has_host(&self, host: &str) -> bool {
        Self::parse(&format!("{}://{host}", self.0.scheme())).as_ref() == Some(self)
    }

    /// A web page can point its own name at this server (DNS rebinding), but not a loopback name.
    pub fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            other => other == Some(Host::Domain("localhost")),
        }
    }

    pub fn is_https(&self) -> bool {
        self.0.scheme() == "https"
    }

    pub fn port(&self) -> u16 {
        self.0.port_or_known_default().unwrap_or_default()
    }

    pub fn socket_url(&self, path: &str) -> String {
        self.to_string().replacen("http", "ws", 1) + path
    }
}

/// Parses `--public-origin`.
impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Self::parse(text) {
            Some(origin) if origin.0.scheme() == "https" || origin.is_loopback() => Ok(origin),
            Some(_) => {
                Err("the client uses http:// only with a loopback address; put a TLS proxy or a tunnel in front")
            }
            None => Err("it must be https://HOST[:PORT], without a path"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}
