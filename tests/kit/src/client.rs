//! The official client, with a configuration of its own.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use serde_json::Value;
use tempfile::TempDir;
use uuid::Uuid;

use super::job::OPENAI_KEY;
use super::machine::{SYSTEM_PATH, public_folder, tools};
use super::process::{Output, Running};
use super::run::Run;
use super::tls::Authority;

const TARGET: &str = "mine";

#[derive(Clone)]
pub struct Client {
    pub origin: String,
    pub api_key: Option<String>,
    home: Arc<TempDir>,
}

impl Client {
    /// A client that has added `origin` as a direct target, and that trusts `authority`.
    #[track_caller]
    pub fn of(origin: &str, authority: &Authority) -> Self {
        Self::adding(origin, authority, &["--direct"])
    }

    /// Without a key, it has yet to log in.
    #[track_caller]
    pub fn hosted(origin: &str, authority: &Authority, key: Option<&str>) -> Self {
        Self { api_key: key.map(String::from), ..Self::adding(origin, authority, &[]) }
    }

    #[track_caller]
    fn adding(origin: &str, authority: &Authority, flags: &[&str]) -> Self {
        let client = Self { origin: origin.to_owned(), api_key: None, home: Arc::new(public_folder()) };
        let home = client.home.path();
        fs::copy(authority.certificate(), home.join("authority.pem")).unwrap();
        // The empty folder saves Git the time of reading the system's authorities.
        fs::create_dir(home.join("no-authorities")).unwrap();
        let config = "[http]\nsslCAInfo = ~/authority.pem\nsslCAPath = ~/no-authorities\n";
        fs::write(home.join(".gitconfig"), config).unwrap();
        let mut add = zeroshot(home);
        Running::start(add.args(["target", "add", TARGET, "--url", origin]).args(flags)).finish().succeeded();
        client
    }

    /// `zeroshot ARGS --target ...`
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = zeroshot(self.home.path());
        command.args(args).args(["--target", TARGET]).envs(self.key_variable());
        command
    }

    pub fn login(&self) -> Command {
        let mut command = zeroshot(self.home.path());
        command.args(["target", "login", TARGET]);
        command
    }

    pub fn key(&self) -> &str {
        self.api_key.as_deref().expect("a client with a key")
    }

    pub fn refresh_token(&self) -> String {
        let stored = self.shell("cat ~/.config/zeroshot/credentials/*.json", self.home.path()).succeeded();
        stored.lines()[0]["refreshToken"].as_str().expect("a login").to_owned()
    }

    fn key_variable(&self) -> Option<(&str, &String)> {
        Some("ZEROSHOT_API_KEY").zip(self.api_key.as_ref())
    }

    pub fn start(&self, args: &[&str]) -> Running {
        Running::start(&mut self.command(args))
    }

    #[track_caller]
    pub fn call(&self, args: &[&str]) -> Output {
        self.start(args).finish()
    }

    /// Runs commands as a user would paste them, with an OpenAI key in the environment.
    #[track_caller]
    pub fn shell(&self, script: &str, folder: &Path) -> Output {
        let mut bash = at_home("/bin/bash", self.home.path());
        bash.env("PATH", format!("{}:{SYSTEM_PATH}", tools().display())).env("OPENAI_API_KEY", OPENAI_KEY);
        Running::start(bash.envs(self.key_variable()).current_dir(folder).args(["-ec", script])).finish()
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn lines(&self, args: &[&str]) -> Vec<Value> {
        self.call(args).succeeded().lines()
    }

    /// Every run, oldest first.
    #[track_caller]
    pub fn list(&self) -> Vec<Value> {
        self.lines(&["list"])[0]["runs"].as_array().expect("a list of runs").clone()
    }

    pub fn run_with_id(&self, id: &str) -> Run {
        Run { id: id.to_owned(), client: self.clone() }
    }

    /// Saves `value` for use as an argument.
    pub fn file(&self, value: &Value) -> PathBuf {
        let path = self.home.path().join(format!("{}.json", Uuid::now_v7()));
        fs::write(&path, value.to_string()).unwrap();
        path
    }
}

/// A built-in graph, from arguments such as `software-change --delivery none`.
pub fn template(arguments: &str) -> Value {
    let home = public_folder();
    let mut show = zeroshot(home.path());
    let shown = Running::start(show.args(["template", "show"]).args(arguments.split(' '))).finish();
    serde_json::from_str(&shown.succeeded().stdout).unwrap()
}

fn zeroshot(home: &Path) -> Command {
    at_home(tools().join("zeroshot"), home)
}

fn at_home(program: impl AsRef<OsStr>, home: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(home).env_clear().env("PATH", SYSTEM_PATH).env("HOME", home);
    command.env("GIT_CONFIG_NOSYSTEM", "1").env("SSL_CERT_FILE", home.join("authority.pem"));
    command
}
