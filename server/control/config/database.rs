//! `--database`, whose value may hold a password.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::Context;
use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use url::Url;

pub const DATABASE_VARIABLE: &str = "ZEROSHOT_TARGET_DATABASE";

const PARAMETERS: [&str; 10] =
    ["sslmode", "sslrootcert", "sslcert", "sslkey", "host", "port", "user", "password", "dbname", "options"];
const SSL_MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

/// A parser type, because clap quotes the value in the error of a plain parsing function.
#[derive(Clone)]
pub struct DatabaseUrl;

impl TypedValueParser for DatabaseUrl {
    type Value = Url;

    fn parse_ref(&self, _: &clap::Command, _: Option<&clap::Arg>, text: &OsStr) -> Result<Url, clap::Error> {
        let to_error = |why: String| clap::Error::raw(ErrorKind::InvalidValue, format!("--database: {why}\n"));
        parse(text.to_string_lossy().trim()).map_err(to_error)
    }
}

fn parse(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| url.fragment().is_none());
    let url = url.filter(|url| matches!(url.scheme(), "postgres" | "postgresql")).ok_or(
        "it must have the form postgres://USER:PASSWORD@HOST/NAME. In a password, write / as %2F, ? as %3F and # as %23",
    )?;
    let verifies = url.query_pairs().any(|(name, value)| name == "sslmode" && value.starts_with("verify-"));
    for (name, value) in url.query_pairs() {
        let problem = match &*name {
            // sqlx would ignore it, and log its value.
            name if !PARAMETERS.contains(&name) => format!("it may have no parameter but {}", PARAMETERS.join(", ")),
            "sslmode" if !SSL_MODES.iter().any(|mode| mode.eq_ignore_ascii_case(&value)) => {
                format!("its sslmode must be one of {}", SSL_MODES.join(", "))
            }
            // Unlike libpq, sqlx would then check nothing.
            "sslrootcert" if !verifies => "sslrootcert needs sslmode=verify-full or verify-ca".to_owned(),
            "sslrootcert" | "sslcert" | "sslkey" if !Path::new(&*value).exists() => {
                format!("its {name} {value} is no file")
            }
            _ => continue,
        };
        return Err(problem);
    }
    Ok(url)
}

/// Every user of the machine can read a command line, and so can a run. If the command line has the password, this
/// executes the program again with the URL in its environment instead.
pub(super) fn hide_password(url: &Url) -> anyhow::Result<()> {
    let mut arguments = Vec::from_iter(std::env::args_os());
    let has_password = url.password().is_some() || url.query_pairs().any(|(name, _)| name == "password");
    if !has_password {
        return Ok(());
    }
    let index = arguments.iter().position(|argument| argument.as_encoded_bytes().starts_with(b"--database"));
    let Some(index) = index else { return Ok(()) };
    if arguments.remove(index) == "--database" {
        arguments.remove(index);
    }
    let mut command = std::process::Command::new(std::env::current_exe()?);
    let error = command.arg0(&arguments[0]).args(&arguments[1..]).env(DATABASE_VARIABLE, url.as_str()).exec();
    Err(error).context("cannot take the database's password off the command line")
}
