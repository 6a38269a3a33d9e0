//! Runs Git with no configuration but ours, and with a credential that only the source's own host can get.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::source::Host;

use crate::process::{Stalled, User, complete};
use crate::run::{Run, Variables, blocking};

/// Unlike a fixed header, a helper is asked again for each host, so a redirect or a submodule cannot take the
/// password elsewhere. The variables have no `GIT_` prefix, since git-lfs copies those into its error logs.
const CREDENTIAL_HELPER: &str = r#"!f() { test "$1" != get || printf 'username=%s\npassword=%s\n' "$SOURCE_USERNAME" "$SOURCE_PASSWORD"; }; f"#;

pub struct Git<'a> {
    run: &'a Run,
    user: Option<User>,
    home: PathBuf,
    variables: Variables,
    stop: &'a CancellationToken,
}

impl<'a> Git<'a> {
    /// `home` is a private folder outside the workspace, which the caller removes afterwards.
    pub async fn new(
        run: &'a Run,
        user: Option<User>,
        home: &Path,
        stop: &'a CancellationToken,
    ) -> anyhow::Result<Self> {
        let mut variables = Variables::new();
        let mut set = |name: &str, value: &str| variables.insert(name.to_owned(), value.to_owned());
        set("GIT_TERMINAL_PROMPT", "0");
        set("GIT_ALLOW_PROTOCOL", "https:ssh");
        set("GIT_LFS_FORCE_PROGRESS", "1");
        set(
            "GIT_SSH_COMMAND",
            "ssh -F /dev/null -o BatchMode=yes -o IdentityFile=none -o UserKnownHostsFile=/dev/null",
        );

        let fixed = [
            ("core.hooksPath", "/dev/null"),
            ("maintenance.auto", "false"),
            ("fetch.unpackLimit", "1"),
            ("fetch.recurseSubmodules", "false"),
            ("checkout.workers", "0"),
        ];
        let mut config = Vec::from(fixed.map(|(key, value)| (key.to_owned(), value.to_owned())));
        match run.source.host().context("the source has no usable address")? {
            Host::Https { origin, name } => {
                // The one credential that we have then also serves submodules that name this host by SSH.
                for ssh in [format!("git@{name}:"), format!("ssh://git@{name}/")] {
                    config.push((format!("url.{origin}/.insteadOf"), ssh));
                }
                if let Some((username, password)) = login(run, &origin)? {
                    config.push((format!("credential.{origin}.helper"), CREDENTIAL_HELPER.to_owned()));
                    set("SOURCE_USERNAME", username);
                    set("SOURCE_PASSWORD", password);
                }
            }
            Host::Ssh { name } => {
                let config = write_ssh_config(run, &name, home, user).await?;
                set("GIT_SSH_COMMAND", &format!("ssh -F {}", config.display()));
            }
        }
        set("GIT_CONFIG_COUNT", &config.len().to_string());
        for (index, (key, value)) in config.iter().enumerate() {
            set(&format!("GIT_CONFIG_KEY_{index}"), key);
            set(&format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        Ok(Self { run, user, home: home.to_owned(), variables, stop })
    }

    /// Runs a command that needs no network, and returns what it printed.
    pub async fn local(&self, folder: &Path, arguments: &[&str]) -> anyhow::Result<OsString> {
        self.call(folder, arguments, Duration::MAX).await
    }

    /// Runs a command that talks to a remote. It must report progress, or it will be taken for stalled.
    pub async fn remote(&self, folder: &Path, arguments: &[&str]) -> anyhow::Result<()> {
        self.call(folder, arguments, self.run.settings.git_stall_timeout).await.map(drop)
    }

    async fn call(&self, folder: &Path, arguments: &[&str], patience: Duration) -> anyhow::Result<OsString> {
        let mut program = self.run.tool("git", arguments, &self.home);
        program.variables.extend(self.variables.clone());
        (program.folder, program.user) = (folder.to_owned(), self.user);
        let command = arguments.iter().find(|word| !word.starts_with('-')).unwrap_or(&"");
        let done = match complete(&program, None, patience, &self.run.redactor, self.stop).await {
            Err(error) if error.is::<Stalled>() => {
                Err(error.context(format!("git {command} passed --git-stall-timeout")))
            }
            done => done,
        }?;
        if !done.status.success() {
            bail!("git {command} ended with {}{}", done.status, done.complaints.labelled(": "));
        }
        Ok(OsString::from_vec(done.printed))
    }
}

/// The source's connection, or else the GitHub token if the source is on github.com.
fn login<'a>(run: &'a Run, origin: &str) -> anyhow::Result<Option<(&'a str, &'a str)>> {
    let field = |name: &str| run.secrets.field(run.source.connection()?, name);
    let token = run.secrets.github_token.as_ref().filter(|_| origin == "https://github.com");
    let login = match (field("GIT_USERNAME"), field("GIT_PASSWORD"), token) {
        (Some(username), Some(password), _) => (username.trim(), password.trim_end_matches(['\r', '\n'])),
        (_, _, Some(token)) => ("x-access-token", token.expose().trim()),
        _ => return Ok(None),
    };
    if [login.0, login.1].iter().any(|text| text.contains(['\r', '\n'])) {
        bail!("the source's user name, password or token has a line break in it");
    }
    Ok(Some(login))
}

async fn write_ssh_config(run: &Run, host: &str, home: &Path, user: Option<User>) -> anyhow::Result<PathBuf> {
    // OpenSSH calls a key invalid if it has CRLF line ends or lacks the last one.
    let field = |name: &str| {
        let text = run.secrets.field(run.source.connection()?, name)?;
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
            let mut file =
                std::fs::File::options().write(true).create_new(true).mode(0o600).open(home.join(name))?;
            fchown(&file, user.map(|user| user.uid), None)?;
            std::io::Write::write_all(&mut file, text.as_bytes())?;
        }
        Ok(home.join("ssh_config"))
    })
    .await
    .context("cannot write the SSH key")
}
