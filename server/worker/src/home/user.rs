//! Lets a confined run use the toolchains of the server's user. Their launchers look in `$HOME`, which is new in a run.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::link;

/// Each folder, with the one on the `PATH` that holds its launchers. A run may read them, and no more.
const TOOLCHAINS: [(&str, &str); 2] = [(".rustup", ".cargo/bin"), (".volta", ".volta/bin")];

/// Those of `users_home` that programs on `path` need, relative to it.
pub fn toolchains(users_home: &Path, path: &str) -> impl Iterator<Item = &'static str> {
    let needed = TOOLCHAINS.into_iter().filter(|(_, launchers)| is_on_path(&users_home.join(launchers), path));
    needed.map(|(folder, _)| folder).filter(|folder| users_home.join(folder).is_dir())
}

/// What setup has installed comes first.
pub fn share(users_home: &Path, path: &str, home: &Path) -> io::Result<()> {
    for folder in toolchains(users_home, path).filter(|folder| !home.join(folder).exists()) {
        link(users_home, home, Path::new(folder))?;
    }
    if !is_on_path(&users_home.join(".local/bin"), path) {
        return Ok(());
    }
    // Python's packages are named in a file, so that the run can still install its own with `pip install --user`.
    for version in fs::read_dir(users_home.join(".local/lib")).into_iter().flatten() {
        let packages = Path::new(".local/lib").join(version?.file_name()).join("site-packages");
        if users_home.join(&packages).is_dir() {
            fs::create_dir_all(home.join(&packages))?;
            fs::write(home.join(&packages).join("server-user.pth"), users_home.join(&packages).as_os_str().as_bytes())?;
        }
    }
    Ok(())
}

fn is_on_path(folder: &Path, path: &str) -> bool {
    std::env::split_paths(path).any(|entry| entry == folder)
}
