//! The Git identity in a home's `.gitconfig`, which a repository's own configuration overrides.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::authorship::Author;

use crate::git::quote_in_config;
use crate::process::User;
use crate::run::Run;
use crate::tool::complete;

const FILE: &str = ".gitconfig";
const SYSTEM_FILE: &str = "/etc/gitconfig";
/// A hook may have left anything in the file's place, such as a pipe that never opens.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Identity {
    author: Author,
    /// What a hook has set.
    name: Option<String>,
    email: Option<String>,
}

impl Identity {
    pub fn of(author: &Author) -> Self {
        Self { author: author.clone(), name: None, email: None }
    }

    pub fn write(&self, home: &Path) -> anyhow::Result<()> {
        let system = fs::read_to_string(SYSTEM_FILE).unwrap_or_default();
        let mut file = File::create_new(home.join(FILE)).context("cannot write the Git identity")?;
        file.write_all(self.config(&system).as_bytes())?;
        // The time tells later whether a hook has changed the file.
        Ok(file.set_modified(SystemTime::UNIX_EPOCH)?)
    }

    /// The run's author fills in only what neither a hook nor the `system` configuration has set.
    fn config(&self, system: &str) -> String {
        let mut config = "[user]\n".to_owned();
        for (key, of_hook, of_run) in
            [("name", &self.name, &self.author.name), ("email", &self.email, &self.author.email)]
        {
            let default = Some(&of_run.0).filter(|_| !sets_user_key(system, key));
            if let Some(value) = of_hook.as_ref().or(default) {
                config += &format!("\t{key} = {}\n", quote_in_config(value));
            }
        }
        config
    }

    pub async fn updated_from(
        mut self,
        run: &Run,
        home: &Path,
        owner: Option<User>,
        stop: &CancellationToken,
    ) -> anyhow::Result<Self> {
        if tokio::fs::symlink_metadata(home.join(FILE)).await?.modified()? == SystemTime::UNIX_EPOCH {
            return Ok(self);
        }
        let mut git = run.tool("git", &["config", "--global", "--null", "--get-regexp", r"^user\.(name|email)$"], home);
        git.folder = home.to_owned();
        git.user = owner;
        let printed = complete(run, &git, None, READ_TIMEOUT, stop).await?.printed;
        for entry in String::from_utf8_lossy(&printed).split('\0') {
            match entry.split_once('\n') {
                Some(("user.name", name)) if name != self.author.name.0 => self.name = Some(name.to_owned()),
                Some(("user.email", email)) if email != self.author.email.0 => self.email = Some(email.to_owned()),
                _ => {}
            }
        }
        Ok(self)
    }
}

fn sets_user_key(config: &str, key: &str) -> bool {
    let mut is_in_section = false;
    config.to_lowercase().lines().map(str::trim).any(|line| {
        if line.starts_with('[') {
            is_in_section = line.starts_with("[user]");
        }
        is_in_section && line.trim_start_matches("[user]").split_once('=').is_some_and(|(name, _)| name.trim() == key)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_in_the_system_configuration_is_not_overridden() {
        let identity = Identity::of(&r#"The "Bot" <bot@example.test>"#.parse().unwrap());
        let system = "[user]\n\tEmail = image@example.test\n[filter \"a\"]\n\tname = a\n";
        assert_eq!(identity.config(system), "[user]\n\tname = \"The \\\"Bot\\\"\"\n");
    }
}
