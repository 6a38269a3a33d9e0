//! Finds programs and toolchains through a `PATH`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Each toolchain's folder in a home, with the folder on the `PATH` that holds its launchers.
const TOOLCHAINS: [(&str, &str); 2] = [(".rustup", ".cargo/bin"), (".volta", ".volta/bin")];

pub fn locate(program: &str, path: &str) -> Option<PathBuf> {
    std::env::split_paths(path).map(|folder| folder.join(program)).find(|file| is_program(file))
}

pub fn is_program(file: &Path) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

pub fn is_on_path(folder: &Path, path: &str) -> bool {
    std::env::split_paths(path).any(|entry| entry == folder)
}

/// The toolchain folders that programs on `path` need, relative to `users_home`. A run may only read them.
pub fn toolchains(users_home: &Path, path: &str) -> impl Iterator<Item = &'static str> {
    let needed = TOOLCHAINS.into_iter().filter(|(_, launchers)| is_on_path(&users_home.join(launchers), path));
    needed.map(|(folder, _)| folder).filter(|folder| users_home.join(folder).is_dir())
}
