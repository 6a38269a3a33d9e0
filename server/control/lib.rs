//! The control plane of `zeroshot-target`: it admits runs, stores their history, drives their workers, and serves the
//! API and the pages. `docs/architecture.md` has the map.

mod api;
mod body_writer;
mod commands;
mod config;
mod error;
mod intake;
mod link;
mod locks;
mod metrics;
mod network;
mod placement;
mod profiles;
mod readable;
mod router;
mod runs;
mod storage;
mod store;
mod team;
mod ui;
mod web;
mod webhook;
mod workspaces;

use clap::Parser;

use crate::commands::internal::Internal;
use crate::commands::{accounts, backup, move_history, prune, serve};
use crate::config::{Command, CommandLine, TargetCommand};

/// Carries out this process's command line.
pub fn run() -> anyhow::Result<()> {
    if let Ok(internal) = Internal::try_parse() {
        return internal.run();
    }
    match CommandLine::read()?.command {
        Command::Serve(options) | Command::Target(TargetCommand::Serve(options)) => serve::serve(*options),
        Command::Prune(options) => prune::prune(options),
        Command::Backup(options) => backup::backup(options),
        Command::MoveHistory(options) => move_history::move_history(options),
        Command::User(command) => accounts::user(command),
        Command::Key(command) => accounts::key(command),
    }
}
