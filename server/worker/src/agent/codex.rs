//! OpenAI's Codex CLI.

use anyhow::bail;
use serde_json::Value;
use zeroshot_graph::Provider;
use zeroshot_protocol::event::Level;

use super::answer::Dialect;
use super::harness::{Ending, Harness, Transcript, Turn, gateway_url, items, refuse_fields, text, usage};
use crate::run::Variables;

pub struct Codex;

impl Harness for Codex {
    fn name(&self) -> &'static str {
        "Codex"
    }

    fn program(&self) -> &'static str {
        "codex"
    }

    fn dialect(&self) -> Dialect {
        Dialect::Strict
    }

    fn command(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Vec<String>> {
        refuse_fields(turn.job, &["CODEX_HOME"])?;
        variables.insert("CODEX_HOME".to_owned(), turn.home.display().to_string());
        let mut settings = provider_settings(turn, variables)?;
        // A login shell would reset PATH and lose $ZEROSHOT_TOOLS/bin.
        settings.push("allow_login_shell=false".to_owned());
        // Where it cannot send them, each process also waits five seconds before it exits.
        settings.push("analytics.enabled=false".to_owned());
        // Each new home would download the whole catalogue of plugins.
        settings.push("features.plugins=false".to_owned());
        settings.extend(turn.job.effort.map(|effort| format!("model_reasoning_effort=\"{effort}\"")));

        let schema_file = turn.schema_file.display().to_string();
        // Its own sandbox needs namespaces that a container does not grant. The run's user is the sandbox.
        let mut arguments = vec!["exec", "--dangerously-bypass-approvals-and-sandbox"];
        arguments.extend(turn.session.map(|_| "resume"));
        arguments.extend(settings.iter().flat_map(|setting| ["--config", setting]));
        arguments.extend([
            "--json",
            "--model",
            &turn.job.model,
            "--skip-git-repo-check",
            "--output-schema",
            &schema_file,
        ]);
        arguments.extend(turn.session);
        arguments.push("-");
        Ok(arguments.into_iter().map(String::from).collect())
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
                // Codex waits for ever. That is right for an outage in mid-turn, but not for a mistyped address.
                let is_waiting = |error: &str| error.contains("waiting for network");
                if !transcript.has_heard_model
                    && is_waiting(message)
                    && transcript.last_error.as_deref().is_some_and(is_waiting)
                {
                    transcript.ending = Some(Ending::Failed(format!("it cannot reach the provider: {message}")));
                }
                transcript.last_error = Some(message.to_owned());
            }
            "turn.completed" => {
                transcript.log(Level::Debug, "Codex turn completed");
                let names = ["input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens"];
                transcript.session_tokens = usage(&event["usage"], names);
                transcript.ending = Some(Ending::Answered(transcript.last_message.take().unwrap_or_default()));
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

fn provider_settings(turn: &Turn, variables: &mut Variables) -> anyhow::Result<Vec<String>> {
    let custom = |id: &str, name: &str, url: &str, key: &str| {
        let settings = [("name", name), ("base_url", url), ("env_key", key), ("wire_api", "responses")];
        // A JSON string is also a TOML string.
        let settings =
            settings.map(|(setting, value)| format!("model_providers.{id}.{setting}={}", Value::from(value)));
        [format!("model_provider=\"{id}\"")].into_iter().chain(settings).collect::<Vec<_>>()
    };
    if turn.job.lane.provider != Provider::OpenAi {
        refuse_fields(turn.job, &["OPENAI_API_KEY", "CODEX_API_KEY"])?;
    }
    Ok(match turn.job.lane.provider {
        Provider::OpenAi => {
            if let Some(key) = variables.remove("OPENAI_API_KEY") {
                variables.entry("CODEX_API_KEY".to_owned()).or_insert(key);
            }
            vec!["model_provider=\"openai\"".to_owned()]
        }
        Provider::Bedrock => vec!["model_provider=\"amazon-bedrock\"".to_owned()],
        Provider::OpenRouter => {
            custom("openrouter", "OpenRouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY")
        }
        Provider::Gateway => {
            let mut settings = custom("gateway", "Gateway", &gateway_url(variables)?, "GATEWAY_API_KEY");
            settings.push("model_providers.gateway.requires_openai_auth=false".to_owned());
            settings
        }
        provider @ (Provider::Anthropic | Provider::GitHub) => {
            bail!("Codex cannot use the provider {provider}")
        }
    })
}

fn read_item(item: &Value, completed: bool, transcript: &mut Transcript) {
    let field = |name: &str| text(&item[name]);
    let list =
        |name: &str, describe: fn(&Value) -> String| Vec::from_iter(items(&item[name]).iter().map(describe)).join(", ");
    transcript.has_heard_model |= field("type") != "error";
    let stage = if completed { "completed" } else { "started" };
    let activity = match (field("type"), completed) {
        ("agent_message", true) => return transcript.say(field("text").to_owned()),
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
