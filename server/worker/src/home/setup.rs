//! Setup's home, which holds both the tools that it installed there and the credentials that it used.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::output::Redactor;
use crate::process::User;

/// Programs keep logins here, including tokens that they got in exchange for a secret, which no search would find.
pub const LOGIN_FOLDERS: [&str; 12] =
    [".aws", ".azure", ".config", ".docker", ".gnupg", ".gradle", ".kube", ".m2", ".npm", ".nuget", ".pip", ".ssh"];
/// A larger file is a program or its data, and to search those would delay the run.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;
const MAX_SCRIPT_BYTES: u64 = 16 << 10;

/// The paths in `home` to which a link in `tools`, or a script in its `bin`, leads.
pub fn paths_in_use(tools: &Path, home: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let real_home = home.canonicalize().unwrap_or_else(|_| home.to_owned());
    let bin = tools.join("bin");
    let mut paths = Vec::new();
    let mut pending = vec![tools.to_owned()];
    while let Some(folder) = pending.pop() {
        // Setup may have removed the folder, or left a folder that its own user cannot read.
        for entry in fs::read_dir(&folder).into_iter().flatten() {
            let entry = entry?;
            let path = entry.path();
            let kind = entry.file_type()?;
            if kind.is_dir() {
                pending.push(path);
                continue;
            }
            if kind.is_symlink() {
                // The link's direct target counts too, since a link in the home may lead out of it again.
                paths.extend(fs::read_link(&path).ok().filter(|target| target.starts_with(home)));
                let target = path.canonicalize().unwrap_or_default();
                paths.extend(target.strip_prefix(&real_home).map(|within| home.join(within)));
            }
            if folder == bin && path.is_file() {
                paths.extend(paths_in_script(&path, home).unwrap_or_default());
            }
        }
    }
    Ok(paths)
}

fn paths_in_script(script: &Path, home: &Path) -> io::Result<Vec<PathBuf>> {
    let mut start = Vec::new();
    File::open(script)?.take(MAX_SCRIPT_BYTES).read_to_end(&mut start)?;
    let text = String::from_utf8_lossy(&start);
    let prefix = home.to_string_lossy();
    let rests = text.split(prefix.as_ref()).skip(1);
    let within = rests.filter_map(|rest| rest.split(|c: char| c.is_whitespace() || "\"':;".contains(c)).next());
    Ok(within.map(|path| home.join(path.trim_start_matches('/'))).collect())
}

/// Gives `home` to `user`, except what may hold a login. Returns the files that held one of the `credentials`.
///
/// Links are not followed, and a file with a second hard link keeps its owner: it may be a system file.
pub fn hand_over_without_credentials(
    home: &Path,
    in_use: &[PathBuf],
    user: User,
    credentials: Option<&Redactor>,
) -> anyhow::Result<Vec<PathBuf>> {
    let mut with_secrets = Vec::new();
    let mut pending = vec![home.to_owned()];
    while let Some(path) = pending.pop() {
        let within = path.strip_prefix(home)?;
        let mut give = || {
            let metadata = fs::symlink_metadata(&path)?;
            let is_withheld = may_hold_a_login(within, &metadata) && !in_use.iter().any(|used| used.starts_with(&path));
            if metadata.is_dir() && is_withheld {
                lchown(&path, Some(0), Some(0))?;
                return fs::set_permissions(&path, Permissions::from_mode(0o700));
            }
            if metadata.is_dir() {
                for entry in fs::read_dir(&path)? {
                    pending.push(entry?.path());
                }
            } else if is_withheld {
                return fs::remove_file(&path);
            } else if holds_a_secret(&path, &metadata, credentials)? {
                with_secrets.push(within.to_owned());
                return fs::remove_file(&path);
            } else if metadata.nlink() > 1 {
                return Ok(());
            }
            lchown(&path, Some(user.uid), Some(user.gid))
        };
        give().with_context(|| format!("cannot give {} to the run's user", path.display()))?;
    }
    Ok(with_secrets)
}

/// `path` is relative to the home.
pub fn may_hold_a_login(path: &Path, metadata: &Metadata) -> bool {
    // Each program has a folder of its own in `.config`, and only those that a tool leads to are given.
    if path.parent() == Some(Path::new(".config")) {
        return true;
    }
    if metadata.is_dir() {
        return LOGIN_FOLDERS.iter().any(|folder| path == Path::new(folder));
    }
    let is_dotfile = path.parent() == Some(Path::new("")) && path.as_os_str().as_bytes().starts_with(b".");
    let is_private = metadata.mode() & 0o104 == 0;
    let is_named_so = path.ends_with("credentials") || path.ends_with("credentials.toml");
    metadata.is_file() && (is_dotfile || is_private || is_named_so)
}

fn holds_a_secret(path: &Path, metadata: &Metadata, credentials: Option<&Redactor>) -> io::Result<bool> {
    match credentials {
        Some(credentials) if metadata.is_file() && metadata.len() <= MAX_SEARCHED_BYTES => {
            Ok(credentials.find(&fs::read(path)?).is_some())
        }
        _ => Ok(false),
    }
}
