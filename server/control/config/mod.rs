//! The command line.

mod accounts;
mod caches;
mod confinement;
mod containers;
mod database;
mod models;
mod origin;
mod pods;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, value_parser};
use url::Url;
use zeroshot_protocol::authorship::Author;
use zeroshot_protocol::dialect::Rule;

pub use self::accounts::{
    DEFAULT_KEY_DAYS, KeyAction, KeyCommand, NewKey, NewPassword, Role, TeamOptions, UserAction, UserCommand,
};
pub use self::caches::CacheOptions;
pub use self::confinement::ConfinementOptions;
pub use self::containers::{ContainerOptions, Limits};
use self::database::{DATABASE_VARIABLE, DatabaseUrl, hide_password};
use self::models::ModelOptions;
pub use self::origin::Origin;
pub use self::pods::PodOptions;

pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Parser)]
#[command(version, about)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

impl CommandLine {
    pub fn read() -> anyhow::Result<Self> {
        let matches = trim_variables(Self::command()).get_matches();
        let commands = std::iter::successors(Some(&matches), |command| Some(command.subcommand()?.1));
        for command in commands {
            if let Ok(Some(url)) = command.try_get_one("database") {
                hide_password(url)?;
            }
        }
        Ok(Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()))
    }
}

/// Compose passes an unset variable as an empty one, and a file saved on Windows leaves a CR after each value.
fn trim_variables(command: clap::Command) -> clap::Command {
    command.mut_subcommands(trim_variables).mut_args(|flag| {
        match flag.get_env().and_then(|name| std::env::var(name).ok()) {
            Some(value) if value.trim().is_empty() => flag.env(None),
            Some(value) if value.trim() != value => {
                let is_secret = flag.is_hide_env_values_set();
                flag.env(None).default_value(value.trim().to_owned()).hide_default_value(is_secret)
            }
            _ => flag,
        }
    })
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a target. Without --hosted, whoever can reach its port can run code as the server's user
    Serve(Box<Serve>),
    /// `target serve` is the same as `serve`
    #[command(subcommand)]
    Target(TargetCommand),
    /// Show disk use by run, and remove finished runs' files by age and state. The server may be running
    Prune(Prune),
    /// Write a consistent copy of the storage. The server may be running
    Backup(Backup),
    /// Move a storage's history from SQLite into an empty PostgreSQL database. The server must be stopped
    MoveHistory(StorageOption),
    /// Manage the users of a hosted target. The server may be running
    User(UserCommand),
    /// Manage the API keys of a hosted target. The server may be running
    Key(KeyCommand),
}

#[derive(Subcommand)]
pub enum TargetCommand {
    /// The same as `serve`
    Serve(Box<Serve>),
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

    #[command(flatten)]
    pub storage: StorageOption,

    /// Where each run's worker lives
    #[arg(long, env = "ZEROSHOT_TARGET_PLACEMENT", value_name = "PLACE", default_value = "process")]
    pub placement: PlacementKind,

    /// A Docker daemon for runs' own commands, as unix://PATH or tcp://HOST:PORT. It makes them root on its host
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_DOCKER_HOST", value_name = "URL", value_parser = docker_host)]
    pub run_docker_host: Option<String>,

    /// How many runs work at once. Others are queued in order, and a run that waits for its forge gives way
    /// [default: 8; with containers, fewer if the host's memory is too small for 8]
    #[arg(long, env = "ZEROSHOT_TARGET_MAX_RUNS", value_name = "N")]
    #[arg(value_parser = value_parser!(u16).range(1..=10_000))]
    pub max_runs: Option<u16>,

    /// With less free space in the storage, new runs wait
    #[arg(long, env = "ZEROSHOT_TARGET_MIN_FREE_MIB", value_name = "N", default_value_t = 512)]
    pub min_free_mib: u32,

    /// How long the snapshots of a run that succeeded are kept. Its history and patch stay
    #[arg(long, env = "ZEROSHOT_TARGET_KEEP_SUCCEEDED", value_name = "TIME", default_value = "14d", value_parser = time)]
    pub keep_succeeded: Duration,

    /// How long the mirror of a repository is kept after its last run. With 0s there are none
    /// [default: 14d, but 0s for a team whose runs are in containers or pods]
    #[arg(long, env = "ZEROSHOT_TARGET_KEEP_MIRRORS", value_name = "TIME", value_parser = time_or_zero)]
    pub keep_mirrors: Option<Duration>,

    /// A further address, which serves /metrics and nothing else, to anyone
    #[arg(long, env = "ZEROSHOT_TARGET_METRICS_LISTEN", value_name = "ADDRESS", value_parser = address)]
    pub metrics_listen: Option<SocketAddr>,

    /// Where to post when a run ends, or begins to wait for a person
    #[arg(long, env = "ZEROSHOT_TARGET_WEBHOOK_URL", value_name = "URL", hide_env_values = true)]
    #[arg(value_parser = web_address)]
    pub webhook_url: Option<Url>,

    /// What those posts hold [default: chat for an address of Slack or Mattermost, or else standard]
    #[arg(long, env = "ZEROSHOT_TARGET_WEBHOOK_FORMAT", value_name = "FORMAT")]
    pub webhook_format: Option<WebhookFormat>,

    /// The key with which those posts are signed, in base64
    #[arg(long, env = "ZEROSHOT_TARGET_WEBHOOK_SECRET_FILE", value_name = "FILE")]
    pub webhook_secret_file: Option<PathBuf>,

    /// How often triggers ask their forges for new labels and comments
    #[arg(long, env = "ZEROSHOT_TARGET_TRIGGER_INTERVAL", value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = time)]
    pub trigger_interval: Duration,

    /// After SIGTERM, how long runs that are at work may go on. Then they are stopped and saved, or in
    /// containers and pods left to the next server
    #[arg(long, env = "ZEROSHOT_TARGET_DRAIN", value_name = "TIME", default_value = "0s", value_parser = time_or_zero)]
    pub drain: Duration,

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

    /// How often sockets are pinged. A peer that is silent for 15 intervals is dropped
    #[arg(long, env = "ZEROSHOT_TARGET_PING_INTERVAL", value_name = "TIME", default_value = "20s", value_parser = time)]
    pub ping_interval: Duration,

    /// Where Git, hooks and agents find programs [default: /usr/local/bin:/usr/bin:/bin, for an ordinary user
    /// after the server's own PATH; in a container, the image's PATH]
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_PATH", value_name = "PATH")]
    pub run_path: Option<String>,

    /// PEM certificates that Git, hooks and agents trust beside the system's
    #[arg(long, env = "ZEROSHOT_TARGET_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,

    /// The author and committer of the commits that delivery makes
    #[arg(long, env = "ZEROSHOT_TARGET_COMMIT_AUTHOR", value_name = "NAME <EMAIL>")]
    #[arg(default_value = "Zeroshot <delivery@zeroshot.invalid>")]
    pub commit_author: Author,

    /// How clients from a version on are spoken to, as in 17.2=c or 19=d:KIND [default: 0=a10,10.20=a,17=b,18=d]
    #[arg(long, env = "ZEROSHOT_TARGET_DIALECTS", value_name = "VERSION=DIALECT", value_delimiter = ',')]
    pub dialects: Vec<Rule>,

    /// The form of the server's own log, which goes to standard error
    #[arg(long, env = "ZEROSHOT_TARGET_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    #[arg(default_value_if("operator_diagnostics_json", "true", "json"))]
    pub log_format: LogFormat,

    /// Upstream's way to ask for a JSON log.
    #[arg(long, hide = true)]
    operator_diagnostics_json: bool,

    #[command(flatten)]
    pub models: ModelOptions,

    #[command(flatten)]
    pub caches: CacheOptions,

    #[command(flatten)]
    pub confinement: ConfinementOptions,

    #[command(flatten)]
    pub containers: ContainerOptions,

    #[command(flatten)]
    pub pods: PodOptions,

    #[command(flatten)]
    pub team: TeamOptions,
}

#[derive(Args)]
#[command(group = ArgGroup::new("filter").multiple(true))]
pub struct Prune {
    #[command(flatten)]
    pub storage: StorageOption,

    /// Remove the snapshots of runs that finished at least this long ago, such as 30d
    #[arg(long, value_name = "TIME", value_parser = time_or_zero, group = "filter")]
    pub older_than: Option<Duration>,

    /// Remove the snapshots of runs that ended in this way. Earlier attempts go by how their last one ended
    #[arg(long, value_name = "STATE", group = "filter")]
    pub state: Option<FinalState>,

    /// Also remove those runs' patches, logs and records
    #[arg(long, requires = "filter")]
    pub history: bool,

    /// Only say what would be removed
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum FinalState {
    Succeeded,
    Failed,
}

#[derive(Args)]
pub struct Backup {
    #[command(flatten)]
    pub storage: StorageOption,

    /// A new or empty folder, which `serve --storage` will take
    pub destination: PathBuf,
}

#[derive(Args)]
pub struct StorageOption {
    /// Where history and work are kept [default: /var/lib/zeroshot for root, else ~/.local/state/zeroshot-target]
    #[arg(id = "storage", long, global = true, env = "ZEROSHOT_TARGET_STORAGE", value_name = "FOLDER")]
    pub path: Option<PathBuf>,

    /// A PostgreSQL database for the history, as postgres://USER:PASSWORD@HOST/NAME [default: SQLite, in the storage]
    #[arg(long, global = true, env = DATABASE_VARIABLE, value_name = "URL", hide_env_values = true)]
    #[arg(value_parser = DatabaseUrl)]
    pub database: Option<Url>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum PlacementKind {
    /// A child process of the server
    Process,
    /// A fresh container
    Docker,
    /// A Job in a Kubernetes cluster
    Kubernetes,
}

impl PlacementKind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Process => "process",
            Self::Docker => "docker",
            Self::Kubernetes => "kubernetes",
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum WebhookFormat {
    Standard,
    /// Only a message's text
    Chat,
}

fn web_address(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("it must be an http:// or https:// URL")
}

fn docker_host(text: &str) -> Result<String, &'static str> {
    let is_known = ["unix:///", "tcp://"].iter().any(|scheme| text.trim().starts_with(scheme));
    if !is_known {
        return Err("it must be unix:///PATH or tcp://HOST:PORT");
    }
    Ok(text.trim().to_owned())
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map_err(|_| "it must be an IP address and a port, such as 127.0.0.1:8080")
}

fn time(text: &str) -> Result<Duration, String> {
    let duration = time_or_zero(text)?;
    if duration.is_zero() {
        return Err("it must be more than zero".to_owned());
    }
    Ok(duration)
}

fn time_or_zero(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 366 * 24 * 60 * 60);
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration > CENTURY => Err("it must be at most 100 years".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}
