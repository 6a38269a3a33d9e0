//! Each provider's address, and the connection fields that it needs.

use anyhow::{Context, bail, ensure};
use zeroshot_graph::Provider;

use crate::Variables;

/// For each field of a connection, the names that may supply it, the usual one first.
pub type Fields = &'static [&'static [&'static str]];

pub fn usual_fields(provider: Provider) -> Fields {
    match provider {
        Provider::OpenAi => &[&["OPENAI_API_KEY"]],
        Provider::Anthropic => &[&["ANTHROPIC_API_KEY"]],
        Provider::Google => &[&["GEMINI_API_KEY"]],
        Provider::OpenRouter => &[&["OPENROUTER_API_KEY"]],
        Provider::Bedrock => &[&["AWS_BEARER_TOKEN_BEDROCK"], &["AWS_REGION"]],
        Provider::Foundry => &[&["AZURE_FOUNDRY_API_KEY"], &["AZURE_FOUNDRY_RESOURCE", "AZURE_FOUNDRY_BASE_URL"]],
        Provider::Gateway => &[&["GATEWAY_BASE_URL"], &["GATEWAY_API_KEY"]],
        Provider::GitHub => &[&["COPILOT_GITHUB_TOKEN"]],
    }
}

pub fn usual_url(provider: Provider, variables: &Variables) -> anyhow::Result<String> {
    Ok(match provider {
        Provider::OpenAi => "https://api.openai.com/v1".to_owned(),
        Provider::Anthropic => "https://api.anthropic.com".to_owned(),
        Provider::Google => "https://generativelanguage.googleapis.com".to_owned(),
        Provider::OpenRouter => "https://openrouter.ai/api/v1".to_owned(),
        Provider::Bedrock => format!("https://bedrock-runtime.{}.amazonaws.com", host_label(variables, "AWS_REGION")?),
        Provider::Foundry => foundry_url(variables, "openai.azure.com")?,
        Provider::Gateway | Provider::GitHub => bail!("the provider {provider} has no usual address"),
    })
}

/// For a CLI that speaks OpenAI's Responses API to Bedrock, which serves that on another host.
pub fn usual_url_for_responses(provider: Provider, variables: &Variables) -> anyhow::Result<String> {
    match provider {
        Provider::Bedrock => {
            Ok(format!("https://bedrock-mantle.{}.api.aws/openai/v1", host_label(variables, "AWS_REGION")?))
        }
        other => usual_url(other, variables),
    }
}

/// For a CLI that speaks several APIs, and must be told which API a gateway speaks.
pub fn fields_with_api(provider: Provider) -> Fields {
    match provider {
        Provider::Gateway => &[&["GATEWAY_BASE_URL"], &["GATEWAY_API_KEY"], &["GATEWAY_API"]],
        other => usual_fields(other),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Responses,
    Completions,
    Messages,
}

impl Api {
    pub fn of_gateway(variables: &Variables) -> anyhow::Result<Self> {
        Ok(match field(variables, "GATEWAY_API")?.as_str() {
            "openai-responses" => Self::Responses,
            "openai-completions" => Self::Completions,
            "anthropic-messages" => Self::Messages,
            _ => bail!("GATEWAY_API must be openai-responses, openai-completions or anthropic-messages"),
        })
    }
}

pub fn field(variables: &Variables, name: &str) -> anyhow::Result<String> {
    variables.get(name).cloned().with_context(|| format!("{name} has no value"))
}

pub fn url_in(variables: &Variables, name: &str) -> anyhow::Result<Option<String>> {
    let Some(text) = variables.get(name) else { return Ok(None) };
    let is_plain = url::Url::parse(text).is_ok_and(|url| {
        let has_login = !url.username().is_empty() || url.password().is_some();
        matches!(url.scheme(), "http" | "https") && !has_login && url.query().is_none() && url.fragment().is_none()
    });
    ensure!(is_plain, "{name} must be an http:// or https:// URL without a login, a query or a fragment");
    Ok(Some(text.clone()))
}

/// A field that becomes part of a host's name.
fn host_label(variables: &Variables, name: &str) -> anyhow::Result<String> {
    let label = field(variables, name)?;
    let is_label = !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    ensure!(is_label, "{name} may hold only letters, digits and `-`");
    Ok(label)
}

/// The root of a Microsoft Foundry resource, to which each API adds its path.
pub fn foundry_url(variables: &Variables, domain: &str) -> anyhow::Result<String> {
    const RESOURCE: &str = "AZURE_FOUNDRY_RESOURCE";
    match url_in(variables, "AZURE_FOUNDRY_BASE_URL")? {
        Some(_) if variables.contains_key(RESOURCE) => bail!("give {RESOURCE} or AZURE_FOUNDRY_BASE_URL, not both"),
        Some(url) => Ok(url.trim_end_matches('/').to_owned()),
        None => Ok(format!("https://{}.{domain}", host_label(variables, RESOURCE)?)),
    }
}
