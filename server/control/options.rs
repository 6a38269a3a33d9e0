//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, value_parser};

use crate::http::Origin;

#[derive(Parser)]
#[command(version, about)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

impl CommandLine {
    pub fn read() -> Self {
        Self::from_arg_matches(&tidy_variables(Self::command()).get_matches())
            .unwrap_or_else(|error| error.exit())
    }
}

/// Compose passes an unset variable as an empty one, and a file saved on Windows leaves a CR after each value.
fn tidy_variables(command: clap::Command) -> clap::Command {
    command.mut_subcommands(tidy_variables).mut_args(|flag| {
        match flag.get_env().and_then(|name| std::env::var(name).ok()) {
            Some(value) if value.trim().is_empty() => flag.env(None),
            Some(value) if value.trim() != value => flag.env(None).default_value(value.trim().to_owned()),
            _ => flag,
        }
    })
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a direct target. Whoever can reach its port can run code as the server's user
    Serve(Serve),
    /// `target serve` is the same as `serve`
    #[command(subcommand)]
    Target(TargetCommand),
    #[command(hide = true)]
    Work,
    #[command(hide = true)]
    Reap,
}

#[derive(Subcommand)]
pub enum TargetCommand {
    /// The same as `serve`
    Serve(Serve),
}

#[derive(Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, env = "ZEROSHOT_TARGET_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    #[arg(value_parser = address)]
    pub listen: SocketAddr,

    /// The origin that clients use through a TLS proxy. Loopback addresses work on any port without it
    #[arg(long, env = "ZEROSHOT_TARGET_PUBLIC_ORIGIN", value_name = "ORIGIN")]
    pub public_origin: Option<Origin>,

    /// Where history and workspaces are kept [default: /var/lib/zeroshot for root, else ~/.local/state/zeroshot-target]
    #[arg(long, env = "ZEROSHOT_TARGET_STORAGE", value_name = "FOLDER")]
    pub storage: Option<PathBuf>,

    /// How many runs work at once. The others wait in order
    #[arg(long, env = "ZEROSHOT_TARGET_MAX_RUNS", value_name = "N", default_value_t = 8)]
    #[arg(value_parser = value_parser!(u16).range(1..=10_000))]
    pub max_runs: u16,

    /// The time that setup and startup each have
    #[arg(long, env = "ZEROSHOT_TARGET_HOOK_TIMEOUT", value_name = "TIME", default_value = "15m", value_parser = time)]
    pub hook_timeout: Duration,

    /// The time that setup, checkout and startup have together, not counting any wait for a turn
    #[arg(long, env = "ZEROSHOT_TARGET_PREPARATION_TIMEOUT", value_name = "TIME", default_value = "30m")]
    #[arg(value_parser = time)]
    pub preparation_timeout: Duration,

    /// How long a fetch may show no progress
    #[arg(long, env = "ZEROSHOT_TARGET_GIT_STALL_TIMEOUT", value_name = "TIME", default_value = "2m")]
    #[arg(value_parser = time)]
    pub git_stall_timeout: Duration,

    /// How much of one hook's or execution's output is logged in full. Past that, its last MiB is kept
    #[arg(long, env = "ZEROSHOT_TARGET_MAX_LOG_MIB", value_name = "N", default_value_t = 128)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub max_log_mib: u32,

    /// How often sockets are pinged. A peer that is silent for three intervals is dropped
    #[arg(long, env = "ZEROSHOT_TARGET_PING_INTERVAL", value_name = "TIME", default_value = "20s", value_parser = time)]
    pub ping_interval: Duration,

    /// Where Git, hooks and agents find programs [default: /usr/local/bin:/usr/bin:/bin, for an ordinary user
    /// after the server's own PATH]
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_PATH", value_name = "PATH")]
    pub run_path: Option<String>,

    /// PEM certificates that Git, hooks and agents trust beside the system's
    #[arg(long, env = "ZEROSHOT_TARGET_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,

    /// The form of the server's own log, which goes to standard error
    #[arg(long, env = "ZEROSHOT_TARGET_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    #[arg(default_value_if("operator_diagnostics_json", "true", "json"))]
    pub log_format: LogFormat,

    /// Upstream's way to ask for a JSON log.
    #[arg(long, hide = true)]
    operator_diagnostics_json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map_err(|_| "it must be an IP address and a port, such as 127.0.0.1:8080")
}

fn time(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    match humantime::parse_duration(text.trim()) {
        Ok(time) if time.is_zero() || time > YEAR => {
            Err("it must be more than zero and at most a year".to_owned())
        }
        parsed => parsed.map_err(|error| error.to_string()),
    }
}
