//! What the tests need from the machine: folders, the installed tools and, for some, root.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, io, thread};

use nix::unistd::Uid;
use tempfile::{NamedTempFile, TempDir};

use super::wait::wait_for;

use super::process::stdout_of;

pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The user and group ID of `nobody`.
pub const NOBODY: u32 = 65534;

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// The built server. Cargo puts it in the folder above the one that holds the test programs.
pub fn server_binary() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().join("zeroshot-target")
}

/// The folder that holds the real `zeroshot`, `codex`, `claude` and `copilot`.
pub fn tools() -> &'static Path {
    static BIN: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = env::var("ZEROSHOT_TEST_TOOLS")
            .unwrap_or_else(|_| stdout_of(&mut Command::new(project_file("tests/install-tools"))));
        Path::new(&folder).join("bin")
    });
    &BIN
}

/// A temporary folder that every user may enter, since runs have users of their own.
pub fn public_folder() -> TempDir {
    let folder = TempDir::with_prefix("zeroshot-e2e-").expect("a temporary folder");
    set_mode(folder.path(), 0o755);
    folder
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Copies in another process: a file that this one writes may be inherited, open, by a child that
/// another test forks at that moment, and executing it then fails with "text file busy".
pub fn install_program(from: &Path, to: &Path) {
    stdout_of(Command::new("install").args(["-m", "755"]).arg(from).arg(to));
}

/// The files under `folder` in which `text` occurs. It waits for those that a server is deleting.
pub fn files_containing(folder: &Path, text: &str) -> Vec<String> {
    // On grep's command line, another test's search for the same key would find it.
    let pattern = NamedTempFile::new().unwrap();
    fs::write(&pattern, text).unwrap();
    wait_for("the storage's trash to go", || {
        let mut grep = Command::new("grep");
        let found = grep.args(["-rlaF", "-D", "skip", "-f"]).args([pattern.path(), folder]).output().unwrap();
        let files = Vec::from_iter(String::from_utf8_lossy(&found.stdout).lines().map(str::to_owned));
        (!files.iter().any(|file| file.contains("/storage/tmp/"))).then_some(files)
    })
}

/// The space that `path` takes, in whole MiB; 0 if it does not exist.
pub fn size_mib(path: &Path) -> u64 {
    let listed = Command::new("du").arg("-sk").arg(path).output().unwrap();
    let kib = String::from_utf8_lossy(&listed.stdout).split_whitespace().next().map(str::parse::<u64>);
    kib.map_or(0, |kib| kib.unwrap() / 1024)
}

pub fn is_root() -> bool {
    Uid::effective().is_root()
}

/// Announces that the calling test lacks `what` and will be skipped; under `CI=true`, fails it.
pub fn skip_test(what: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(env::var("CI").as_deref() != Ok("true"), "{test} needs {what}, and CI may not skip it");
    let notice = format!("SKIPPED: {test} needs {what}\n");
    match env::var_os("ZEROSHOT_TEST_SKIPPED") {
        // nextest hides all output of a test that passes, so `tests/run` prints this file.
        Some(file) => File::options().append(true).open(file).unwrap().write_all(notice.as_bytes()).unwrap(),
        // `cargo test` captures `eprintln!`, but not this.
        None => io::stderr().write_all(format!("\n{notice}").as_bytes()).unwrap(),
    }
}

/// Opens a test that needs root: `if skipped_without_root() { return; }`
pub fn skipped_without_root() -> bool {
    if !is_root() {
        skip_test("root");
    }
    !is_root()
}
