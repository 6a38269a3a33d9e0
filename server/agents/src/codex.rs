//! OpenAI's Codex CLI.

use anyhow::bail;
use serde_json::{Map, Value};
use zeroshot_graph::{AgentBinding, Provider};
use zeroshot_protocol::event::Level;

use crate::address::address_fields;
use crate::provider::{usual_fields, usual_url_for_responses};
use crate::reserved::after_flag;
use crate::transcript::{items, text, usage};
use crate::{Ending, Fields, Harness, Launch, Reserved, SchemaDialect, Transcript, Turn, Variables};

pub struct Codex;

impl Harness for Codex {
    fn name(&self) -> &'static str {
        "Codex"
    }

    fn program(&self) -> &'static str {
        "codex"
    }

    fn providers(&self) -> &'static [Provider] {
        use Provider::*;
        &[OpenAi, OpenRouter, Gateway, Bedrock, Foundry]
    }

    fn fields(&self, provider: Provider) -> Fields {
        match provider {
            Provider::OpenAi => &[&["OPENAI_API_KEY", "CODEX_API_KEY"]],
            other => usual_fields(other),
        }
    }

    fn address_fields(&self, provider: Provider) -> &'static [&'static str] {
        match provider {
            Provider::Bedrock => &["AWS_BEDROCK_BASE_URL"],
            other => address_fields(other),
        }
    }

    fn usual_url(&self, provider: Provider, variables: &Variables) -> anyhow::Result<String> {
        usual_url_for_responses(provider, variables)
    }

    fn session_paths(&self) -> &'static [&'static str] {
        &["sessions"]
    }

    fn reserved(&self) -> Reserved {
        Reserved {
            variables: &["CODEX_HOME"],
            flags: "--model -m --oss --local-provider --profile -p --json --experimental-json --output-schema \
                    --ephemeral --last --cd -C --sandbox -s",
            options: "model model_provider model_providers model_reasoning_effort profile openai_base_url \
                      chatgpt_base_url forced_login_method sqlite_home",
        }
    }

    fn check(&self, agent: &AgentBinding) -> Result<(), String> {
        let config = &agent.tuning.config;
        let mut arguments = config.args.iter().map(String::as_str);
        while let Some(argument) = arguments.next() {
            let setting = match after_flag(argument, "--config").or(after_flag(argument, "-c")) {
                Some("") => arguments.next().unwrap_or_default(),
                Some(setting) => setting,
                None => continue,
            };
            let key = setting.split_once('=').map_or(setting, |(key, _)| key);
            self.reserved()
                .check_options("harnessConfig.args", &Map::from_iter([(key.trim().to_owned(), Value::Null)]))?;
        }
        match config.options.iter().find(|(_, value)| as_toml(value).is_none()) {
            Some((key, _)) => Err(format!("harnessConfig.options: {key} holds a null, which TOML does not have")),
            None => Ok(()),
        }
    }

    fn schema_dialect(&self) -> SchemaDialect {
        SchemaDialect::Strict
    }

    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch> {
        turn.refuse_fields(self.reserved().variables)?;
        variables.insert("CODEX_HOME".to_owned(), turn.home.display().to_string());
        let mut settings = provider_settings(turn)?;
        // A login shell would reset PATH and lose $ZEROSHOT_TOOLS/bin.
        settings.push("allow_login_shell=false".to_owned());
        // If Codex cannot send its analytics, it also waits five seconds before it exits.
        settings.push("analytics.enabled=false".to_owned());
        // Each new home would download the whole catalogue of plugins.
        settings.push("features.plugins=false".to_owned());
        if let Some(effort) = turn.job.effort {
            settings.push(format!("model_reasoning_effort=\"{effort}\""));
        }
        settings.extend(turn.job.tuning.config.options.iter().flat_map(|(key, value)| settings_in(key, value)));

        let schema_file = turn.schema_file.display().to_string();
        // Codex's own sandbox needs namespaces that a container does not grant. The run's user is the sandbox.
        let mut arguments = vec!["exec", "--dangerously-bypass-approvals-and-sandbox"];
        arguments.extend(settings.iter().flat_map(|setting| ["--config", setting]));
        arguments.extend(turn.extra_arguments());
        arguments.extend([
            "--json",
            "--model",
            &turn.job.model,
            "--skip-git-repo-check",
            "--output-schema",
            &schema_file,
        ]);
        if let Some(session) = turn.session {
            arguments.extend(["resume", session]);
        }
        arguments.push("-");
        Ok(Launch::with(arguments))
    }

    fn read(&self, event: &Value, transcript: &mut Transcript) {
        match text(&event["type"]) {
            "thread.started" => transcript.session = event["thread_id"].as_str().map(String::from),
            "turn.started" => transcript.log(Level::Debug, "Codex turn started"),
            "item.started" | "item.updated" => read_item(&event["item"], false, transcript),
            "item.completed" => read_item(&event["item"], true, transcript),
            "error" => {
                let message = text(&event["message"]);
                transcript.log(Level::Warn, format!("Codex: {message}"));
                transcript.last_error = Some(message.to_owned());
            }
            "turn.completed" => {
                transcript.log(Level::Debug, "Codex turn completed");
                let names = ["input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens"];
                transcript.session_tokens = usage(&event["usage"], names);
                transcript.ending = Some(transcript.take_answer());
            }
            "turn.failed" => {
                transcript.log(Level::Debug, "Codex turn failed");
                let message = event["error"]["message"].as_str().or(transcript.last_error.as_deref());
                let message = message.unwrap_or("its turn failed, and it did not say why").to_owned();
                transcript.last_error = Some(message.clone());
                transcript.ending = Some(Ending::Failed(message));
            }
            _ => {}
        }
    }

    fn may_retry(&self, transcript: &Transcript) -> bool {
        // Codex has tried a refused key six times by now.
        !transcript.last_error.as_ref().is_some_and(|error| error.contains("status 401"))
    }
}

fn provider_settings(turn: &Turn) -> anyhow::Result<Vec<String>> {
    let custom = |id: &str, name: &str, url: &str, key: &str| {
        let settings = [("name", name), ("base_url", url), ("env_key", key), ("wire_api", "responses")];
        // A JSON string is also a TOML string.
        let settings =
            settings.map(|(setting, value)| format!("model_providers.{id}.{setting}={}", Value::from(value)));
        [format!("model_provider=\"{id}\"")].into_iter().chain(settings).collect::<Vec<_>>()
    };
    if turn.job.lane.provider != Provider::OpenAi {
        turn.refuse_fields(&["OPENAI_API_KEY", "CODEX_API_KEY"])?;
    }
    let url = turn.url()?;
    Ok(match turn.job.lane.provider {
        // The built-in provider would first try WebSockets for seconds, which the proxy does not serve.
        Provider::OpenAi => {
            let key = if turn.declares("CODEX_API_KEY") { "CODEX_API_KEY" } else { "OPENAI_API_KEY" };
            let has_other_address = address_fields(Provider::OpenAi).iter().any(|name| turn.declares(name));
            // Codex has the provider compact its conversations only under the names OpenAI and Azure.
            custom("openai-compatible", if has_other_address { "OpenAI-compatible" } else { "OpenAI" }, url, key)
        }
        Provider::Bedrock => vec![
            "model_provider=\"amazon-bedrock\"".to_owned(),
            format!("model_providers.amazon-bedrock.base_url={}", Value::from(url)),
        ],
        Provider::OpenRouter => custom("openrouter", "OpenRouter", url, "OPENROUTER_API_KEY"),
        Provider::Gateway => {
            let mut settings = custom("gateway", "Gateway", url, "GATEWAY_API_KEY");
            settings.push("model_providers.gateway.requires_openai_auth=false".to_owned());
            settings
        }
        Provider::Foundry => custom("foundry", "Azure", &format!("{url}/openai/v1"), "AZURE_FOUNDRY_API_KEY"),
        other => bail!("Codex cannot use the provider {other}"),
    })
}

/// One setting for each leaf, since a whole table would replace what we have set in it.
fn settings_in(path: &str, value: &Value) -> Vec<String> {
    match value {
        // Codex cuts a path at every dot, quoted or not.
        Value::Object(table) if !table.is_empty() && !table.keys().any(|key| key.contains(['.', '='])) => {
            table.iter().flat_map(|(key, value)| settings_in(&format!("{path}.{key}"), value)).collect()
        }
        _ => Vec::from_iter(as_toml(value).map(|value| format!("{path}={value}"))),
    }
}

fn as_toml(value: &Value) -> Option<String> {
    Some(match value {
        Value::Null => return None,
        Value::Array(values) => format!("[{}]", values.iter().map(as_toml).collect::<Option<Vec<_>>>()?.join(",")),
        Value::Object(table) => {
            let entry = |(key, value): (&String, _)| Some(format!("{}={}", Value::from(key.as_str()), as_toml(value)?));
            format!("{{{}}}", table.iter().map(entry).collect::<Option<Vec<_>>>()?.join(","))
        }
        scalar => scalar.to_string(),
    })
}

fn read_item(item: &Value, completed: bool, transcript: &mut Transcript) {
    let field = |name: &str| text(&item[name]);
    let list =
        |name: &str, describe: fn(&Value) -> String| Vec::from_iter(items(&item[name]).iter().map(describe)).join(", ");
    transcript.has_model_output |= field("type") != "error";
    let stage = if completed { "completed" } else { "started" };
    let activity = match (field("type"), completed) {
        ("agent_message", true) => return transcript.add_message(field("text").to_owned()),
        ("command_execution", false) => format!("command started: {}", field("command")),
        ("command_execution", true) => format!(
            "command completed: {} [{}] exit={}\n{}",
            field("command"),
            field("status"),
            item["exit_code"],
            field("aggregated_output")
        ),
        ("reasoning", true) => format!("reasoning: {}", field("text")),
        ("file_change", true) => {
            let changes = list("changes", |change| format!("{} {}", text(&change["kind"]), text(&change["path"])));
            format!("file change {}: {changes}", field("status"))
        }
        ("mcp_tool_call", _) => format!("tool {stage}: {}.{}", field("server"), field("tool")),
        ("web_search", true) => format!("web search: {}", field("query")),
        ("todo_list", _) => {
            let plan = list("items", |step| {
                format!("{}: {}", if step["completed"] == true { "done" } else { "pending" }, text(&step["text"]))
            });
            format!("plan: {plan}")
        }
        ("error", true) => format!("warning: {}", field("message")),
        (other, true) => format!("activity completed: {other}"),
        (_, false) => return,
    };
    transcript.log(Level::Debug, format!("Codex {activity}"));
}
