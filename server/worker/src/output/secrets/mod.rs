//! Which of a run's values, and which parts of them, are secret.

mod address;
mod names;
mod pairs;
mod parts;
mod shapes;
#[cfg(test)]
mod tests;

use zeroshot_agents::Variables;
use zeroshot_protocol::secrets::Secrets;

use self::address::is_address;
use self::names::{Role, role_of};
use self::parts::{Certainty, Parts};
use super::Redactor;
use super::encodings::SHORTEST_SECRET;

/// Every value that a log must not show.
pub struct Confidential(Vec<Entry>);

struct Entry {
    /// The name under which the user knows the secret.
    name: String,
    value: String,
    /// Finding it in a text shows that the text holds a credential.
    is_credential: bool,
}

impl Confidential {
    pub fn of(secrets: &Secrets, network: &Variables) -> Self {
        let fields = secrets.connections.values().flatten().map(|(name, value)| (name.as_str(), value.expose()));
        let token = secrets.github_token.iter().map(|token| ("GH_TOKEN", token.expose()));
        let mut confidential = Self(Vec::new());
        for (name, value) in fields.chain(token).filter(|(name, value)| !is_public(name, value)) {
            confidential.add_field(name, value.trim_start_matches('\u{feff}').trim());
        }
        for (name, proxy) in network.iter().filter(|(name, _)| name.ends_with("_PROXY")) {
            for (password, certainty) in Parts::of_proxy(proxy).found {
                confidential.add(&format!("The password in {name}"), password, certainty);
            }
        }
        confidential
    }

    /// For a secret that is of no use by the time that anything is published, and so is only kept out of the log.
    pub fn add_short_lived(&mut self, value: &str) {
        self.add("A token of the model proxy", value.to_owned(), Certainty::Possible);
    }

    fn add_field(&mut self, name: &str, value: &str) {
        let role = role_of(name, value);
        // A field with an unknown name is a secret. An address tells by itself what is secret in it.
        let is_presumed_secret = role == Role::Unknown && !is_address(value) && !shapes::is_setting(value);
        let parts = Parts::of(if is_presumed_secret { Role::Secret } else { role }, value).found;
        // Such as `postgres://postgres:postgres@localhost/test`, which any CI file may have.
        let is_stock_login = shapes::is_local_address(value) && parts.iter().all(|(part, _)| shapes::is_common(part));
        let is_setting = parts.is_empty() && is_setting(role, value) || is_stock_login;
        self.add(name, value.to_owned(), if is_setting { Certainty::Possible } else { Certainty::Certain });
        for (part, certainty) in parts.into_iter().filter(|(part, _)| part.len() >= SHORTEST_SECRET) {
            self.add(name, part, certainty);
        }
    }

    fn add(&mut self, name: &str, value: String, certainty: Certainty) {
        let is_credential = certainty == Certainty::Certain && !shapes::is_common(&value);
        self.0.push(Entry { name: name.to_owned(), value, is_credential });
    }

    /// Masks whatever may be secret.
    pub fn log_redactor(&self) -> anyhow::Result<Redactor> {
        Redactor::new(self.0.iter().map(|entry| entry.value.as_str()))
    }

    /// Masks credentials, and no settings or ordinary words.
    pub fn credential_redactor(&self) -> anyhow::Result<Redactor> {
        let credentials = self.0.iter().filter(|entry| entry.is_credential);
        Redactor::named(credentials.map(|entry| (entry.name.as_str(), entry.value.as_str())))
    }

    /// The names of the secrets that are too short to be masked.
    pub fn unmasked(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|entry| entry.value.len() < SHORTEST_SECRET).map(|entry| entry.name.as_str())
    }
}

/// Fields that even a log may show. Some hosts take a token as the user name, hence the length.
fn is_public(name: &str, value: &str) -> bool {
    matches!(name, "AWS_REGION" | "GATEWAY_API" | "GIT_SSH_KNOWN_HOSTS") || name == "GIT_USERNAME" && value.len() < 20
}

/// Whether a whole value, in which no credential was found, is plainly a setting.
fn is_setting(role: Role, value: &str) -> bool {
    let has_the_form = is_address(value) || shapes::is_setting(value) || value.starts_with("-----BEGIN CERTIFICATE");
    match role {
        Role::Secret => shapes::is_path(value),
        Role::KeyId => !shapes::looks_random(value),
        Role::Setting => has_the_form || shapes::is_uuid(value) || !value.split_whitespace().any(shapes::looks_random),
        Role::Unknown => has_the_form,
    }
}
