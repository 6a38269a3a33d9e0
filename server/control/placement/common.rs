//! What containers and pods have in common.

use std::path::PathBuf;

use zeroshot_protocol::link::{Handshake, Settings, User, WorkerConfig};
use zeroshot_worker::host::RunFolder;

use super::LaunchSpec;
use crate::config::Limits;
use crate::readable;
use crate::storage::Storage;

/// Its value tells one storage's containers or Jobs from another's.
pub const SERVER_LABEL: &str = "zeroshot-target.server";

pub const PROGRAM: &str = "/.zeroshot/worker/zeroshot-target";
pub const TRUSTED_CERTIFICATES: &str = "/.zeroshot/trusted.pem";

/// What it takes to install packages, and to run and end programs as another user. Without `NET_RAW` and `NET_ADMIN`,
/// not even a setup can forge its address.
pub const CAPABILITIES: [&str; 7] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"];

/// The image calls it `zeroshot-run-0`.
const RUN_USER: User = User { uid: 50_000, gid: 50_000 };

/// What its container or Job is named after.
pub fn name_of(folder: &RunFolder) -> String {
    folder.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Points the settings to [`TRUSTED_CERTIFICATES`]. Returns the file that belongs there, if the operator has given any.
pub fn move_certificates(settings: &mut Settings, storage: &Storage) -> Option<PathBuf> {
    let file = storage.trusted_certificates();
    let bundles = settings.network.values_mut().filter(|value| file == **value);
    (bundles.map(|value| *value = TRUSTED_CERTIFICATES.to_owned()).count() > 0).then_some(file)
}

pub fn assignment(order: LaunchSpec, limits: Limits, settings: Settings) -> Handshake {
    let LaunchSpec { folder, base_layer, spec, size, .. } = order;
    let memory_limit = Some(format!("{}, for the size {size} (--sizes)", readable::size(limits.memory_bytes)));
    let (folder, settings) = (folder.path().to_owned(), Settings { memory_limit, ..settings });
    let layers = folder.join("layers");
    Handshake::Assign(WorkerConfig { folder, layers, base_layer, user: Some(RUN_USER), spec, settings }.into())
}

/// A command that prints where each agent CLI is. An empty `path` stands for the container's own.
pub fn search_for_agents(path: &str) -> Vec<String> {
    let search = ["/bin/bash", "-c", r#"PATH=${0:-$PATH} type -P "$@" || true"#, path];
    search.into_iter().map(String::from).chain(zeroshot_agents::programs().map(String::from)).collect()
}

pub fn agents_in(printed: &[u8]) -> Vec<(&'static str, Option<PathBuf>)> {
    let printed = String::from_utf8_lossy(printed);
    zeroshot_agents::programs()
        .map(|name| (name, printed.lines().map(PathBuf::from).find(|file| file.ends_with(name))))
        .collect()
}
