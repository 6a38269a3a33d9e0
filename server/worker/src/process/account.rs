//! An account for a run's user ID where the machine has none, since `whoami`, `ssh` and `initdb` need one.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use nix::unistd::{self, Uid};
use serde::{Deserialize, Serialize};
use zeroshot_protocol::link::{TOKEN_VARIABLE, User};

use crate::fixed_path::enter_mount_namespace;

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    /// The user, if the machine does not know it.
    unlisted: Option<User>,
    /// A folder that only the worker can write.
    scratch: PathBuf,
}

impl Account {
    /// Without a `user`, returns the worker's own account.
    pub fn of(user: Option<User>, scratch: &Path) -> Self {
        let uid = user.map_or_else(unistd::geteuid, |user| Uid::from_raw(user.uid));
        let scratch = scratch.to_owned();
        if let Ok(Some(listed)) = unistd::User::from_uid(uid) {
            return Self { name: listed.name, unlisted: None, scratch };
        }
        let mut account = Self { name: format!("zeroshot-run-{uid}"), unlisted: user, scratch };
        // Only a worker in a container or a pod has a token. There `/etc` is the run's own.
        if std::env::var_os(TOKEN_VARIABLE).is_some() {
            let entries = account.entries("/nonexistent");
            if entries.iter().all(|(file, line)| append(Path::new(file), line).is_ok()) {
                account.unlisted = None;
            }
        }
        account
    }

    /// Makes the account exist for this process and its descendants alone, in a mount namespace of their own.
    ///
    /// The process must have one thread. It fails without the right to mount, as in an ordinary container.
    pub(super) fn add_privately(&self, home: &str) -> io::Result<()> {
        if self.unlisted.is_none() {
            return Ok(());
        }
        enter_mount_namespace()?;
        let copy = self.scratch.join(format!("accounts-{}", std::process::id()));
        for (file, line) in self.entries(home) {
            fs::write(&copy, fs::read(file)?)?;
            fs::set_permissions(&copy, Permissions::from_mode(0o644))?;
            append(&copy, &line)?;
            mount(Some(&copy), file, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
            fs::remove_file(&copy)?;
        }
        Ok(())
    }

    /// Each file, with the line that it lacks.
    fn entries(&self, home: &str) -> Vec<(&'static str, String)> {
        let Some(User { uid, gid }) = self.unlisted else { return Vec::new() };
        let name = &self.name;
        let home = if home.contains([':', '\n']) { "/nonexistent" } else { home };
        vec![(USERS, format!("{name}:*:{uid}:{gid}::{home}:/bin/bash")), (GROUPS, format!("{name}:*:{gid}:"))]
    }
}

fn append(file: &Path, line: &str) -> io::Result<()> {
    let separator = if fs::read(file)?.last().is_some_and(|last| *last != b'\n') { "\n" } else { "" };
    File::options().append(true).open(file)?.write_all(format!("{separator}{line}\n").as_bytes())
}
