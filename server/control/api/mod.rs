//! The routes for programs: the official client's, and our own in `rest`.

pub mod discovery;
pub mod history;
pub mod hosted;
pub mod rest;
mod rpc;
pub mod session;
pub mod submit;
pub mod tasks;
mod views;

pub const RUN_PATH: &str = "/native-v2/run";
pub const SESSION_PATH: &str = "/native-v2/oecp-session";
pub const TASK_PATH: &str = "/native-v2/tasks/resolve";
