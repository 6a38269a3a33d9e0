//! A published repository, and the checkout from which a test commits to it.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::machine::SYSTEM_PATH;
use super::process::stdout_of;

#[derive(Clone)]
pub struct Repository {
    pub url: String,
    pub bare: PathBuf,
    /// Its branch `main` tracks `url`, as in a user's own clone.
    pub checkout: PathBuf,
}

impl Repository {
    pub(super) fn create(url: String, bare: PathBuf, checkout: PathBuf) -> Self {
        fs::create_dir_all(&bare).unwrap();
        fs::create_dir_all(&checkout).unwrap();
        stdout_of(git_in(&bare).args(["init", "--bare", "--template=", "-b", "main"]));
        stdout_of(git_in(&checkout).args(["init", "--template=", "-b", "main"]));
        // Every commit and push would start Git's maintenance, which has nothing to do here.
        let no_maintenance = "[maintenance]\nauto = false\n";
        append(&bare.join("config"), no_maintenance);
        let fetch = "+refs/heads/*:refs/remotes/origin/*";
        let origin = format!("[remote \"origin\"]\nurl = {url:?}\npushurl = {bare:?}\nfetch = {fetch}\n");
        append(&checkout.join(".git/config"), &(origin + no_maintenance));
        Self { url, bare, checkout }
    }

    /// Runs Git in the checkout.
    #[track_caller]
    pub fn git(&self, args: &[&str]) -> String {
        stdout_of(git_in(&self.checkout).args(args))
    }

    pub fn head(&self) -> String {
        self.git(&["rev-parse", "HEAD"])
    }

    /// Commits `files`, each a path and its text, and pushes. Returns the revision.
    pub fn commit(&self, files: &[(&str, &str)]) -> String {
        for (path, text) in files {
            write(&self.checkout.join(path), text);
        }
        self.git(&Vec::from_iter(["add", "--"].into_iter().chain(files.iter().map(|(path, _)| *path))));
        self.git(&["commit", "-m", "Change the app"]);
        self.git(&["push", "-u", "origin", "main"]);
        self.head()
    }

    /// Has the checkout take a run's patch.
    #[track_caller]
    pub fn apply(&self, patch: &Path) {
        stdout_of(git_in(&self.checkout).arg("apply").arg(patch));
    }

    /// Commits a submodule at `path`, pinned to `revision` of `url`.
    pub fn commit_submodule(&self, path: &str, url: &str, revision: &str) -> String {
        for (key, value) in [("path", path), ("url", url)] {
            self.git(&["config", "--file", ".gitmodules", &format!("submodule.{path}.{key}"), value]);
        }
        self.git(&["add", ".gitmodules"]);
        self.git(&["update-index", "--add", "--cacheinfo", &format!("160000,{revision},{path}")]);
        self.commit(&[])
    }

    /// Commits a pointer at `path`. Returns the file from which the host serves its content.
    pub fn commit_to_lfs(&self, path: &str, content: &str) -> PathBuf {
        write(&self.checkout.join(path), content);
        let pointer = self.git(&["lfs", "pointer", "--file", path]) + "\n";
        let id = pointer.lines().find_map(|line| line.strip_prefix("oid sha256:")).unwrap();
        let object = self.bare.join("info/lfs/objects").join(id);
        write(&object, content);
        let attributes = format!("{path} filter=lfs diff=lfs merge=lfs -text\n");
        self.commit(&[(path, &pointer), (".gitattributes", &attributes)]);
        object
    }
}

/// Git, without the settings of the machine and of whoever runs the tests.
pub(super) fn git_in(folder: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(folder).env_clear().env("PATH", SYSTEM_PATH).env("GIT_CONFIG_NOSYSTEM", "1");
    git.args(["-c", "user.name=Test", "-c", "user.email=test@example.test"]);
    git
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn append(path: &Path, text: &str) {
    fs::File::options().append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}
