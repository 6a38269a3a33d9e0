//! Plays back what Pi, OpenCode and Gemini CLI once printed: see `tests/fixtures/agents`.

use std::fs;

use serde_json::{Value, json};

use super::agent::{Call, Turn};
use super::machine::project_file;
use super::prompt::simplest_response;
use super::world::World;

pub const PROGRAMS: [&str; 3] = ["pi", "opencode", "gemini"];
/// What the agent ran in each recorded turn that succeeded.
pub const COMMAND: &str = "echo hello > greeting.txt; cat greeting.txt";
/// The provider's words in each recording of a wrong key.
pub const REFUSAL: &str = "scripted 401";

const RECORDED_ANSWERS: [&str; 3] = [
    r#"{"response": {"output": null, "signals": {"verdict": "accepted"}, "diagnostic": {"message": "m"}}}"#,
    r#"{"response": null}"#,
    r#"{"response": {"output": null, "signals": {"verdict": "rejected"}, "diagnostic": {"message": "m"}}}"#,
];

/// With stand-ins for the three, which agree to everything.
pub fn world() -> World {
    world_with(|call| Turn::events(&agreeing(call, "success")))
}

pub fn world_with(decide: impl Fn(&Call) -> Turn + Send + Sync + 'static) -> World {
    let world = World::with_agent(decide);
    PROGRAMS.iter().for_each(|program| world.agent.also_as(program));
    world
}

pub fn agreeing(call: &Call, case: &str) -> Vec<Value> {
    answering(call, case, &json!({"response": simplest_response(&call.schema)}).to_string())
}

/// The recorded events, in the session of `call` and with another answer.
pub fn answering(call: &Call, case: &str, answer: &str) -> Vec<Value> {
    let mut text =
        fs::read_to_string(project_file(&format!("tests/fixtures/agents/{}-{case}.jsonl", call.program))).unwrap();
    let first: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let session = ["id", "sessionID", "session_id"].into_iter().find_map(|name| first[name].as_str()).unwrap();
    text = text.replace(session, &call.session);
    for recorded in RECORDED_ANSWERS {
        text = text.replace(&json!(recorded).to_string(), &json!(answer).to_string());
    }
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A recorded failure, with the status that the real program exits with.
pub fn failing(call: &Call, case: &str) -> Turn {
    let status = match call.program.as_str() {
        "pi" => 0,
        "gemini" => 145,
        _ => 1,
    };
    Turn::events(&answering(call, case, "")).and_then(&format!("exit {status}"))
}
