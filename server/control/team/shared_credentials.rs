//! Keeps the organization's forge credentials and model keys from its members. A member's run may check out, deliver and
//! reach its models with them, but nothing that the member chose may read one or receive it, unless an admin has opened
//! its connection to runs.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;
use zeroshot_agents::{Access, connections_of, is_model_key, key_fields};
use zeroshot_graph::{Binding, Lane};
use zeroshot_protocol::forge::{ForgeKind, Project};
use zeroshot_protocol::secrets::{Declared, Secret};
use zeroshot_protocol::source::Host;
use zeroshot_protocol::submission::Submission;

use super::{CredentialKind, github_apps};
use crate::error::ServiceError;

/// These two settings are fields of the connection, since fields are all that the client can store.
const OPEN_FIELD: &str = "ZEROSHOT_OPEN_TO_RUNS";
pub(super) const FORGE_FIELD: &str = "ZEROSHOT_FORGE_URL";

/// Some hosts take a token as the user name.
const GIT_LOGIN: [&str; 2] = ["GIT_USERNAME", "GIT_PASSWORD"];

/// What an admin has allowed for one connection.
pub struct Policy {
    is_open: bool,
    /// The origin to which its credential may be sent, besides the public forges.
    forge: Option<String>,
}

impl Policy {
    pub fn of(fields: &BTreeMap<String, Secret>) -> Result<Self, ServiceError> {
        let setting = |name: &str| fields.get(name).map(|value| value.expose().trim());
        let is_open = match setting(OPEN_FIELD) {
            None | Some("false") => false,
            Some("true") => true,
            Some(_) => return Err(ServiceError::invalid(format!("{OPEN_FIELD} must be true or false"))),
        };
        let not_a_url = || ServiceError::invalid(format!("{FORGE_FIELD} must have the form https://HOST"));
        let forge = setting(FORGE_FIELD).map(|url| https_origin(url).ok_or_else(not_a_url)).transpose()?;
        Ok(Self { is_open, forge })
    }

    /// The origin that the connection names.
    pub fn forge(&self) -> Option<&str> {
        self.forge.as_deref()
    }

    pub fn names_other_host(&self, origin: &str) -> bool {
        self.forge.as_ref().is_some_and(|own| own != origin)
    }

    /// Whether the project is on the connection's own host.
    pub fn is_for(&self, project: &Project) -> bool {
        https_origin(&project.base).as_deref() == Some(self.forge.as_deref().unwrap_or(project.kind.public_base()))
    }

    /// Refuses a member's run that declares the fields `names` of this connection where the member could get them.
    pub fn check_declared(
        &self,
        key: &str,
        names: &BTreeSet<String>,
        submission: &Submission,
    ) -> Result<(), ServiceError> {
        for name in self.protected(names) {
            if let Some(why) = exposure_of(key, name, submission) {
                return Err(refusal(key, name, &why, &format!("{OPEN_FIELD}=true")));
            }
            if let Some(origin) = recipient_of(key, name, submission)
                && !self.may_send(name, &origin)
            {
                let why = format!("this run would send it to {origin}");
                return Err(refusal(key, name, &why, &format!("{FORGE_FIELD}, the address of its forge")));
            }
        }
        Ok(())
    }

    /// Refuses a run whose setup a member controls. A setup is root beside the worker, which holds every secret of the run.
    pub fn check_for_setup(&self, key: &str, names: &BTreeSet<String>) -> Result<(), ServiceError> {
        let why = "this run's setup hook could read it as root";
        match self.protected(names).next() {
            Some(name) => Err(refusal(key, name, why, &format!("{OPEN_FIELD}=true"))),
            None => Ok(()),
        }
    }

    fn may_send(&self, name: &str, origin: &str) -> bool {
        // Most tokens for Gitea are for a server of one's own, and must not reach the public one.
        if name == ForgeKind::Gitea.token_field() {
            return self.forge.as_deref().unwrap_or(ForgeKind::Gitea.public_base()) == origin;
        }
        self.forge.as_deref() == Some(origin)
            || [ForgeKind::GitHub, ForgeKind::GitLab].iter().any(|forge| forge.public_base() == origin)
    }

    fn protected<'a>(&self, names: &'a BTreeSet<String>) -> impl Iterator<Item = &'a str> {
        names
            .iter()
            .map(String::as_str)
            .filter(|name| !self.is_open && (is_forge_credential(name) || is_model_key(name)))
    }
}

fn is_forge_credential(name: &str) -> bool {
    GIT_LOGIN.contains(&name)
        || ["GITHUB_TOKEN", github_apps::KEY_FIELD].contains(&name)
        || CredentialKind::ALL.iter().any(|kind| kind.secret_field() == name)
}

/// How a hook, an agent or a host of the member's choosing would get the field.
fn exposure_of(key: &str, name: &str, submission: &Submission) -> Option<String> {
    for (hooks_key, names) in submission.environment.connections.iter() {
        if hooks_key == key && names.iter().any(|declared| declared.as_str() == name) {
            return Some("this run's hooks would get it".to_owned());
        }
    }
    for (node, binding) in &submission.runtime.nodes {
        let Binding::Agent(agent) = binding else { continue };
        let connections = connections_of(agent, &submission.runtime);
        if connections.get(key).is_some_and(|names| names.contains(name))
            && let Some(how) = exposure_in_lane(key, name, submission.runtime.lane_of(agent), &connections)
        {
            return Some(format!("the agent of node {node} {how}"));
        }
    }
    None
}

/// `None` if the proxy holds the field, and only the field's own connection says where it goes.
fn exposure_in_lane(key: &str, name: &str, lane: &Lane, connections: &Declared) -> Option<String> {
    let harness = zeroshot_agents::named(lane.harness.as_str()).ok();
    let Some(harness) = harness.filter(|harness| key_fields(*harness, lane.provider).contains(&name)) else {
        return Some("would get it".to_owned());
    };
    if let Access::Direct { field } = Access::of(harness, lane.provider, connections) {
        return Some(format!("would get it, since a lane with {field} cannot be proxied"));
    }
    let mut elsewhere = connections.iter().filter(|(other, _)| *other != key).flat_map(|(_, names)| names);
    let is_address =
        |field: &&String| *field == "AWS_REGION" || harness.address_fields(lane.provider).contains(&field.as_str());
    elsewhere.find(is_address).map(|field| format!("would have it sent by the {field} of another connection"))
}

/// The origin to which checkout or delivery would send the field. SSH never sends its private key.
fn recipient_of(key: &str, name: &str, submission: &Submission) -> Option<String> {
    let source = &submission.source;
    if GIT_LOGIN.contains(&name) && source.connection() == Some(key) {
        return match source.host()? {
            Host::Https { origin, .. } => Some(origin),
            Host::Ssh { .. } => None,
        };
    }
    let project = source.project().filter(|project| project.kind.token_field() == name)?;
    Some(https_origin(&project.base).unwrap_or(project.base))
}

fn https_origin(url: &str) -> Option<String> {
    let url = Url::parse(url).ok().filter(|url| url.scheme() == "https")?;
    Some(url.origin().ascii_serialization())
}

fn refusal(key: &str, name: &str, why: &str, setting: &str) -> ServiceError {
    let purpose = if is_model_key(name) { "the model proxy" } else { "checkout and delivery on its forge" };
    ServiceError::Forbidden(format!(
        "{name} of the organization's connection {key} is only for {purpose}, and {why}. \
         Store a connection {key} of your own, or ask an admin to set the organization's again with the field {setting}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gitea_token_has_one_host_and_codeberg_gets_no_other_token() {
        let hosts_of = |name: &str, forge: Option<&str>| {
            let policy = Policy { is_open: false, forge: forge.map(String::from) };
            ["https://git.test", "https://codeberg.org", "https://github.com"].map(|host| policy.may_send(name, host))
        };
        assert_eq!(hosts_of("GITEA_TOKEN", None), [false, true, false]);
        assert_eq!(hosts_of("GITEA_TOKEN", Some("https://git.test")), [true, false, false]);
        assert_eq!(hosts_of("GH_TOKEN", None), [false, false, true]);
    }
}
