//! A real Gitea with a private repository, over HTTPS and through its own SSH server.

pub mod project;
mod repo;
pub mod runner;

use std::net::SocketAddr;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use uuid::Uuid;

pub use self::repo::Repo;
use super::machine::{NOBODY, SYSTEM_PATH, is_root, project_file, public_folder, set_mode, skip_test};
use super::process::{Running, stdout_of};
use super::proxy::Tunnel;
use super::server::reserve_port;
use super::service::LOOPBACK;
use super::sshd::KeyPair;
use super::tls::Authority;
use super::wait::wait_until;

/// Owns the repository `acme/app`, and administers the server.
pub const USER: &str = "acme";
const PASSWORD: &str = "made-up-gitea-password";
const REPOSITORY: &str = "repos/acme/app";

/// Empty if Gitea is not installed and cannot be.
static PROGRAM: LazyLock<String> = LazyLock::new(|| {
    env::var("ZEROSHOT_TEST_GITEA")
        .unwrap_or_else(|_| stdout_of(&mut Command::new(project_file("tests/install-gitea"))))
});

/// Opens a test that needs Gitea: `if skipped_without_gitea() { return; }`
pub fn skipped_without_gitea() -> bool {
    if PROGRAM.is_empty() {
        skip_test("Gitea");
    }
    PROGRAM.is_empty()
}

pub struct Gitea {
    _process: Running,
    front: Tunnel,
    http: SocketAddr,
    ssh: SocketAddr,
    host_key: KeyPair,
    _ports: [TcpSocket; 2],
    _folder: TempDir,
}

impl Gitea {
    pub fn start(authority: &Authority) -> Self {
        let (folder, host_key) = (public_folder(), KeyPair::generate());
        let ports = [reserve_port(LOOPBACK), reserve_port(LOOPBACK)];
        let [http, ssh] = ports.each_ref().map(|port| port.local_addr().unwrap());
        let front = Tunnel::with_tls(authority, LOOPBACK);
        front.forward_to(http);

        let home = folder.path();
        let settings = settings(home, &front.origin(), http, ssh);
        for (name, text) in [("app.ini", &settings), ("host_key", &host_key.private)] {
            fs::write(home.join(name), text).unwrap();
            set_mode(&home.join(name), 0o600);
        }
        if is_root() {
            for path in [home, &home.join("app.ini"), &home.join("host_key")] {
                chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
            }
        }

        let mut process = Running::start(gitea_in(home).arg("web"));
        wait_until("Gitea to listen", || {
            assert!(process.exit_status().is_none(), "Gitea ended:\n{}{}", process.stdout(), process.stderr());
            [http, ssh].iter().all(|address| std::net::TcpStream::connect(address).is_ok())
        });
        stdout_of(gitea_in(home).args(["admin", "user", "create", "--username", USER, "--password", PASSWORD]).args([
            "--email",
            "acme@example.test",
            "--must-change-password=false",
            "--admin",
        ]));
        let gitea = Self { _process: process, front, http, ssh, host_key, _ports: ports, _folder: folder };
        gitea.add_repository(USER, "app");
        gitea
    }

    /// The address of its web pages, without a final slash.
    pub fn base(&self) -> String {
        self.front.origin()
    }

    pub fn https_url(&self) -> String {
        format!("{}/acme/app.git", self.front.origin())
    }

    pub fn ssh_url(&self) -> String {
        format!("ssh://git@{}/acme/app.git", self.ssh)
    }

    pub fn known_hosts(&self) -> String {
        format!("[{}]:{} {}\n", self.ssh.ip(), self.ssh.port(), self.host_key.public)
    }

    /// A new access token that may `read` or `write` repositories.
    pub fn token(&self, right: &str) -> String {
        let token = json!({"name": Uuid::now_v7().to_string(), "scopes": [format!("{right}:repository")]});
        self.post(&format!("users/{USER}/tokens"), token)["sha1"].as_str().unwrap().to_owned()
    }

    /// A new user, who has no access to any repository yet.
    pub fn add_user(&self, name: &str) {
        let email = format!("{name}@example.test");
        let user = json!({"username": name, "email": email, "password": PASSWORD, "must_change_password": false});
        self.post("admin/users", user);
    }

    /// A new access token of `user`, with the scopes that the manual asks for.
    pub fn token_of(&self, user: &str) -> String {
        let scopes = ["write:repository", "write:issue", "read:user"];
        let token = json!({"name": Uuid::now_v7().to_string(), "scopes": scopes});
        self.call(user, "POST", &format!("users/{user}/tokens"), token)["sha1"].as_str().unwrap().to_owned()
    }

    /// The repository `acme/app`.
    pub fn app(&self) -> Repo<'_> {
        Repo { gitea: self, name: format!("{USER}/app") }
    }

    /// A new private repository with a README on `main`. `owner` is [`USER`] or an organization.
    pub fn add_repository(&self, owner: &str, name: &str) -> Repo<'_> {
        let path = if owner == USER { "user/repos".to_owned() } else { format!("orgs/{owner}/repos") };
        self.post(&path, json!({"name": name, "private": true, "auto_init": true, "readme": "Default"}));
        Repo { gitea: self, name: format!("{owner}/{name}") }
    }

    /// The private half of a new deploy key that may `read` or `write`.
    pub fn deploy_key(&self, right: &str) -> String {
        let key = KeyPair::generate();
        let grant = json!({"title": Uuid::now_v7().to_string(), "key": key.public, "read_only": right == "read"});
        self.post(&format!("{REPOSITORY}/keys"), grant);
        key.private
    }

    /// The name and revision of each branch, sorted by name.
    pub fn branches(&self) -> Vec<(String, String)> {
        let refs: Vec<Value> = serde_json::from_str(&self.get("git/refs/heads")).unwrap();
        let branch = |found: &Value| {
            let name = found["ref"].as_str()?.strip_prefix("refs/heads/")?;
            Some((name.to_owned(), found["object"]["sha"].as_str()?.to_owned()))
        };
        refs.iter().map(|found| branch(found).expect("a branch")).collect()
    }

    /// What the API gives for a path below the repository, such as `raw/README.md`.
    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        stdout_of(&mut self.curl(USER, &format!("{REPOSITORY}/{path}")))
    }

    /// A successful call as `user` to a path below `/api/v1/`. A null `body` is left out, and an empty answer is null.
    #[track_caller]
    pub fn call(&self, user: &str, method: &str, path: &str, body: Value) -> Value {
        let (status, answer) = self.try_call(user, method, path, body);
        assert!((200..300).contains(&status), "{method} {path} answered {status}: {answer}");
        answer
    }

    /// Like [`Self::call`], but gives the status whatever it is.
    #[track_caller]
    pub fn try_call(&self, user: &str, method: &str, path: &str, body: Value) -> (u16, Value) {
        let mut curl = self.curl(user, path);
        curl.args(["--no-fail", "--request", method, "--write-out", "%{http_code}"]);
        if !body.is_null() {
            curl.args(["--json", &body.to_string()]);
        }
        let output = stdout_of(&mut curl);
        let (answer, status) = output.split_at(output.len() - 3);
        let text = || if answer.is_empty() { Value::Null } else { answer.into() };
        (status.parse().unwrap(), serde_json::from_str(answer).unwrap_or_else(|_| text()))
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.call(USER, "POST", path, body)
    }

    fn curl(&self, user: &str, path: &str) -> Command {
        let mut curl = curl();
        curl.args(["--user", &format!("{user}:{PASSWORD}"), &format!("http://{}/api/v1/{path}", self.http)]);
        curl
    }
}

fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--show-error", "--fail", "--noproxy", "*"]);
    curl
}

/// As `nobody` when the tests run as root, which Gitea refuses to be.
fn gitea_in(home: &Path) -> Command {
    let mut gitea = Command::new(&*PROGRAM);
    gitea.current_dir(home).env_clear().env("PATH", SYSTEM_PATH).env("HOME", home);
    gitea.arg("--work-path").arg(home).arg("--config").arg(home.join("app.ini"));
    if is_root() {
        gitea.uid(NOBODY).gid(NOBODY);
    }
    gitea
}

/// Turns off what would reach the internet or slow the start.
fn settings(home: &Path, origin: &str, http: SocketAddr, ssh: SocketAddr) -> String {
    let (home, http_port, ssh_port) = (home.display(), http.port(), ssh.port());
    format!(
        "[server]
        ROOT_URL = {origin}/
        HTTP_ADDR = {LOOPBACK}
        HTTP_PORT = {http_port}
        OFFLINE_MODE = true
        LFS_START_SERVER = true
        START_SSH_SERVER = true
        BUILTIN_SSH_SERVER_USER = git
        SSH_LISTEN_HOST = {LOOPBACK}
        SSH_LISTEN_PORT = {ssh_port}
        SSH_SERVER_HOST_KEYS = {home}/host_key
        [database]
        DB_TYPE = sqlite3
        SQLITE_JOURNAL_MODE = WAL
        SQLITE_TIMEOUT = 60000
        [security]
        INSTALL_LOCK = true
        PASSWORD_HASH_ALGO = pbkdf2_v1
        [repository]
        DEFAULT_BRANCH = main
        [indexer]
        ISSUE_INDEXER_TYPE = db
        [queue]
        TYPE = channel
        [oauth2]
        ENABLED = false
        [cron.update_checker]
        ENABLED = false
        [log]
        LEVEL = Warn
        "
    )
}
