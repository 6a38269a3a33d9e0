//! The references that a checkout starts with, as a clone has them: its branch, the tags and `origin/HEAD`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{fchown, lchown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::folder::create_private;
use crate::git::Git;
use crate::process::User;
use crate::run::blocking;

pub const TAGS: &str = "+refs/tags/*:refs/tags/*";
/// A pattern, unlike a plain `HEAD`, is no error where the remote's `HEAD` names a branch that does not exist.
pub const HEAD: &str = "+HEAD*:refs/remote-HEAD*";
/// Where [`HEAD`] puts the tip of the default branch.
pub const FETCHED_HEAD: &str = "refs/remote-HEAD";

/// The tip of the source's branch when the server last looked. Unlike `origin/BRANCH`, no `git fetch` moves it.
pub const BASE: &str = "refs/zeroshot/base";

pub fn tracking(branch: &str) -> String {
    format!("refs/remotes/origin/{branch}")
}

#[derive(Default, Serialize, Deserialize)]
pub struct Refs {
    /// Object IDs, by the full name of the reference.
    pub targets: BTreeMap<String, String>,
    default_branch: Option<String>,
}

impl Refs {
    pub fn set_default_branch(&mut self, branch: String, tip: &str) {
        self.targets.entry(tracking(&branch)).or_insert_with(|| tip.to_owned());
        self.default_branch = Some(branch);
    }

    /// Writes the references into a new repository, none of whose owner's processes may be running. That saves a
    /// process, and a file for each tag.
    pub async fn write(self, git_folder: PathBuf, owner: Option<User>) -> anyhow::Result<()> {
        let uid = owner.map(|owner| owner.uid);
        let gid = owner.map(|owner| owner.gid);
        let writing = blocking(move || {
            let create = |name: &str, text: String| {
                let mut file = File::create(git_folder.join(name))?;
                fchown(&file, uid, gid)?;
                file.write_all(text.as_bytes())
            };
            if let Some(branch) = &self.default_branch {
                for folder in ["refs/remotes", "refs/remotes/origin"].map(|name| git_folder.join(name)) {
                    fs::create_dir_all(&folder)?;
                    lchown(&folder, uid, gid)?;
                }
                create(&tracking("HEAD"), format!("ref: {}\n", tracking(branch)))?;
            }
            Ok(create("packed-refs", self.targets.iter().map(|(name, id)| format!("{id} {name}\n")).collect())?)
        });
        writing.await.context("cannot write the references")
    }
}

/// Sets [`BASE`] in a new repository, none of whose owner's processes may be running.
pub async fn write_base(git_folder: &Path, tip: &str, owner: Option<User>) -> anyhow::Result<()> {
    let file = git_folder.join(BASE);
    let text = format!("{tip}\n");
    blocking(move || {
        create_private(file.parent().unwrap_or(&file), owner)?;
        fs::write(&file, text)?;
        Ok(lchown(file, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?)
    })
    .await
}

/// Git's record of what a remote said in a fetch.
///
/// The remote names its default branch there, and `git fetch` does not pass that on. To ask again with `ls-remote`
/// would take a second connection.
pub struct PacketTrace(PathBuf);

impl PacketTrace {
    /// Returns the trace, and a Git that writes to it.
    pub fn start<'a>(git: &Git<'a>) -> (Self, Git<'a>) {
        let file = git.home().join("packets");
        let mut git = git.clone();
        git.set("GIT_TRACE_PACKET", &file.display().to_string());
        (Self(file), git)
    }

    pub async fn into_default_branch(self) -> anyhow::Result<Option<String>> {
        let trace = match tokio::fs::read(&self.0).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.context("cannot read Git's trace")?,
        };
        tokio::fs::remove_file(&self.0).await?;
        let branch = default_branch_in(&String::from_utf8_lossy(&trace));
        Ok(branch.filter(|branch| branch != "HEAD" && !branch.contains(char::is_control)))
    }
}

/// Reads versions 2 and 0 of Git's protocol. The last mention is from the fetch that succeeded.
fn default_branch_in(trace: &str) -> Option<String> {
    let after_mark = |line: &'_ str| {
        let marks = [" HEAD symref-target:refs/heads/", "symref=HEAD:refs/heads/"];
        let (_, rest) = marks.iter().find_map(|mark| line.split_once(mark))?;
        unescape(rest.split(' ').next()?)
    };
    trace.lines().rev().find_map(after_mark)
}

/// The trace has each byte beyond ASCII as a backslash and an octal number, which may be that of a negative `char`.
fn unescape(text: &str) -> Option<String> {
    let mut pieces = text.split('\\');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let digits = if piece.starts_with("37777777") { 11 } else { 3 };
        let (number, rest) = piece.split_at_checked(digits)?;
        bytes.push(u32::from_str_radix(number, 8).ok()?.to_le_bytes()[0]);
        bytes.extend(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}

/// Whether the tags that a fetch has written, a file each, are enough to slow down every checkpoint.
pub async fn has_many_loose_tags(git_folder: &Path) -> anyhow::Result<bool> {
    const MANY: usize = 50;
    let mut pending = vec![git_folder.join("refs/tags")];
    blocking(move || {
        let mut count = 0;
        while let Some(folder) = pending.pop().filter(|_| count < MANY) {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                count += 1;
                if entry.file_type()?.is_dir() {
                    pending.push(entry.path());
                }
            }
        }
        Ok(count >= MANY)
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_branch_is_read_from_either_protocol() {
        for (trace, branch) in [
            ("packet: fetch< 1a2b HEAD symref-target:refs/heads/a/b\npacket: fetch< 0000", Some("a/b")),
            (r"packet: fetch< 1a2b HEAD\0thin-pack symref=HEAD:refs/heads/trunk agent=git/2", Some("trunk")),
            (r"packet: fetch< 1a2b HEAD symref-target:refs/heads/\303\2511", Some("é1")),
            (r"packet: fetch< 1a2b HEAD symref-target:refs/heads/\37777777703\377777776511", Some("é1")),
            ("packet: fetch< 1a2b refs/heads/old symref-target:refs/heads/new", None),
        ] {
            assert_eq!(default_branch_in(trace).as_deref(), branch);
        }
    }
}
