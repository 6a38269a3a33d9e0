//! Fixtures for `tests/e2e`, `tests/browser` and `tests/infra`. Most tests need only a [`World`]; its parts also
//! work alone.

pub mod agent;
pub mod api;
pub mod browser;
pub mod checks;
pub mod client;
pub mod cluster;
pub mod disk;
pub mod docker;
pub mod download;
pub mod forge;
pub mod gate;
pub mod git_host;
pub mod gitea;
pub mod graph;
pub mod job;
pub mod key_witness;
pub mod later_client;
pub mod machine;
pub mod model;
pub mod model_streams;
pub mod nginx;
pub mod place;
pub mod postgres;
pub mod process;
pub mod prompt;
pub mod proxy;
pub mod push;
pub mod recordings;
pub mod relay;
pub mod repository;
pub mod rest;
pub mod rpc;
pub mod run;
pub mod server;
pub mod service;
pub mod sshd;
pub mod stored;
pub mod syscalls;
pub mod team;
pub mod tls;
pub mod tracker;
pub mod trail;
pub mod triggers;
pub mod wait;
pub mod webhook;
pub mod world;

pub use serde_json::{Value, json};

pub use agent::Turn;
pub use gate::Gate;
pub use world::World;

#[track_caller]
pub fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is missing from:\n{}", abridged(text));
}

#[track_caller]
pub fn assert_lacks(text: &str, unwanted: &str) {
    let line = text.lines().find(|line| line.contains(unwanted)).unwrap_or(text);
    assert!(!text.contains(unwanted), "{unwanted:?} appears in:\n{}", abridged(line));
}

/// Keeps a failure readable when the text is megabytes of log.
pub fn abridged(text: &str) -> String {
    const EDGE: usize = 3000;
    if text.len() <= 2 * EDGE {
        return text.to_owned();
    }
    let head = &text[..text.floor_char_boundary(EDGE)];
    let tail = &text[text.ceil_char_boundary(text.len() - EDGE)..];
    format!("{head}\n[... {} bytes in all ...]\n{tail}", text.len())
}

/// Bash that commits every change.
pub const COMMIT: &str = "git add -A && git -c user.name=A -c user.email=a@example.test commit -qm Work";

/// Bash that writes a file which does not compress.
pub fn write_noise(name: &str, mib: u64) -> String {
    format!("head -c {mib}M /dev/urandom >{name}")
}

/// One Bash word that stands for `text`.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
