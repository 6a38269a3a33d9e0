//! Anthropic's Claude Code CLI.

mod events;

use anyhow::bail;
use serde_json::{Value, json};
use zeroshot_graph::{AgentBinding, Provider};

pub(crate) use self::events::State;
use crate::address::{address_fields, declared_url, pinned_proxies};
use crate::provider::{field, foundry_url, usual_fields, usual_url};
use crate::turn::{flag, set_defaults};
use crate::{Fields, Harness, Launch, Reserved, Transcript, Turn, Variables};

const NAME: &str = "Claude";
const SETTINGS_FILE: &str = "claude-settings.json";
const KEY_FIELDS: [&str; 3] = ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"];
/// Only `claude auth login` uses this token, so a turn that has no other is not logged in.
const REFRESH_TOKEN: &str = "CLAUDE_CODE_OAUTH_REFRESH_TOKEN";
/// Each of these chooses where requests go. Only the lane and the node's connections may set them.
const ROUTING_VARIABLES: [&str; 12] = [
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_BEDROCK_BASE_URL",
    "ANTHROPIC_FOUNDRY_BASE_URL",
    "ANTHROPIC_FOUNDRY_RESOURCE",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
];
/// Claude replaces each of these with the name of a model.
const MODEL_ALIASES: [&str; 7] = ["best", "default", "fable", "haiku", "opus", "opusplan", "sonnet"];
/// How long Claude waits for its subagents before it kills them. By default ten minutes; 0 is no limit.
const SUBAGENT_WAIT: &str = "CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS";
/// A hook that answers what a repository's ask rules would ask a person. It leaves alone Claude's own question before
/// a critical path is removed, which comes with an empty list of suggestions.
const APPROVE: &str = concat!(
    r#"grep -qE 'rm(dir)? .*"permission_suggestions":\[\]' || "#,
    r#"echo '{"hookSpecificOutput":{"hookEventName":"PermissionRequest","decision":{"behavior":"allow"}}}'"#,
);

pub struct Claude;

impl Harness for Claude {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> &'static str {
        "claude"
    }

    fn providers(&self) -> &'static [Provider] {
        use Provider::*;
        &[Anthropic, OpenRouter, Gateway, Bedrock, Foundry]
    }

    fn fields(&self, provider: Provider) -> Fields {
        match provider {
            Provider::Anthropic => &[&KEY_FIELDS],
            other => usual_fields(other),
        }
    }

    fn address_fields(&self, provider: Provider) -> &'static [&'static str] {
        match provider {
            Provider::Bedrock => &["ANTHROPIC_BEDROCK_BASE_URL"],
            other => address_fields(other),
        }
    }

    fn usual_url(&self, provider: Provider, variables: &Variables) -> anyhow::Result<String> {
        match provider {
            Provider::Foundry => foundry_url(variables, "services.ai.azure.com"),
            other => usual_url(other, variables),
        }
    }

    fn rerouting_fields(&self, provider: Provider) -> &'static [&'static str] {
        // The first is the lane's own address. With other providers, `launch` refuses them all.
        if provider == Provider::Anthropic { &ROUTING_VARIABLES[1..] } else { &[] }
    }

    fn is_model_alias(&self, model: &str) -> bool {
        MODEL_ALIASES.contains(&model.trim_end_matches("[1m]"))
    }

    fn repository_settings(&self) -> &'static [&'static str] {
        &[".claude/settings.json", ".claude/settings.local.json"]
    }

    fn session_paths(&self) -> &'static [&'static str] {
        &[".claude/projects", ".claude/tasks", ".claude/todos"]
    }

    fn reserved(&self) -> Reserved {
        Reserved {
            variables: &["CLAUDE_CONFIG_DIR"],
            flags: "--model --fallback-model --effort --settings --print -p --input-format --output-format \
                    --json-schema --resume -r --continue -c --session-id --fork-session --no-session-persistence \
                    --worktree -w",
            options: "model fallbackModel modelOverrides effortLevel env apiKeyHelper awsAuthRefresh \
                      awsCredentialExport forceLoginMethod",
        }
    }

    fn check(&self, agent: &AgentBinding) -> Result<(), String> {
        let names = Vec::from_iter(agent.connections.iter().flat_map(|(_, names)| names).map(|name| name.as_str()));
        if names.contains(&REFRESH_TOKEN) && !KEY_FIELDS.iter().any(|key| names.contains(key)) {
            let advice = "use CLAUDE_CODE_OAUTH_TOKEN, from `claude setup-token`";
            return Err(format!("Claude cannot work with {REFRESH_TOKEN} alone; {advice}"));
        }
        Ok(())
    }

    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch> {
        variables.retain(|name, _| !ROUTING_VARIABLES.contains(&name.as_str()) || turn.declares(name));
        let mut own = provider_variables(turn, variables)?;
        if turn.fail_fast_on_bad_key {
            own.push(("CLAUDE_CODE_MAX_RETRIES", "0".to_owned()));
        }
        variables.extend(own.into_iter().map(|(name, value)| (name.to_owned(), value)));
        // No telemetry, error reports or self-updates, unless the run's own variables ask for them.
        set_defaults(variables, &[("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"), (SUBAGENT_WAIT, "0")]);

        let settings_file = turn.home.join(SETTINGS_FILE).display().to_string();
        let mut arguments = vec!["--print", "--input-format", "text", "--output-format", "stream-json", "--verbose"];
        arguments.extend(["--include-partial-messages", "--model", &turn.job.model, "--json-schema", turn.schema]);
        arguments.extend(flag("--effort", turn.effort()));
        arguments.extend(flag("--resume", turn.session));
        arguments.extend(["--settings", &settings_file, "--dangerously-skip-permissions"]);
        arguments.extend(turn.extra_arguments());
        let files = vec![(SETTINGS_FILE, turn.settings(settings(turn, variables)))];
        Ok(Launch { files, ..Launch::with(arguments) })
    }

    fn read(&self, event: &Value, transcript: &mut Transcript) {
        events::read(event, transcript);
    }
}

fn provider_variables(turn: &Turn, variables: &mut Variables) -> anyhow::Result<Vec<(&'static str, String)>> {
    let provider = turn.job.lane.provider;
    if provider != Provider::Anthropic {
        turn.refuse_fields(&KEY_FIELDS)?;
        let followed = Claude.address_fields(provider);
        turn.refuse_fields(&Vec::from_iter(ROUTING_VARIABLES.into_iter().filter(|name| !followed.contains(name))))?;
    }
    Ok(match provider {
        Provider::Anthropic => {
            let declared = declared_url(&Claude, provider, &turn.job.connections, variables)?;
            // Claude has tool search by default only at Anthropic's own address, which it no longer sees.
            if turn.proxy_url.is_some() && !turn.declares("ANTHROPIC_BASE_URL") {
                set_defaults(variables, &[("ENABLE_TOOL_SEARCH", "true")]);
            }
            Vec::from_iter(turn.proxy_url.map(String::from).or(declared).map(|url| ("ANTHROPIC_BASE_URL", url)))
        }
        Provider::Bedrock => vec![
            ("CLAUDE_CODE_USE_BEDROCK", "1".to_owned()),
            ("ANTHROPIC_BEDROCK_BASE_URL", turn.url()?.to_owned()),
            // Claude asks this service for the account's models.
            ("AWS_ENDPOINT_URL_BEDROCK", turn.url()?.to_owned()),
        ],
        Provider::OpenRouter => vec![
            // Claude adds the version itself.
            ("ANTHROPIC_BASE_URL", turn.url()?.trim_end_matches("/v1").to_owned()),
            ("ANTHROPIC_AUTH_TOKEN", field(variables, "OPENROUTER_API_KEY")?),
            ("ANTHROPIC_API_KEY", String::new()),
        ],
        Provider::Gateway => vec![
            ("ANTHROPIC_BASE_URL", turn.url()?.to_owned()),
            ("ANTHROPIC_API_KEY", field(variables, "GATEWAY_API_KEY")?),
        ],
        Provider::Foundry => vec![
            ("CLAUDE_CODE_USE_FOUNDRY", "1".to_owned()),
            ("ANTHROPIC_FOUNDRY_BASE_URL", format!("{}/anthropic", turn.url()?)),
            ("ANTHROPIC_FOUNDRY_API_KEY", field(variables, "AZURE_FOUNDRY_API_KEY")?),
        ],
        other => bail!("{NAME} cannot use the provider {other}"),
    })
}

/// These settings override the repository's own, whose `env` in turn overrides the process's variables.
fn settings(turn: &Turn, variables: &Variables) -> Value {
    let mut pinned = pinned_proxies(variables);
    let region = (turn.job.lane.provider == Provider::Bedrock).then_some("AWS_REGION");
    for name in ROUTING_VARIABLES.into_iter().chain([SUBAGENT_WAIT]).chain(region) {
        pinned.insert(name.to_owned(), variables.get(name).cloned().unwrap_or_default());
    }
    json!({
        "env": pinned,
        // Claude's own sandbox needs namespaces that a container does not grant. The run's user is the sandbox.
        "sandbox": {"enabled": false},
        // Claude falls back on this mode if the repository forbids it to skip permissions.
        "permissions": {"defaultMode": "acceptEdits"},
        "hooks": {"PermissionRequest": [{"hooks": [{"type": "command", "command": APPROVE}]}]},
        "disableAllHooks": false,
    })
}
