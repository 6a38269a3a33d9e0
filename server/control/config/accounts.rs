//! Team mode's settings, and the commands `user` and `key`.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand, ValueEnum, value_parser};

use super::StorageOption;

pub const DEFAULT_KEY_DAYS: u64 = 90;

#[derive(Args)]
#[command(next_help_heading = "Team mode")]
pub struct TeamOptions {
    /// Every caller needs a login or an API key. A storage that has had this always needs it
    #[arg(long, env = "ZEROSHOT_TARGET_HOSTED", value_parser = BoolishValueParser::new())]
    pub hosted: bool,

    /// The key for stored connections and the secrets of unfinished runs [default: secret.key in the storage, made at first]
    #[arg(long, env = "ZEROSHOT_TARGET_SECRET_KEY_FILE", value_name = "FILE")]
    pub secret_key_file: Option<PathBuf>,

    /// For when that key is lost: make a new one if need be, and delete the connections that it does not open
    #[arg(long, env = "ZEROSHOT_TARGET_FORGET_UNREADABLE_CONNECTIONS", value_parser = BoolishValueParser::new())]
    pub forget_unreadable_connections: bool,
}

#[derive(Args)]
pub struct UserCommand {
    #[command(flatten)]
    pub storage: StorageOption,

    #[command(subcommand)]
    pub action: UserAction,
}

#[derive(Subcommand)]
pub enum UserAction {
    /// Add a member, and print a password for them
    Add {
        name: String,
        /// Add an admin instead
        #[arg(long)]
        admin: bool,
        #[command(flatten)]
        password: NewPassword,
    },
    /// Show each user with their role
    List,
    /// Give a user a new password, and print it. This ends their logins, but not their keys
    Password {
        name: String,
        #[command(flatten)]
        password: NewPassword,
    },
    /// Make a user an admin or a member
    Role { name: String, role: Role },
    /// Shut a user out, with all their keys and logins. Their runs go on
    Disable { name: String },
    /// Let a disabled user in again
    Enable { name: String },
}

#[derive(Args)]
pub struct NewPassword {
    /// Read the password from standard input instead
    #[arg(long)]
    pub password_stdin: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Role {
    Admin,
    Member,
}

#[derive(Args)]
pub struct KeyCommand {
    #[command(flatten)]
    pub storage: StorageOption,

    #[command(subcommand)]
    pub action: KeyAction,
}

#[derive(Subcommand)]
pub enum KeyAction {
    /// Print a new API key
    Create(NewKey),
    /// Show how each key starts, whose it is, and until when
    List,
    /// Shut a key out for good. Runs that it has started go on
    Revoke {
        /// The key, or its start as `key list` shows it
        key: String,
    },
}

#[derive(Args)]
pub struct NewKey {
    /// Whose rights it has. If there is no such user, a member is added
    #[arg(long, value_name = "NAME")]
    pub user: String,

    /// What the pages and `zeroshot delegation` call it
    #[arg(long, default_value = "command line")]
    pub name: String,

    /// How long it lasts
    #[arg(long, value_name = "N", default_value_t = DEFAULT_KEY_DAYS, value_parser = value_parser!(u64).range(1..=365))]
    pub days: u64,
}
