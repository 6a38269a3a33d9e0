//! Lets a confined run use the toolchains of the server's user. Their launchers look in `$HOME`, which is new in a run.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::link;
use crate::search_path::{is_on_path, toolchains};

/// Links the user's toolchains into `home`, except where setup has installed its own.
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
