//! A stand-in for the agent CLIs that starts in milliseconds. A closure decides each turn.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, TcpStream};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;
use uuid::Uuid;

use super::machine::{install_program, project_file, public_folder, set_mode};
use super::prompt::{input_of, schema_in, simplest_response};
use super::quoted;
use super::service::Service;
use super::wait::Recorder;

/// The tokens that each answered turn reports.
pub const INPUT_TOKENS: usize = 10;
pub const OUTPUT_TOKENS: usize = 2;

/// One start of the program.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub program: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub directory: PathBuf,
    pub uid: u32,
    pub prompt: String,
    pub schema: Value,
    pub session: String,
    pub is_resumed: bool,
    /// What the turn's shell command printed, once it has ended.
    pub output: String,
}

impl Call {
    pub fn input(&self) -> Option<Value> {
        input_of(&self.prompt)
    }

    /// The argument that follows `flag`.
    pub fn option(&self, flag: &str) -> Option<&str> {
        self.args.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1].as_str())
    }

    pub fn model(&self) -> &str {
        self.option("--model").expect("the CLI is given a model")
    }
}

/// What the program does once it has read its prompt.
#[derive(Clone, Default)]
pub struct Turn {
    shell: Option<String>,
    ending: Ending,
    afterwards: String,
}

#[derive(Clone, Default)]
enum Ending {
    #[default]
    Agree,
    Text(String),
    Script(String),
}

impl Turn {
    /// Gives the simplest valid answer.
    pub fn agree() -> Self {
        Self::default()
    }

    pub fn answer(response: Value) -> Self {
        Self::text(&json!({"response": response}).to_string())
    }

    /// Gives `text` as the answer, valid or not.
    pub fn text(text: &str) -> Self {
        Self { ending: Ending::Text(text.to_owned()), ..Self::default() }
    }

    /// Runs Bash in place of a well-behaved CLI: nothing is printed but what `script` prints.
    pub fn script(script: impl ToString) -> Self {
        Self { ending: Ending::Script(script.to_string()), ..Self::default() }
    }

    /// Prints `events` and nothing else.
    pub fn events(events: &[Value]) -> Self {
        Self::script(print(events))
    }

    pub fn hang() -> Self {
        Self::script("sleep 999")
    }

    /// First runs `command`, as the agent's shell tool would.
    pub fn after_running(self, command: impl ToString) -> Self {
        Self { shell: Some(command.to_string()), ..self }
    }

    /// Runs `script` between the last event and the exit.
    pub fn and_then(self, script: &str) -> Self {
        Self { afterwards: script.to_owned(), ..self }
    }
}

/// Bash that prints `events`, one a line.
pub fn print(events: &[Value]) -> String {
    events.iter().map(|event| format!("printf '%s\\n' {}\n", quoted(&event.to_string()))).collect()
}

pub struct StandIn {
    calls: Recorder<Call>,
    overrides: Arc<Mutex<BTreeMap<String, Turn>>>,
    folder: TempDir,
    service: Service,
}

impl StandIn {
    pub fn start(ip: IpAddr, decide: impl Fn(&Call) -> Turn + Send + Sync + 'static) -> Self {
        let (calls, answered) = (Recorder::default(), Recorder::default());
        let overrides = Arc::<Mutex<BTreeMap<String, Turn>>>::default();
        let (record, pending) = (calls.clone(), overrides.clone());
        let decide = move |call: &Call| {
            let next_turn = pending.lock().unwrap().remove(call.model());
            next_turn.unwrap_or_else(|| decide(call))
        };
        let service = Service::blocking(ip, move |stream| {
            play(&mut RemoteShell(BufReader::new(stream)), &decide, &record, &answered)
        });
        let folder = public_folder();
        let address = folder.path().join("test-address");
        fs::write(&address, service.bash_path() + "\n").unwrap();
        set_mode(&address, 0o644);
        for name in ["codex", "claude"] {
            install_program(&project_file("tests/fixtures/stand-in-agent"), &folder.path().join(name));
        }
        Self { calls, overrides, folder, service }
    }

    /// Also stands in for a CLI whose events it does not know, and whose turns must thus be scripts.
    pub fn also_as(&self, program: &str) {
        symlink("codex", self.folder().join(program)).unwrap();
    }

    /// Decides the next turn of `model`, in place of the closure.
    pub fn once(&self, model: &str, turn: Turn) {
        self.overrides.lock().unwrap().insert(model.to_owned(), turn);
    }

    /// For a copy that is not in [`Self::folder`], as `TEST_ADDRESS`.
    pub fn address(&self) -> String {
        self.service.bash_path()
    }

    /// The folder that holds it under the names `codex` and `claude`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.all()
    }

    #[track_caller]
    pub fn only_call(&self) -> Call {
        let mut calls = self.calls();
        assert_eq!(calls.len(), 1, "the number of times that an agent started");
        calls.remove(0)
    }
}

/// Plays one turn. `answered` lists the session of each turn that got as far as an answer.
fn play(
    program: &mut RemoteShell,
    decide: &dyn Fn(&Call) -> Turn,
    calls: &Recorder<Call>,
    answered: &Recorder<String>,
) -> io::Result<()> {
    let call = program.describe()?;
    let position = calls.push(call.clone());
    let turn = decide(&call);
    if !matches!(turn.ending, Ending::Script(_)) {
        program.run(&print(&opening(&call)))?;
    }
    if let Some(command) = &turn.shell {
        // A file, because what the command leaves running would hold a pipe open.
        let script = format!("file=$(mktemp); bash -c {} >$file 2>&1 3>&-; cat $file; rm $file", quoted(command));
        let output = program.ask(&script)?;
        program.run(&print(&tool_use(&call, command, &output)))?;
        calls.update(position, |call| call.output = output);
    }
    let answer = |text: &str| {
        answered.push(call.session.clone());
        print(&closing(&call, text, answered.all().iter().filter(|session| **session == call.session).count()))
    };
    let ending = match &turn.ending {
        Ending::Agree => answer(&json!({"response": simplest_response(&call.schema)}).to_string()),
        Ending::Text(text) => answer(text),
        Ending::Script(script) => script.clone(),
    };
    program.run(&format!("exec 3>&-\n{ending}\n{}\nexit 0", turn.afterwards))
}

/// The running stand-in, which evaluates the scripts that it is sent.
struct RemoteShell(BufReader<TcpStream>);

impl RemoteShell {
    fn run(&mut self, script: &str) -> io::Result<()> {
        self.0.get_mut().write_all(format!("{}\n{script}", script.len()).as_bytes())
    }

    /// Runs `script` and returns what it printed.
    fn ask(&mut self, script: &str) -> io::Result<String> {
        self.run(&format!("echo \"$({{ {script}; }} | base64 -w0)\" >&3"))?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let encoded = line.strip_suffix('\n').ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(String::from_utf8_lossy(&BASE64_STANDARD.decode(encoded).map_err(io::Error::other)?).into_owned())
    }

    fn describe(&mut self) -> io::Result<Call> {
        // Each question starts processes, so one asks for all of this. An empty field ends the environment.
        let script = r#"printf '%s\0' "${0##*/}" "$PWD" "$UID" $# "$@"; cat /proc/$$/environ; printf '\0'; exec cat"#;
        let answer = self.ask(script)?;
        let mut fields = answer.split('\0');
        let mut next = || fields.next().ok_or(io::ErrorKind::UnexpectedEof);
        let mut call = Call {
            program: next()?.to_owned(),
            directory: next()?.into(),
            uid: next()?.parse().unwrap(),
            ..Call::default()
        };
        for _ in 0..next()?.parse::<usize>().unwrap() {
            call.args.push(next()?.to_owned());
        }
        while let Some((name, value)) = next()?.split_once('=') {
            call.env.insert(name.to_owned(), value.to_owned());
        }
        call.prompt = Vec::from_iter(fields).join("\0");
        let (schema, resumed) = match call.program.as_str() {
            "codex" => {
                let file = call.option("--output-schema").expect("Codex is given a schema");
                (serde_json::from_str(&self.ask(&format!("cat {}", quoted(file)))?)?, call.option("resume"))
            }
            "claude" => {
                let schema = call.option("--json-schema").expect("Claude is given a schema");
                (serde_json::from_str(schema)?, call.option("--resume"))
            }
            _ => {
                let session = ["--resume", "--session", "--session-id"].into_iter().find_map(|flag| call.option(flag));
                (schema_in(&call.prompt).unwrap_or_default(), session)
            }
        };
        let resumed = resumed.map(str::to_owned);
        call.schema = schema;
        call.is_resumed = resumed.is_some();
        call.session = resumed.unwrap_or_else(|| Uuid::now_v7().to_string());
        Ok(call)
    }
}

/// The events with which the real CLI opens a turn.
pub fn opening(call: &Call) -> Vec<Value> {
    if call.program == "codex" {
        vec![json!({"type": "thread.started", "thread_id": call.session}), json!({"type": "turn.started"})]
    } else {
        vec![json!({"type": "system", "subtype": "init", "session_id": call.session})]
    }
}

/// The events with which it reports a message from the model.
pub fn message(call: &Call, text: &str) -> Value {
    if call.program == "codex" {
        json!({"type": "item.completed", "item": {"id": "m", "type": "agent_message", "text": text}})
    } else {
        claude_message(call, "assistant", json!({"type": "text", "text": text}))
    }
}

/// The events with which it ends the session's turn number `turns`. Both CLIs count whole sessions.
pub fn closing(call: &Call, answer: &str, turns: usize) -> Vec<Value> {
    let (input, output) = (INPUT_TOKENS * turns, OUTPUT_TOKENS * turns);
    if call.program == "codex" {
        let usage = json!({"input_tokens": input, "cached_input_tokens": 0, "output_tokens": output});
        vec![message(call, answer), json!({"type": "turn.completed", "usage": usage})]
    } else {
        vec![json!({
            "type": "result", "subtype": "success", "is_error": false, "session_id": call.session,
            "result": answer,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
            "modelUsage": {call.model(): {"inputTokens": input, "outputTokens": output}},
        })]
    }
}

fn tool_use(call: &Call, command: &str, output: &str) -> Vec<Value> {
    if call.program == "codex" {
        vec![json!({"type": "item.completed", "item": {
            "id": "c", "type": "command_execution", "command": command, "aggregated_output": output,
            "exit_code": 0, "status": "completed",
        }})]
    } else {
        let asked = json!({"type": "tool_use", "id": "c", "name": "Bash", "input": {"command": command}});
        let answered = json!({"type": "tool_result", "tool_use_id": "c", "content": output});
        vec![claude_message(call, "assistant", asked), claude_message(call, "user", answered)]
    }
}

fn claude_message(call: &Call, role: &str, block: Value) -> Value {
    let message = json!({"id": Uuid::now_v7().to_string(), "role": role, "content": [block]});
    json!({"type": role, "session_id": call.session, "message": message})
}
