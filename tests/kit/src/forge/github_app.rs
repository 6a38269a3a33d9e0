//! A GitHub App's two routes, after <https://docs.github.com/apps/creating-github-apps/authenticating-with-a-github-app>.
//!
//! Checked against that page: the routes, the parameter `repositories` and the token's lifetime. Not checked: the words
//! of errors. OpenSSL makes the key, and verifies each signature.

use std::fs;
use std::process::Command;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{Call, Reply};
use crate::process::stdout_of;
use crate::service::header;

const ID: u64 = 4242;
const INSTALLATION: &str = "77";

pub struct App {
    folder: TempDir,
    pub is_installed: bool,
    /// What the answer says of each new token.
    pub lifetime: Duration,
    pub minted: Vec<String>,
    /// How many of those have expired.
    pub expired: usize,
}

impl App {
    pub fn create() -> Self {
        let folder = TempDir::new().unwrap();
        stdout_of(
            Command::new("openssl").args(["genrsa", "-traditional", "-out", "key.pem", "2048"]).current_dir(&folder),
        );
        Self { folder, is_installed: true, lifetime: Duration::from_hours(1), minted: Vec::new(), expired: 0 }
    }

    /// The fields of its connection.
    pub fn fields(&self) -> Value {
        let key = fs::read_to_string(self.folder.path().join("key.pem")).unwrap();
        json!({"GITHUB_APP_ID": ID.to_string(), "GITHUB_APP_PRIVATE_KEY": key})
    }

    pub fn expire_tokens(&mut self) {
        self.expired = self.minted.len();
    }

    pub(super) fn valid_tokens(&self) -> &[String] {
        &self.minted[self.expired..]
    }

    /// `None` for another route.
    pub(super) fn answer(&mut self, call: &Call) -> Option<Reply> {
        let is_minting = match (call.method(), &call.path[..]) {
            ("GET", ["repos", "acme", "app", "installation"]) => false,
            ("POST", ["app", "installations", INSTALLATION, "access_tokens"]) => true,
            _ => return None,
        };
        let jwt = header(call.request, "authorization").strip_prefix("Bearer ").unwrap_or_default();
        Some(if self.verify(jwt).is_none() {
            Reply::error(401, "A JSON web token could not be decoded")
        } else if !self.is_installed {
            Reply::error(404, "Not Found")
        } else if !is_minting {
            Reply::ok(json!({"id": INSTALLATION.parse::<u64>().unwrap()}))
        } else if call.body["repositories"] != json!(["app"]) {
            Reply::error(422, "This mock gives tokens only for its one repository")
        } else {
            let token = format!("ghs_madeUp0123456789number{}", self.minted.len());
            self.minted.push(token.clone());
            let expires_at = humantime::format_rfc3339_seconds(SystemTime::now() + self.lifetime).to_string();
            Reply::new(201, json!({"token": token, "expires_at": expires_at}))
        })
    }

    fn verify(&self, jwt: &str) -> Option<()> {
        let (message, signature) = jwt.rsplit_once('.')?;
        let (head, claims) = message.split_once('.')?;
        let decode = |part: &str| serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok();
        let claims = decode(claims)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let is_current = claims["iat"].as_u64()? <= now && (now..=now + 600).contains(&claims["exp"].as_u64()?);

        fs::write(self.folder.path().join("message"), message).unwrap();
        fs::write(self.folder.path().join("signature"), BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?).unwrap();
        let arguments = ["dgst", "-sha256", "-prverify", "key.pem", "-signature", "signature", "message"];
        let is_signed =
            Command::new("openssl").args(arguments).current_dir(&self.folder).output().unwrap().status.success();
        (decode(head)?["alg"] == "RS256" && claims["iss"] == ID && is_current && is_signed).then_some(())
    }
}
