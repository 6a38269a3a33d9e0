//! The cookies of team mode.

use axum::http::HeaderMap;
use axum::http::header::COOKIE;

use crate::config::Origin;
use crate::team::{DEVICE_COOKIE_LIFETIME, Kind};

#[derive(Clone, Copy)]
pub enum Cookie {
    Session,
    /// Shows that the user has signed in from this browser before. It outlasts a sign-out.
    Device,
}

impl Cookie {
    pub fn read<'a>(self, headers: &'a HeaderMap, origin: &Origin) -> Option<&'a str> {
        let wanted = self.name(origin);
        let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
        let mut cookies = lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        cookies.find(|(name, _)| *name == wanted).map(|(_, value)| value)
    }

    /// The value for `Set-Cookie`. An empty `value` removes the cookie.
    pub fn header(self, origin: &Origin, value: &str) -> String {
        let age = match self {
            _ if value.is_empty() => 0,
            Self::Session => Kind::Cookie.lifetime().as_secs(),
            Self::Device => DEVICE_COOKIE_LIFETIME.as_secs(),
        };
        let secure = if origin.is_https() { "; Secure" } else { "" };
        format!("{}={value}; Max-Age={age}; Path=/; HttpOnly; SameSite=Lax{secure}", self.name(origin))
    }

    /// The name includes the port. Browsers share cookies between ports, so two tunnels would sign each other out.
    fn name(self, origin: &Origin) -> String {
        let prefix = if origin.is_https() { "__Host-" } else { "" };
        match self {
            Self::Session => format!("{prefix}zeroshot-{}", origin.port()),
            Self::Device => format!("{prefix}zeroshot-device-{}", origin.port()),
        }
    }
}
