//! `zeroshot-target`: a self-hosted server on which the `zeroshot` CLI runs graphs of coding agents.

mod commands;
mod denial;
mod http;
mod ledger;
mod locks;
mod metrics;
mod mirrors;
mod network;
mod options;
mod outlet;
mod placement;
mod ports;
mod profiles;
mod readable;
mod rpc;
mod runs;
mod storage;
mod supervisor;
mod team;
mod ui;
mod webhook;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::internal::Internal;
use crate::commands::{accounts, backup, move_history, prune, serve};
use crate::options::{Command, CommandLine, TargetCommand};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("zeroshot-target: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> anyhow::Result<()> {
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
