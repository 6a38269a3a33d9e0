//! Opens the programs on a `PATH` to a run, with what they need to start.
//!
//! Version managers and installers put programs under the home, beside the user's credentials and projects. So only the
//! usual parts of an installation are opened, and never the folder that holds them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::view::{Access, View};
use crate::search_path::is_program;

const PROGRAM_FOLDERS: [&str; 3] = ["bin", "sbin", "shims"];
/// The parts of an installation that lie beside a program folder: those of Unix, of Python's environments, and of
/// pyenv, asdf and their like.
const PARTS: [&str; 12] = [
    "bin",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    "pyvenv.cfg",
    "versions",
    "version",
    "plugins",
    "installs",
    "toolchains",
];
/// Parts that could be a project's private files, each with the file that marks an installation: the JDK's, conda's.
const MARKED_PARTS: [(&str, &str); 2] = [("conf", "release"), ("ssl", "conda-meta")];
/// An application's folder may have its logins too, under a name with one of these prefixes.
const LOGINS: [&str; 3] = ["auth", "credentials", "token"];
/// Beside `~/bin` and `~/.local/bin`, the other parts are the user's own files.
const PARTS_IN_THE_HOME: [&str; 3] = ["lib", "lib64", "libexec"];
/// In the home, each folder in one of these is one application's.
const APPLICATION_FOLDERS: [&str; 3] = [".local/share", ".local/lib", ".local/opt"];
const PACKAGE_FOLDERS: [&str; 2] = ["node_modules", "site-packages"];

pub fn open(view: &mut View, path: &str, home: Option<&Path>) {
    let home = home.and_then(|home| view.resolve(home));
    let mut opener = Opener { view, home, listed: BTreeSet::new() };
    for folder in std::env::split_paths(path) {
        if let Some(folder) = opener.view.resolve(&folder) {
            opener.open_folder(&folder);
        }
    }
}

struct Opener<'a> {
    view: &'a mut View,
    home: Option<PathBuf>,
    listed: BTreeSet<PathBuf>,
}

impl Opener<'_> {
    fn open_folder(&mut self, folder: &Path) {
        // The distribution's own programs are many, and lead nowhere else.
        let is_system_folder =
            ["/usr/bin", "/usr/sbin", "/bin", "/sbin"].iter().any(|system| folder == Path::new(system));
        if is_system_folder || !self.listed.insert(folder.to_owned()) {
            return;
        }
        if !self.is_shared(folder) {
            self.view.add(folder, Access::Read);
            self.open_parts(folder);
        }
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            self.open_program(&entry.path());
        }
    }

    fn open_parts(&mut self, folder: &Path) {
        let Some(prefix) = folder.parent().filter(|_| is_named(folder, &PROGRAM_FOLDERS)) else { return };
        if self.is_shared(prefix) {
            for part in PARTS_IN_THE_HOME {
                self.view.add(&prefix.join(part), Access::Read);
            }
        } else if prefix.join("go.env").exists() {
            // Go compiles its library from source.
            self.view.add(prefix, Access::Read);
        } else if !prefix.join(".git").exists() || prefix.join("libexec").exists() {
            // Any other clone is one of the user's projects. pyenv and its like are clones too.
            let marked = MARKED_PARTS.into_iter().filter(|(_, mark)| prefix.join(mark).exists());
            for part in PARTS.into_iter().chain(marked.map(|(part, _)| part)) {
                self.view.add(&prefix.join(part), Access::Read);
            }
        }
    }

    fn open_program(&mut self, path: &Path) {
        let Some(program) = self.view.resolve(path).filter(|file| is_program(file)) else { return };
        if !self.listed.insert(program.clone()) {
            return;
        }
        if self.view.access(&program) == Access::None {
            self.open_installation(self.installation_of(&program));
            if let Some(folder) = program.parent().filter(|folder| is_named(folder, &PROGRAM_FOLDERS)) {
                self.open_folder(folder);
                self.open_companions(&program, folder);
            }
        }
        if let Some(interpreter) = interpreter_of(&program) {
            // A virtual environment is found by the folder of the link, not by that of its target.
            let folder = interpreter.parent().and_then(|folder| self.view.resolve(folder));
            if let Some(folder) = folder.filter(|folder| is_named(folder, &PROGRAM_FOLDERS)) {
                self.open_folder(&folder);
            }
            self.open_program(&interpreter);
        }
    }

    fn open_installation(&mut self, path: &Path) {
        self.view.add(path, Access::Read);
        for entry in fs::read_dir(path).into_iter().flatten().flatten().filter(|_| !is_named(path, &PACKAGE_FOLDERS)) {
            if LOGINS.iter().any(|login| entry.file_name().as_bytes().starts_with(login.as_bytes())) {
                self.view.add(&entry.path(), Access::None);
            }
        }
    }

    /// Opens what lies beside the program's folder and is named after it, as `codex-resources` is.
    fn open_companions(&mut self, program: &Path, folder: &Path) {
        let Some(prefix) = folder.parent().filter(|prefix| !self.is_shared(prefix)) else { return };
        let stem = [program.file_name().unwrap_or_default().as_bytes(), b"-"].concat();
        for entry in fs::read_dir(prefix).into_iter().flatten().flatten() {
            if entry.file_name().as_bytes().starts_with(&stem) {
                self.view.add(&entry.path(), Access::Read);
            }
        }
    }

    /// The outermost folder of packages that has the program, the folder of its application, or else the file alone.
    fn installation_of<'p>(&self, program: &'p Path) -> &'p Path {
        let is_application = |folder: &Path| {
            let parent = self.home.as_ref().and_then(|home| folder.parent()?.strip_prefix(home).ok());
            parent.is_some_and(|parent| APPLICATION_FOLDERS.iter().any(|known| parent == Path::new(known)))
        };
        let packages = program.ancestors().filter(|folder| is_named(folder, &PACKAGE_FOLDERS)).last();
        packages.or_else(|| program.ancestors().find(|folder| is_application(folder))).unwrap_or(program)
    }

    /// Whether the folder holds much besides programs.
    fn is_shared(&self, folder: &Path) -> bool {
        let is_user_folder = self.home.as_ref().is_some_and(|home| home.join(".local").starts_with(folder));
        is_user_folder || ["/", "/tmp", "/var/tmp"].iter().any(|shared| folder == Path::new(shared))
    }
}

fn is_named(path: &Path, names: &[&str]) -> bool {
    path.file_name().is_some_and(|own| names.iter().any(|name| own == *name))
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut beginning = Vec::new();
    File::open(script).ok()?.take(256).read_to_end(&mut beginning).ok()?;
    let name = beginning.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(PathBuf::from(OsStr::from_bytes(name)))
}
