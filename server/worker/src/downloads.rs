//! Where package managers keep what they download.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use zeroshot_agents::Variables;

/// Within a home. None of them holds its manager's settings or logins.
pub const FOLDERS: [&str; 16] = [
    APT,
    ".cache/node/corepack",
    ".cache/pip",
    ".cache/pnpm",
    ".cache/pypoetry/cache",
    ".cache/uv",
    ".cache/yarn",
    ".cargo/git",
    CRATES,
    ".gradle/caches/modules-2",
    ".gradle/wrapper",
    ".local/share/pnpm/store",
    ".m2/repository",
    ".npm/_cacache",
    ".yarn/berry/cache",
    "go/pkg/mod",
];
pub const CRATES: &str = ".cargo/registry";
pub const APT: &str = ".cache/apt";

/// Java takes its home from the user's account, so Maven and Gradle must be told about `$HOME`.
pub fn variables(home: &Path) -> Variables {
    let mut variables = Variables::from([("GRADLE_USER_HOME".to_owned(), home.join(".gradle").display().to_string())]);
    // Maven's launcher splits its options at spaces.
    if let Some(home) = home.to_str().filter(|home| !home.contains(char::is_whitespace)) {
        variables.insert("MAVEN_OPTS".to_owned(), format!("-Dmaven.repo.local={home}/.m2/repository"));
    }
    variables
}

/// Writes settings by which apt keeps its packages in `home`, and returns their file, for `APT_CONFIG`.
pub fn configure_apt(home: &Path) -> io::Result<PathBuf> {
    let packages = home.join(APT);
    fs::create_dir_all(packages.join("partial"))?;
    // apt's own user cannot enter the home, and apt would warn of that at each download.
    let settings = format!(
        "Dir::Cache::archives \"{}\";\nBinary::apt::APT::Keep-Downloaded-Packages \"true\";\nAPT::Sandbox::User \"root\";\n",
        packages.display()
    );
    let file = home.join(".apt.conf");
    fs::write(&file, settings).map(|()| file)
}
