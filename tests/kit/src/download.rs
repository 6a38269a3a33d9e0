//! A run's result, fetched and opened as a user would: with `curl` and `tar`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::machine::{SYSTEM_PATH, public_folder};
use super::process::{Running, stdout_of};
use super::run::Run;
use super::world::World;

pub struct Download {
    /// 0 if no answer came.
    pub status: u16,
    /// False if the transfer was aborted.
    pub is_whole: bool,
    body: NamedTempFile,
}

impl Download {
    pub fn of(url: &str) -> Self {
        Self::with_key(url, None)
    }

    pub fn with_key(url: &str, key: Option<&str>) -> Self {
        let body = NamedTempFile::with_prefix("zeroshot-e2e-").unwrap();
        let mut curl = Command::new("curl");
        curl.env_clear().env("PATH", SYSTEM_PATH).args(["-q", "-sS", "-w", "%{http_code}", url]);
        curl.args(key.iter().flat_map(|key| ["--oauth2-bearer", key]));
        let output = Running::start(curl.arg("-o").arg(body.path())).finish();
        Self { status: output.stdout.parse().unwrap(), is_whole: output.status.success(), body }
    }

    pub fn path(&self) -> &Path {
        self.body.path()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.body).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status == 200, "the download got {}: {}", self.status, self.text());
        assert!(self.is_whole, "the download was aborted");
        self
    }

    /// The message of the problem that came with a 404.
    #[track_caller]
    pub fn not_found(&self) -> String {
        assert_eq!(self.status, 404);
        let problem: Value = serde_json::from_str(&self.text()).expect("a JSON problem");
        problem["message"].as_str().expect("a message").to_owned()
    }

    #[track_caller]
    pub fn unpacked(self) -> Files {
        let (archive, files) = (self.succeeded(), Files(public_folder()));
        let mut tar = Command::new("tar");
        stdout_of(tar.args(["--no-same-owner", "-xzpf"]).arg(archive.path()).arg("-C").arg(files.root()));
        files
    }
}

impl World {
    /// Where the server keeps the run's patch.
    pub fn stored_patch(&self, run: &Run) -> PathBuf {
        self.server.storage().join(format!("patches/{}.patch", run.id))
    }
}

/// An unpacked workspace.
pub struct Files(TempDir);

impl Files {
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        match fs::read_to_string(self.path(name)) {
            Ok(text) => text,
            Err(error) => panic!("cannot read {name} from the archive: {error}"),
        }
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        // Only root can empty a read-only folder.
        let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(self.root()).output();
    }
}
