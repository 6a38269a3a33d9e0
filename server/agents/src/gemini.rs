//! Google's Gemini CLI.

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use zeroshot_graph::{AgentBinding, Effort, MAX_VALUE_BYTES, Provider};
use zeroshot_protocol::event::{Level, Usage};

use crate::address::pinned_proxies;
use crate::provider::field;
use crate::transcript::{cause, text};
use crate::turn::{flag, set_defaults};
use crate::{Ending, Harness, Launch, Reserved, Transcript, Turn, Variables};

const NAME: &str = "Gemini";

pub struct Gemini;

impl Harness for Gemini {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> &'static str {
        "gemini"
    }

    fn providers(&self) -> &'static [Provider] {
        &[Provider::Google, Provider::Gateway]
    }

    fn repository_settings(&self) -> &'static [&'static str] {
        &[".gemini/settings.json", ".gemini/policies"]
    }

    fn session_paths(&self) -> &'static [&'static str] {
        &[".gemini/projects.json", ".gemini/tmp"]
    }

    fn reserved(&self) -> Reserved {
        Reserved {
            variables: &["GEMINI_CLI_HOME"],
            flags: "--model -m --output-format -o --prompt -p --prompt-interactive -i --resume -r --session-id \
                    --session-file --worktree -w --approval-mode --yolo -y --acp --experimental-acp",
            options: "model.name modelConfigs security.auth output.format",
        }
    }

    fn check(&self, agent: &AgentBinding) -> Result<(), String> {
        match agent.effort {
            Some(effort) if effort > Effort::High => Err(format!("effort: Gemini has no {effort}; its most is high")),
            Some(_) if agent.model.starts_with("gemini-2") => {
                Err("effort: Gemini has it only from version 3".to_owned())
            }
            _ => Ok(()),
        }
    }

    fn launch(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Launch> {
        turn.refuse_fields(self.reserved().variables)?;
        if turn.job.lane.provider == Provider::Gateway {
            turn.refuse_fields(&["GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL"])?;
            variables.insert("GEMINI_API_KEY".to_owned(), field(variables, "GATEWAY_API_KEY")?);
        }
        // The repository's own `.env` sets whatever is unset, and its settings can choose Vertex AI.
        for name in ["GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL"] {
            variables.insert(name.to_owned(), turn.url()?.to_owned());
        }
        variables.extend(pinned_proxies(variables));
        // This overrides a sandbox in the repository's settings, which needs Docker. The run's user is the sandbox.
        set_defaults(variables, &[("GEMINI_SANDBOX", "false")]);
        let mut settings = turn.settings(json!({
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": false}, "privacy": {"usageStatisticsEnabled": false},
        }));
        if let Some(effort) = turn.effort() {
            let config = json!({"generateContentConfig": {"thinkingConfig": {"thinkingLevel": effort.to_uppercase()}}});
            let rule = json!({"match": {"model": turn.job.model}, "modelConfig": config});
            settings["modelConfigs"] = json!({"customOverrides": [rule]});
        }

        let mut arguments = vec!["--output-format", "stream-json", "--approval-mode", "yolo", "--skip-trust"];
        arguments.extend(["--model", &turn.job.model]);
        arguments.extend(flag("--resume", turn.session));
        arguments.extend(turn.extra_arguments());
        let files = vec![(".gemini/settings.json", settings)];
        Ok(Launch { files, prompt: Some(without_mentions(turn.prompt)), ..Launch::with(arguments) })
    }

    fn read(&self, event: &Value, transcript: &mut Transcript) {
        // Nothing marks the end of a message but the next event.
        let is_part_of_message = event["type"] == "message" && event["role"] == "assistant";
        if !is_part_of_message || transcript.partial_message.len() > MAX_VALUE_BYTES {
            transcript.finish_message();
        }
        transcript.has_model_output |= is_part_of_message || event["type"] == "tool_use";
        match text(&event["type"]) {
            "init" => {
                transcript.session = event["session_id"].as_str().map(String::from);
                transcript.model = event["model"].as_str().map(String::from);
                transcript.log(Level::Debug, "Gemini turn started");
            }
            "message" if is_part_of_message => transcript.partial_message.push_str(text(&event["content"])),
            "tool_use" => {
                transcript.last_message = None;
                transcript.log_tool_call(NAME, &event["tool_name"], &event["parameters"]);
            }
            "tool_result" => {
                let output = event["output"].as_str().unwrap_or(text(&event["error"]["message"]));
                transcript.log_tool_result(NAME, event["status"] == "error", output);
                if event["error"]["type"] == "policy_violation" {
                    transcript.record_denial(NAME, "a tool", output);
                }
            }
            "error" => {
                transcript.log(Level::Warn, format!("Gemini: {}", text(&event["message"])));
                transcript.last_message = None;
                transcript.last_error = event["message"].as_str().map(String::from);
            }
            "result" => {
                transcript.add_tokens(tokens_in(&event["stats"]));
                transcript.complete_token_count();
                report_other_model(&event["stats"], transcript);
                // Gemini also reports a success after it has broken off a loop.
                let was_cut_off = transcript.last_message.is_none() && transcript.last_error.is_some();
                transcript.ending = Some(if event["status"] == "success" && !was_cut_off {
                    transcript.take_answer()
                } else {
                    let earlier = transcript.last_error.as_deref().unwrap_or_default();
                    Ending::Failed(cause([text(&event["error"]["message"]), earlier]))
                });
            }
            _ => {}
        }
    }

    fn may_retry(&self, transcript: &Transcript) -> bool {
        // Gemini's errors have no status code, and a wrong key or model fails the very first request.
        transcript.has_model_output || transcript.is_resumed
    }
}

/// Gemini CLI replaces the names of some older models with their successors', and does not say so.
fn report_other_model(stats: &Value, transcript: &mut Transcript) {
    let (Some(asked), Some(used)) = (&transcript.model, stats["models"].as_object()) else { return };
    if !used.is_empty() && !used.contains_key(asked) {
        let used = Vec::from_iter(used.keys().map(String::as_str)).join(", ");
        transcript.log(Level::Warn, format!("Gemini CLI used {used} in place of {asked}"));
    }
}

/// Escapes each `@`, since Gemini reads `@name` as a file to include, and searches the workspace for that file. A line
/// of JSON gets JSON's own escape, which keeps its value the same.
fn without_mentions(prompt: &str) -> String {
    let is_json = |line: &str| serde_json::from_str::<IgnoredAny>(line).is_ok();
    prompt.split_inclusive('\n').map(|line| line.replace('@', if is_json(line) { r"\u0040" } else { r"\@" })).collect()
}

fn tokens_in(stats: &Value) -> Option<Usage> {
    let input = stats["input_tokens"].as_u64()?;
    // `output_tokens` leaves out the model's thoughts.
    let output = stats["total_tokens"].as_u64()?.saturating_sub(input);
    Some(Usage { input, output, cache_read: stats["cached"].as_u64(), cache_creation: None, complete: true })
}
