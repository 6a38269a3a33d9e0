//! Code that several placements share.

use std::path::{Path, PathBuf};

use zeroshot_protocol::link::{Handshake, Settings, User, WorkerConfig};

use super::LaunchSpec;
use crate::body_writer::ArchiveFormat;
use crate::config::Limits;
use crate::readable;
use crate::storage::Storage;

/// This label's value identifies the storage that a container or Job belongs to.
pub const SERVER_LABEL: &str = "zeroshot-target.server";

pub const TRUSTED_CERTIFICATES: &str = "/.zeroshot/trusted.pem";

/// The capabilities needed to install packages, and to run and end programs as another user. Without `NET_RAW` and
/// `NET_ADMIN`, not even a setup can forge its address.
pub const CAPABILITIES: [&str; 7] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"];

/// The image names this user `zeroshot-run-0`.
const RUN_USER: User = User { uid: 50_000, gid: 50_000 };

/// Points the settings to [`TRUSTED_CERTIFICATES`]. Returns the file that belongs there, if the operator has given any.
pub fn move_certificates(settings: &mut Settings, storage: &Storage) -> Option<PathBuf> {
    let file = storage.trusted_certificates();
    let mut is_used = false;
    for value in settings.network.values_mut() {
        if file == *value {
            *value = TRUSTED_CERTIFICATES.to_owned();
            is_used = true;
        }
    }
    is_used.then_some(file)
}

/// The first message to a new worker in a container or a pod.
pub fn handshake(launch: LaunchSpec, limits: Limits, settings: Settings, storage: &Storage) -> Handshake {
    let LaunchSpec { folder, base_layer, spec, size, .. } = launch;
    let memory_limit = Some(format!("{}, for the size {size} (--sizes)", readable::size(limits.memory_bytes)));
    let settings = Settings { memory_limit, ..settings };
    let folder = folder.path().to_owned();
    let layers = folder.join("layers");
    let fixed_path = Some(storage.fixed_path());
    Handshake::Assign(
        WorkerConfig { folder, fixed_path, layers, pool: None, base_layer, user: Some(RUN_USER), spec, settings }
            .into(),
    )
}

/// The command that exports a workspace. The run has no process left that could change it, so plain `tar` is safe.
pub fn tar_command(workspace: &Path, format: ArchiveFormat) -> Vec<String> {
    let create = if format == ArchiveFormat::TarGz { "-cz" } else { "-c" };
    let workspace = workspace.to_string_lossy();
    let command = ["tar", create, "--sparse", "--owner=0", "--group=0", "--mode=u-s,g-s", "-C", &workspace, "."];
    command.map(String::from).into()
}

/// A command that prints where each agent CLI is. An empty `path` stands for the container's own.
pub fn find_agents_command(path: &str) -> Vec<String> {
    let search = ["/bin/bash", "-c", r#"PATH=${0:-$PATH} type -P "$@" || true"#, path];
    search.into_iter().map(String::from).chain(zeroshot_agents::programs().map(String::from)).collect()
}

/// Reads the output of [`find_agents_command`].
pub fn parse_agents(printed: &[u8]) -> Vec<(&'static str, Option<PathBuf>)> {
    let printed = String::from_utf8_lossy(printed);
    zeroshot_agents::programs()
        .map(|name| (name, printed.lines().map(PathBuf::from).find(|file| file.ends_with(name))))
        .collect()
}
