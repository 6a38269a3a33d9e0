//! A GitHub App, which signs in with its private key and gets tokens that last an hour.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use reqwest::Method;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::forge::Project;

use super::GitHub;
use crate::{Access, Error, Forge, Result};

/// GitHub refuses a JWT that is issued in its future, or lasts over ten minutes. These allow for a clock that is off.
const ISSUED_EARLIER: Duration = Duration::from_secs(60);
const JWT_LIFETIME: Duration = Duration::from_secs(5 * 60);
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(60 * 60);

pub struct GitHubApp {
    /// Its app ID or its client ID.
    issuer: Value,
    key: RsaKeyPair,
}

#[derive(Clone)]
pub struct InstallationToken {
    pub token: String,
    pub expires_at: SystemTime,
}

impl GitHubApp {
    /// The error never shows the key.
    pub fn new(id: &str, private_key: &str) -> Result<Self> {
        let id = id.trim();
        let issuer = id.parse::<u64>().map_or_else(|_| json!(id), |number| json!(number));
        let unreadable =
            || Error::Denied("the app's private key is not an RSA key in PEM form, as GitHub gives it".into());
        let der = decode_pem(private_key).ok_or_else(unreadable)?;
        let key = RsaKeyPair::from_der(&der).or_else(|_| RsaKeyPair::from_pkcs8(&der)).map_err(|_| unreadable())?;
        Ok(Self { issuer, key })
    }

    /// Reads the trusted certificates from disk.
    pub fn sign_in(&self, project: &Project, network: &BTreeMap<String, String>) -> Result<AppSession> {
        let access = Access { token: self.jwt(SystemTime::now())?, network: network.clone() };
        GitHub::connect(project, &access).map(AppSession)
    }

    fn jwt(&self, now: SystemTime) -> Result<String> {
        let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let claims =
            json!({"iat": seconds(now - ISSUED_EARLIER), "exp": seconds(now + JWT_LIFETIME), "iss": self.issuer});
        let parts = [json!({"alg": "RS256", "typ": "JWT"}), claims];
        let message = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public().modulus_len()];
        let signing = self.key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message.as_bytes(), &mut signature);
        signing.map_err(|_| Error::Denied("the app's private key cannot sign".into()))?;
        Ok(format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
    }
}

/// A form or a shell may have turned the key's line breaks into spaces or into `\n`.
fn decode_pem(text: &str) -> Option<Vec<u8>> {
    let body = text.split("-----").nth(2)?.replace("\\n", "").replace("\\r", "");
    BASE64_STANDARD.decode(String::from_iter(body.split_whitespace())).ok()
}

/// The app itself, for a few minutes and one repository.
pub struct AppSession(GitHub);

impl AppSession {
    /// A token for that repository alone. `None` if the app is not installed there.
    pub async fn mint_token(&self) -> Result<Option<InstallationToken>> {
        #[derive(Deserialize)]
        struct Installation {
            id: u64,
        }
        #[derive(Deserialize)]
        struct Minted {
            token: String,
            expires_at: String,
        }

        let GitHub { api, repo, name, .. } = &self.0;
        let Some(Installation { id }) = api.find(&format!("{repo}/installation")).await? else { return Ok(None) };
        let latest = SystemTime::now() + MAX_TOKEN_LIFETIME;
        let path = format!("/app/installations/{id}/access_tokens");
        let Minted { token, expires_at } =
            api.send(Method::POST, &path, &json!({"repositories": [name]})).await?.json()?;
        // By a clock that is behind GitHub's, the token would seem to last longer than it does.
        let expires_at = expires_at.parse::<jiff::Timestamp>().map_or(latest, |time| latest.min(time.into()));
        Ok(Some(InstallationToken { token, expires_at }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_however_it_was_pasted() {
        let saved = "-----BEGIN RSA PRIVATE KEY-----\nAQID\nBA==\n-----END RSA PRIVATE KEY-----\n";
        for line_break in ["\n", "\r\n", " ", "", "\\n"] {
            assert_eq!(decode_pem(&format!("\u{feff}{}", saved.replace('\n', line_break))), Some(vec![1, 2, 3, 4]));
        }
        assert_eq!(decode_pem("AQIDBA=="), None);
    }
}
