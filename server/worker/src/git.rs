//! Runs Git with no configuration but ours, and with a credential that only the source's own host can get.

use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::source::{Host, Source};

use crate::process::{Input, User};
use crate::run::{Run, Variables, blocking};
use crate::tool::{Stalled, complete};

/// Unlike a fixed header, a helper is asked again for each host, so a redirect or a submodule cannot take the
/// password elsewhere. The variables have no `GIT_` prefix, since git-lfs copies those into its error logs.
const CREDENTIAL_HELPER: &str =
    r#"!f() { test "$1" != get || printf 'username=%s\npassword=%s\n' "$SOURCE_USERNAME" "$SOURCE_PASSWORD"; }; f"#;

/// How Git, curl, SSH and git-lfs describe transient errors, in lower case. They have no status codes for them.
const TRANSIENT_MESSAGES: &[&str] = &[
    "returned error: 5",
    "returned error: 429",
    "http 5",
    "could not resolve",
    "no such host",
    "failed to connect",
    "connection refused",
    "connection reset",
    "connection closed",
    "timed out",
    "i/o timeout",
    "empty reply",
    "rpc failed; curl",
    "non-properly terminated",
    "recv failure",
    "server error",
    "rate limit",
    "unexpected eof",
    "send failure",
    "send disconnect: broken pipe",
    "couldn't connect to server",
    "could not connect to server",
    "transfer closed with",
    "was not closed cleanly",
    "error in the http2 framing layer",
    "ssl_error_syscall",
    "error in the pull function",
    // A proxy, in the words of newer and older curl, and of git-lfs. Its 403 or 407 is a refusal.
    "connect tunnel failed, response 5",
    "connect tunnel failed, response 408",
    "connect tunnel failed, response 429",
    "received http code 5",
    "received http code 408",
    "received http code 429",
    "proxy connect aborted",
    "connection to proxy closed",
    "bad gateway",
    "service unavailable",
    "gateway timeout",
    "too many requests",
    // The system's words, which SSH and git-lfs pass on.
    "network is unreachable",
    "network unreachable",
    "network is down",
    "no route to host",
    "host is down",
    "host is unreachable",
    "connection abort",
    "temporary failure in name resolution",
    "server misbehaving",
    "closed by remote host",
    "kex_exchange_identification",
    "tls handshake timeout",
];

/// Whether a Git command that failed with `error` is worth another try.
pub fn may_pass(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}").to_lowercase();
    error.is::<Stalled>() || TRANSIENT_MESSAGES.iter().any(|message| text.contains(message))
}

/// A Git command that ended with a failure.
#[derive(Debug, thiserror::Error)]
#[error("git {command} ended with {status}{stderr}")]
pub struct GitFailed {
    command: String,
    pub status: ExitStatus,
    stderr: String,
}

/// A value as it is written in a configuration file.
pub fn quote_in_config(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n"))
}

pub fn object_format(source: &Source) -> &'static str {
    if source.revision.len() == 64 { "--object-format=sha256" } else { "--object-format=sha1" }
}

/// The user that makes a checkout. OpenSSH will not run for a user that has no account.
pub async fn checkout_user(run: &Run) -> anyhow::Result<Option<User>> {
    let (Some(user), Some(Host::Ssh { .. })) = (run.user, run.spec.source.host()) else { return Ok(run.user) };
    match blocking(move || Ok(nix::unistd::User::from_uid(user.uid.into())?)).await? {
        Some(_) => Ok(Some(user)),
        None => second_user(run).await,
    }
}

/// A user with an account that no run has. It gets the run's group, so that other processes of that user cannot reach
/// its processes either.
pub async fn second_user(run: &Run) -> anyhow::Result<Option<User>> {
    let Some(user) = run.user else { return Ok(None) };
    let nobody =
        blocking(|| nix::unistd::User::from_name("nobody")?.context("there is no account called nobody")).await?;
    Ok(Some(User { uid: nobody.uid.as_raw(), ..user }))
}

#[derive(Clone)]
pub struct Git<'a> {
    run: &'a Run,
    user: Option<User>,
    home: PathBuf,
    variables: Variables,
    config: Vec<(String, String)>,
    has_credential: bool,
    stop: &'a CancellationToken,
}

impl<'a> Git<'a> {
    /// A Git without a credential. `home` is a private folder outside the workspace.
    pub fn new(run: &'a Run, user: Option<User>, home: &Path, stop: &'a CancellationToken) -> Self {
        let mut git = Self {
            run,
            user,
            home: home.to_owned(),
            variables: Variables::new(),
            config: Vec::new(),
            has_credential: false,
            stop,
        };
        git.set("GIT_TERMINAL_PROMPT", "0");
        git.set("GIT_ALLOW_PROTOCOL", "https:ssh");
        git.set("GIT_NO_REPLACE_OBJECTS", "1");
        // A checkout writes references as files.
        git.set("GIT_DEFAULT_REF_FORMAT", "files");
        git.set("GIT_LFS_FORCE_PROGRESS", "1");
        git.set(
            "GIT_SSH_COMMAND",
            "ssh -F /dev/null -o BatchMode=yes -o IdentityFile=none -o UserKnownHostsFile=/dev/null",
        );
        git.configure("core.hooksPath", "/dev/null");
        git.configure("core.fsmonitor", "false");
        git.configure("maintenance.auto", "false");
        git.configure("fetch.unpackLimit", "1");
        git.configure("fetch.recurseSubmodules", "false");
        git.configure("checkout.workers", "0");
        git
    }

    /// Adds the source's credential. An SSH key goes into the home, which the caller removes afterwards.
    /// This Git runs outside the run's sandbox, so it must never work where the run has been able to write.
    pub async fn with_credential(mut self) -> anyhow::Result<Self> {
        self.has_credential = true;
        match self.run.spec.source.host().context("the source has no usable address")? {
            Host::Https { origin, name } => {
                // Submodules that name this host by SSH are fetched over HTTPS, since that is the only credential.
                for ssh in [format!("git@{name}:"), format!("ssh://git@{name}/")] {
                    self.configure(&format!("url.{origin}/.insteadOf"), &ssh);
                }
                if let Some((username, password)) = login(self.run, &origin)? {
                    self.configure(&format!("credential.{origin}.helper"), CREDENTIAL_HELPER);
                    self.set("SOURCE_USERNAME", username);
                    self.set("SOURCE_PASSWORD", &password);
                }
            }
            Host::Ssh { name } => {
                let config = write_ssh_config(self.run, &name, &self.home, self.user).await?;
                self.set("GIT_SSH_COMMAND", &format!("ssh -F {}", config.display()));
            }
        }
        Ok(self)
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.to_owned(), value.to_owned());
    }

    /// The setting overrides whatever the repository's own configuration says.
    pub fn configure(&mut self, key: &str, value: &str) {
        self.config.push((key.to_owned(), value.to_owned()));
    }

    /// Runs a command that needs no network, and returns what it printed.
    pub async fn local(&self, folder: &Path, arguments: &[&str]) -> anyhow::Result<String> {
        self.call(folder, arguments, Input::NONE, None, Duration::MAX).await
    }

    /// Like [`Self::local`], with an input, and perhaps a `sink` for what it prints.
    pub async fn piped(
        &self,
        folder: &Path,
        arguments: &[&str],
        input: Input,
        sink: Option<OwnedFd>,
    ) -> anyhow::Result<String> {
        self.call(folder, arguments, input, sink, Duration::MAX).await
    }

    /// Runs a command that talks to a remote. It must report progress, or it will be taken for stalled.
    pub async fn remote(&self, folder: &Path, arguments: &[&str]) -> anyhow::Result<String> {
        self.call(folder, arguments, Input::NONE, None, self.run.settings.git_stall_timeout).await
    }

    async fn call(
        &self,
        folder: &Path,
        arguments: &[&str],
        input: Input,
        sink: Option<OwnedFd>,
        stall_timeout: Duration,
    ) -> anyhow::Result<String> {
        let mut program = self.run.tool("git", arguments, &self.home);
        program.variables.extend(self.variables.clone());
        program.variables.extend(config_variables(&self.config));
        program.folder = folder.to_owned();
        program.user = self.user;
        program.input = input;
        program.is_trusted = self.has_credential;
        let command = arguments.iter().find(|word| !word.starts_with('-')).unwrap_or(&"");
        let done = match complete(self.run, &program, sink, stall_timeout, self.stop).await {
            Err(error) if error.is::<Stalled>() => {
                Err(error.context(format!("git {command} passed --git-stall-timeout")))
            }
            done => done,
        }?;
        if !done.status.success() {
            let stderr = done.stderr_tail.labelled(": ");
            bail!(GitFailed { command: command.to_string(), status: done.status, stderr });
        }
        Ok(String::from_utf8_lossy(&done.printed).trim_end_matches('\n').to_owned())
    }
}

/// The user name and password from the source's connection, or else from the token for its forge.
fn login<'a>(run: &'a Run, origin: &str) -> anyhow::Result<Option<(&'a str, String)>> {
    let field = |name: &str| run.spec.secrets.field(run.spec.source.connection()?, name);
    let token = match run.spec.source.project() {
        Some(project) if project.kind == ForgeKind::GitLab => run.token_for(&project).map(|token| ("oauth2", token)),
        Some(project) => run.token_for(&project).map(|token| ("x-access-token", token)),
        None if origin == ForgeKind::GitHub.public_base() => {
            run.spec.secrets.github_token.as_ref().map(|token| ("x-access-token", token.expose().trim().to_owned()))
        }
        None => None,
    };
    let login = match (field("GIT_USERNAME"), field("GIT_PASSWORD")) {
        (Some(username), Some(password)) => Some((username.trim(), password.trim_end_matches(['\r', '\n']).to_owned())),
        _ => token,
    };
    if let Some((username, password)) = &login
        && (username.contains(['\r', '\n']) || password.contains(['\r', '\n']))
    {
        bail!("the source's user name, password or token has a line break in it");
    }
    Ok(login)
}

async fn write_ssh_config(run: &Run, host: &str, home: &Path, user: Option<User>) -> anyhow::Result<PathBuf> {
    // OpenSSH calls a key invalid if it has CRLF line ends or lacks the final line end.
    let field = |name: &str| {
        let text = run.spec.secrets.field(run.spec.source.connection()?, name)?;
        Some(text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n") + "\n")
    };
    let (Some(key), Some(known_hosts)) = (field("GIT_SSH_PRIVATE_KEY"), field("GIT_SSH_KNOWN_HOSTS")) else {
        bail!("an SSH source needs --source-connection, with GIT_SSH_PRIVATE_KEY and GIT_SSH_KNOWN_HOSTS");
    };
    let folder = home.display();
    let config = format!(
        "Host {host}\n  IdentityFile {folder}/key\nHost * !{host}\n  IdentityFile none\n\
         Host *\n  BatchMode yes\n  IdentitiesOnly yes\n  IdentityAgent none\n  StrictHostKeyChecking yes\n  \
         UserKnownHostsFile {folder}/known_hosts\n  GlobalKnownHostsFile /dev/null\n  UpdateHostKeys no\n"
    );
    let home = home.to_owned();
    blocking(move || {
        for (name, text) in [("key", key), ("known_hosts", known_hosts), ("ssh_config", config)] {
            let mut file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(home.join(name))?;
            fchown(&file, user.map(|user| user.uid), None)?;
            std::io::Write::write_all(&mut file, text.as_bytes())?;
        }
        Ok(home.join("ssh_config"))
    })
    .await
    .context("cannot write the SSH key")
}

/// The environment that gives Git these settings, which then show in no list of processes.
pub(crate) fn config_variables(config: &[(String, String)]) -> Vec<(String, String)> {
    let mut variables = vec![("GIT_CONFIG_COUNT".to_owned(), config.len().to_string())];
    for (index, (key, value)) in config.iter().enumerate() {
        variables.push((format!("GIT_CONFIG_KEY_{index}"), key.clone()));
        variables.push((format!("GIT_CONFIG_VALUE_{index}"), value.clone()));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn network_errors_are_transient_and_refusals_are_not() {
        for (text, is_transient) in [
            ("fatal: unable to access 'https://git.test/': CONNECT tunnel failed, response 502", true),
            ("fatal: unable to access 'https://git.test/': Received HTTP code 503 from proxy after CONNECT", true),
            ("fatal: unable to access 'https://git.test/': Proxy CONNECT aborted", true),
            (r#"batch response: Post "https://git.test/info/lfs/objects/batch": Bad Gateway"#, true),
            ("ssh: connect to host git.test port 22: Network is unreachable", true),
            ("ssh: connect to host git.test port 22: No route to host", true),
            ("Connection to git.test closed by remote host.", true),
            ("client_loop: send disconnect: Broken pipe", true),
            ("fatal: unable to access 'https://git.test/': CONNECT tunnel failed, response 403", false),
            ("fatal: unable to access 'https://git.test/': CONNECT tunnel failed, response 407", false),
            ("git@git.test: Permission denied (publickey). | fatal: Could not read from remote repository.", false),
            ("Host key verification failed.", false),
        ] {
            assert_eq!(may_pass(&anyhow::anyhow!(text)), is_transient, "{text}");
        }
    }
}
