//! Where a lane's key is sent: to the address that its node declares, or else to its provider.

use zeroshot_graph::Provider;
use zeroshot_protocol::secrets::Declared;

use crate::provider::url_in;
use crate::{Harness, Variables, key_fields};

const PROXY_VARIABLES: [[&str; 2]; 4] = [
    ["http_proxy", "HTTP_PROXY"],
    ["https_proxy", "HTTPS_PROXY"],
    ["all_proxy", "ALL_PROXY"],
    ["no_proxy", "NO_PROXY"],
];
/// Some programs take an address from these, but no lane does.
const UNUSED_FIELDS: [&str; 5] = [
    "AWS_ENDPOINT_URL",
    "AZURE_OPENAI_ENDPOINT",
    "COPILOT_PROVIDER_BASE_URL",
    "GEMINI_BASE_URL",
    "OPENROUTER_API_BASE",
];

/// The fields that give a provider another address. Of several that are declared, the first counts.
pub fn address_fields(provider: Provider) -> &'static [&'static str] {
    match provider {
        Provider::OpenAi => &["OPENAI_BASE_URL", "OPENAI_API_BASE"],
        Provider::Anthropic => &["ANTHROPIC_BASE_URL"],
        Provider::Google => &["GOOGLE_GEMINI_BASE_URL"],
        Provider::OpenRouter => &["OPENROUTER_BASE_URL"],
        // Each is for another of Bedrock's APIs, so a CLI can follow only one.
        Provider::Bedrock => {
            &["AWS_BEDROCK_BASE_URL", "ANTHROPIC_BEDROCK_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"]
        }
        Provider::Foundry => &["AZURE_FOUNDRY_BASE_URL", "AZURE_FOUNDRY_RESOURCE"],
        Provider::Gateway => &["GATEWAY_BASE_URL"],
        Provider::GitHub => &["COPILOT_GH_HOST", "COPILOT_API_URL"],
    }
}

fn is_address_field(name: &str) -> bool {
    UNUSED_FIELDS.contains(&name) || Provider::ALL.iter().any(|provider| address_fields(*provider).contains(&name))
}

/// Refuses an address that the CLI would ignore, and one that is not in the key's own connection, such as one of the
/// run's plain `variables`. Either way, the key might go to a host that it was not meant for.
pub fn check_address(
    harness: &dyn Harness,
    provider: Provider,
    connections: &Declared,
    variables: &[&str],
) -> Result<(), String> {
    // These providers have no default address, so every node declares its address.
    if matches!(provider, Provider::Gateway | Provider::Foundry) {
        return Ok(());
    }
    let followed = harness.address_fields(provider);
    let keys = key_fields(harness, provider);
    let mut with_key = Vec::new();
    let mut elsewhere = Vec::new();
    for names in connections.values() {
        let has_key = keys.iter().any(|key| names.contains(*key));
        let group = if has_key { &mut with_key } else { &mut elsewhere };
        group.extend(names.iter().map(String::as_str));
    }
    if let Some(name) = followed.iter().find(|name| elsewhere.contains(name)) {
        return Err(format!("{name} must be in the same connection as the key that goes to it"));
    }
    if followed.iter().any(|name| with_key.contains(name)) {
        return Ok(());
    }
    let beside_key = with_key.iter().find(|name| is_address_field(name));
    if let Some(name) = beside_key.or(elsewhere.iter().find(|name| address_fields(provider).contains(name))) {
        let advice = followed.first().map(|field| format!("; it follows {field}")).unwrap_or_default();
        return Err(format!("{} with the provider {provider} would ignore {name}{advice}", harness.program()));
    }
    match followed.iter().find(|name| variables.contains(name)) {
        Some(name) => Err(format!(
            "environment.variables.{name} cannot say where its key goes; list {name} in the key's connection instead"
        )),
        None => Ok(()),
    }
}

/// The URL that the node declares for its provider, without a slash at its end.
pub fn declared_url(
    harness: &dyn Harness,
    provider: Provider,
    connections: &Declared,
    variables: &Variables,
) -> anyhow::Result<Option<String>> {
    // Foundry's address is a resource, to which each CLI adds a domain of its own.
    if provider == Provider::Foundry {
        return Ok(None);
    }
    let is_declared = |name: &&&str| connections.values().any(|names| names.contains(**name));
    let Some(name) = harness.address_fields(provider).iter().find(is_declared) else { return Ok(None) };
    Ok(url_in(variables, name)?.map(|url| url.trim().trim_end_matches('/').to_owned()))
}

/// The run's proxy variables in lower and upper case. Unset ones are empty, so that a repository cannot add a proxy.
pub fn pinned_proxies(variables: &Variables) -> Variables {
    let mut pinned = Variables::new();
    for spellings in PROXY_VARIABLES {
        let either = spellings.iter().find_map(|name| variables.get(*name));
        for name in spellings {
            pinned.insert(name.to_owned(), variables.get(name).or(either).cloned().unwrap_or_default());
        }
    }
    pinned
}
