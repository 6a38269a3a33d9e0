//! A scripted model for the real agent CLIs. A closure decides each turn.
//!
//! It speaks OpenAI's Responses, Anthropic's Messages and the Gemini API, and is reached as the provider `gateway`.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use uuid::Uuid;

use super::machine::project_file;
use super::model_streams::{Message, aws_frame, gemini_stream, messages_stream, responses_stream};
use super::prompt::{input_of, schema_in, simplest_response};
use super::service::{Request, Service, header};
use super::wait::Recorder;

pub const KEY: &str = "sk-made-up-gateway-0123456789";
pub const WRONG_KEY_MESSAGE: &str = "This key was revoked on Tuesday";

/// By `tests/fixtures/prices.json`, each request to the models `scripted` and `worker` costs one dollar.
pub fn prices_file() -> PathBuf {
    project_file("tests/fixtures/prices.json")
}

/// Claude takes the answer as a call to this tool.
const ANSWER_TOOL: &str = "StructuredOutput";
const BEDROCK_STREAM: &str = "invoke-with-response-stream";
/// The names that the shell tool goes by, each with the argument that holds the command.
const SHELL_TOOLS: [(&str, &str); 5] = [
    ("bash", "command"),
    ("run_shell_command", "command"),
    ("Bash", "command"),
    ("exec_command", "cmd"),
    ("shell_command", "command"),
];

/// One prompt as the model sees it.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// The request that carried it.
    pub body: Value,
    /// The user's texts in this conversation, oldest first. The last is the prompt itself.
    pub history: Vec<String>,
    pub schema: Value,
    /// What the reply's shell command printed, once it has ended.
    pub output: String,
    /// How many requests the reply took.
    pub requests: usize,
}

impl Prompt {
    pub fn text(&self) -> &str {
        self.history.last().map_or("", String::as_str)
    }

    /// The node's input, also during a correction, which does not repeat it.
    pub fn input(&self) -> Value {
        self.history.iter().rev().find_map(|text| input_of(text)).unwrap_or_default()
    }
}

#[derive(Clone)]
pub struct Reply {
    shell: Option<String>,
    answer: Answer,
}

#[derive(Clone)]
enum Answer {
    Structured(Value),
    Prose(String),
}

impl Reply {
    /// The simplest valid answer to `prompt`.
    pub fn agree(prompt: &Prompt) -> Self {
        Self::answer(simplest_response(&prompt.schema))
    }

    pub fn answer(response: Value) -> Self {
        Self { shell: None, answer: Answer::Structured(json!({"response": response})) }
    }

    pub fn prose(text: &str) -> Self {
        Self { shell: None, answer: Answer::Prose(text.to_owned()) }
    }

    /// First has the CLI's shell tool run `command`.
    pub fn after_running(self, command: &str) -> Self {
        Self { shell: Some(command.to_owned()), ..self }
    }
}

pub struct Model {
    prompts: Recorder<Prompt>,
    refused: Recorder<()>,
    requests: Recorder<Asked>,
    intercept: Arc<Mutex<Arc<Intercept>>>,
    service: Service,
}

type Intercept = dyn Fn(&Request) -> Option<Response> + Send + Sync;

#[derive(Clone, Debug)]
pub struct Asked {
    /// The host and the path.
    pub address: String,
    pub status: u16,
}

struct Script {
    decide: Box<dyn Fn(&Prompt) -> Reply + Send + Sync>,
    prompts: Recorder<Prompt>,
    /// By the ID of the tool call whose result is awaited.
    unfinished: Mutex<HashMap<String, Progress>>,
}

/// How far a reply has been played out. It takes a request for the shell and one for the answer.
#[derive(Clone)]
struct Progress {
    prompt: usize,
    reply: Reply,
    last_tool: Option<&'static str>,
}

impl Model {
    pub fn start(ip: IpAddr, decide: impl Fn(&Prompt) -> Reply + Send + Sync + 'static) -> Self {
        let prompts = Recorder::default();
        let script = Script { decide: Box::new(decide), prompts: prompts.clone(), unfinished: Mutex::default() };
        Self::serve(ip, prompts, move |id, body| script.next_message(id, body))
    }

    /// For turns that interleave, as those of subagents do. `decide` makes each message from the JSON of Claude's
    /// conversation.
    pub fn scripted_by_message(ip: IpAddr, decide: impl Fn(&str) -> Message + Send + Sync + 'static) -> Self {
        Self::serve(ip, Recorder::default(), move |_, body| decide(&body["messages"].to_string()))
    }

    fn serve(
        ip: IpAddr,
        prompts: Recorder<Prompt>,
        next_message: impl Fn(&str, &Value) -> Message + Send + Sync + 'static,
    ) -> Self {
        let refused = Recorder::default();
        let refusals = refused.clone();
        let requests = Recorder::default();
        let record = requests.clone();
        let intercept: Arc<Mutex<Arc<Intercept>>> = Arc::new(Mutex::new(Arc::new(|_| None)));
        let current = intercept.clone();
        let service = Service::http(ip, move |request| {
            let intercept = current.lock().unwrap().clone();
            let response = intercept(&request).unwrap_or_else(|| answer(&request, &refusals, &next_message));
            let address = format!("{}{}", header(&request, "host"), request.uri().path());
            record.push(Asked { address, status: response.status().as_u16() });
            response
        });
        Self { prompts, refused, requests, intercept, service }
    }

    /// From now on, `respond` may answer a request in the model's place.
    pub fn intercept(&self, respond: impl Fn(&Request) -> Option<Response> + Send + Sync + 'static) {
        *self.intercept.lock().unwrap() = Arc::new(respond);
    }

    /// Once it has answered `answers` requests in all, it refuses the rest with a 429 that asks for this wait.
    pub fn limit_after(&self, answers: usize, seconds: u64) {
        let requests = self.requests.clone();
        self.intercept(move |_| {
            let error = json!({"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down"}});
            let refusal = (StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds.to_string())], Json(error));
            (count_with_status(&requests, 200) >= answers).then(|| refusal.into_response())
        });
    }

    pub fn lift_limit(&self) {
        self.intercept(|_| None);
    }

    pub fn requests(&self) -> Vec<Asked> {
        self.requests.all()
    }

    pub fn answered_with(&self, status: u16) -> usize {
        count_with_status(&self.requests, status)
    }

    pub fn address(&self) -> SocketAddr {
        self.service.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.service.address)
    }

    pub fn prompts(&self) -> Vec<Prompt> {
        self.prompts.all()
    }

    /// How many requests came with a wrong key.
    pub fn refusals(&self) -> usize {
        self.refused.all().len()
    }
}

fn count_with_status(requests: &Recorder<Asked>, status: u16) -> usize {
    requests.all().iter().filter(|asked| asked.status == status).count()
}

fn answer(request: &Request, refused: &Recorder<()>, next_message: impl Fn(&str, &Value) -> Message) -> Response {
    let stream = match request.uri().path().rsplit('/').next() {
        Some("messages" | BEDROCK_STREAM) => messages_stream,
        Some("responses") => responses_stream,
        Some(method) if method.ends_with(":streamGenerateContent") => gemini_stream,
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let has_key = ["x-api-key", "api-key", "x-goog-api-key"].into_iter().any(|name| header(request, name) == KEY);
    if !has_key && header(request, "authorization") != format!("Bearer {KEY}") {
        refused.push(());
        let error = json!({"type": "authentication_error", "message": WRONG_KEY_MESSAGE});
        return (StatusCode::UNAUTHORIZED, Json(json!({"type": "error", "error": error}))).into_response();
    }
    let body = as_messages(serde_json::from_slice(request.body()).unwrap());
    let id = Uuid::now_v7().simple().to_string();
    let events = stream(&id, &next_message(&id, &body), &body["model"]);
    if request.uri().path().ends_with(BEDROCK_STREAM) {
        let frames = Vec::from_iter(events.iter().flat_map(aws_frame));
        return ([("content-type", "application/vnd.amazon.eventstream")], frames).into_response();
    }
    let frame = |event: &Value| match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None => format!("data: {event}\n\n"),
    };
    ([("content-type", "text/event-stream")], events.iter().map(frame).collect::<String>()).into_response()
}

impl Script {
    fn next_message(&self, id: &str, body: &Value) -> Message {
        let tool = |name: &str| body["tools"].as_array()?.iter().find(|tool| tool["name"] == name);
        let Some((shell, command_field)) = SHELL_TOOLS.into_iter().find(|(name, _)| tool(name).is_some()) else {
            // A request on the side, such as for a session's title.
            return Message::Text("ok".to_owned());
        };
        let (history, last_result) = read_conversation(body);
        let awaited =
            last_result.and_then(|(call, output)| Some((self.unfinished.lock().unwrap().get(&call)?.clone(), output)));
        let mut progress = match awaited {
            Some((progress, output)) => {
                if progress.last_tool == Some(shell) {
                    self.prompts.update(progress.prompt, |prompt| prompt.output = output);
                }
                progress
            }
            None => {
                let schema = tool(ANSWER_TOOL).map_or(&body["text"]["format"]["schema"], |tool| &tool["input_schema"]);
                let in_prompt = history.iter().rev().find_map(|text| schema_in(text)).unwrap_or_default();
                let schema = if schema.is_null() { in_prompt } else { schema.clone() };
                let prompt = Prompt { body: body.clone(), history, schema, output: String::new(), requests: 0 };
                Progress { reply: (self.decide)(&prompt), prompt: self.prompts.push(prompt), last_tool: None }
            }
        };
        self.prompts.update(progress.prompt, |prompt| prompt.requests += 1);

        let (name, arguments) = match (&progress.reply.shell, &progress.reply.answer) {
            (Some(command), _) if progress.last_tool.is_none() => {
                let mut arguments = json!({command_field: command});
                if shell == "bash" {
                    arguments["description"] = "Scripted".into();
                }
                (shell, arguments)
            }
            (_, Answer::Prose(text)) => return Message::Text(text.clone()),
            (_, Answer::Structured(answer)) => {
                if tool(ANSWER_TOOL).is_none() || progress.last_tool == Some(ANSWER_TOOL) {
                    return Message::Text(answer.to_string());
                }
                (ANSWER_TOOL, answer.clone())
            }
        };
        progress.last_tool = Some(name);
        self.unfinished.lock().unwrap().insert(format!("call_{id}"), progress);
        Message::ToolCall { name, arguments }
    }
}

/// Puts a request to the Gemini API in the terms of the Messages API, and leaves others as they are.
fn as_messages(mut body: Value) -> Value {
    let Some(contents) = body["contents"].as_array() else { return body };
    let block = |part: &Value| match part.get("functionResponse") {
        // The CLI puts the tool's name before the ID.
        Some(result) => json!({
            "tool_use_id": result["id"].as_str().and_then(|id| id.rsplit("__").next()),
            "content": result["response"]["output"],
        }),
        None => part.clone(),
    };
    let message = |content: &Value| {
        let blocks = Value::from_iter(content["parts"].as_array().unwrap().iter().map(block));
        json!({"role": content["role"], "content": blocks})
    };
    body["messages"] = contents.iter().map(message).collect();
    body["tools"] = body["tools"][0]["functionDeclarations"].clone();
    body
}

/// The user's texts, and the ID and output of the last tool call if it came after them all.
fn read_conversation(body: &Value) -> (Vec<String>, Option<(String, String)>) {
    let items = body["messages"].as_array().or(body["input"].as_array()).expect("a conversation");
    let parts = items.iter().flat_map(|item| match &item["content"] {
        _ if item["type"] == "function_call_output" => vec![item.clone()],
        _ if item["role"] != "user" => vec![],
        Value::Array(parts) => parts.clone(),
        text => vec![json!({"text": text})],
    });
    let (mut texts, mut last_result) = (Vec::new(), None);
    for part in parts {
        if let Some(call) = part["call_id"].as_str().or(part["tool_use_id"].as_str()) {
            last_result = Some((call.to_owned(), text_of(part.get("output").unwrap_or(&part["content"]))));
        } else if let Some(text) = part["text"].as_str().filter(|text| !is_added_by_the_cli(text)) {
            texts.push(text.to_owned());
            last_result = None;
        }
    }
    (texts, last_result)
}

fn is_added_by_the_cli(text: &str) -> bool {
    text.starts_with("<system-reminder>") || text.starts_with("<environment_context>")
}

fn text_of(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        text => text.as_str().unwrap_or_default().to_owned(),
    }
}
