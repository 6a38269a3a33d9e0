//! Brings our index into line with what is on disk, however the agent left its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::repository::{Repository, git_folder_of};

const GITLINK: &str = "160000 ";
/// Git's words, in lower case, for a file that changed or went while it was being read.
const UNSTEADY: [&str; 7] =
    ["sigbus", "short read", "failed to read", "unstable object", "no such file", "did not match", "is a directory"];

/// Those of the source that are checked out, each with the commit to which the source pins it.
pub type Submodules = BTreeMap<PathBuf, String>;

pub fn stage_everything(repository: &Repository) -> anyhow::Result<Submodules> {
    let submodules = uncover_files(repository)?;
    let (mut present, mut absent) = (Vec::new(), Vec::new());
    let changed = changed_paths_with_inner_ones(repository)?;
    for path in &changed {
        match look_for(path, &repository.files) {
            OnDisk::Present => present.push(path.as_path()),
            OnDisk::Absent => absent.push(path.as_path()),
            OnDisk::Unreadable => leave_out(repository, path, "cannot be read"),
        }
    }
    update_index(repository, "--force-remove", &absent)?;
    add_steadily(repository, &["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &present)?;
    if repository.uses_lfs {
        replace_pointers(repository)?;
    }
    update_index(repository, "--add", &Vec::from_iter(submodules.keys().map(PathBuf::as_path)))?;
    Ok(submodules)
}

/// Undoes what hides a file from Git: a mark in the index, or an inner repository that is no submodule of the source.
fn uncover_files(repository: &Repository) -> anyhow::Result<Submodules> {
    let (mut submodules, mut marked, mut strangers) = (Submodules::new(), Vec::new(), Vec::new());
    let index = repository.start_index()?;
    for entry in entries(&index) {
        let Some(tab) = entry.iter().position(|byte| *byte == b'\t') else { continue };
        let ([tag, _, mode @ ..], path) = (&entry[..tab], as_path(&entry[tab + 1..])) else { continue };
        if mode.starts_with(GITLINK.as_bytes()) {
            match identify(repository, path)? {
                Inner::Submodule { pin } => drop(submodules.insert(path.to_owned(), pin)),
                Inner::NotCheckedOut => {}
                Inner::Orphaned => leave_out(repository, path, "is a submodule that has files but no repository"),
                Inner::Stranger => strangers.push(path),
            }
            continue;
        }
        let is_marked = match tag {
            // What a sparse checkout leaves out has not been deleted.
            b'S' | b's' => repository.files.join(path).exists(),
            tag => tag.is_ascii_lowercase(),
        };
        marked.extend(is_marked.then_some(path));
    }
    update_index(repository, "--no-assume-unchanged", &marked)?;
    update_index(repository, "--no-skip-worktree", &marked)?;
    update_index(repository, "--force-remove", &strangers)?;
    Ok(submodules)
}

enum Inner {
    Submodule { pin: String },
    NotCheckedOut,
    Orphaned,
    Stranger,
}

fn identify(repository: &Repository, path: &Path) -> anyhow::Result<Inner> {
    let mut in_source = repository.git(&["--literal-pathspecs", "ls-tree", &repository.base, "--"]);
    let entry = String::from_utf8_lossy(&repository.run(in_source.arg(path))?).into_owned();
    let pin = entry.strip_prefix(GITLINK).and_then(|rest| rest.split([' ', '\t']).nth(1));
    let folder = repository.files.join(path);
    let Some(pin) = pin.filter(|_| folder.is_dir() && !folder.is_symlink()) else { return Ok(Inner::Stranger) };
    let Ok(theirs) = git_folder_of(&folder) else {
        let is_empty = fs::read_dir(folder).is_ok_and(|mut files| files.next().is_none());
        return Ok(if is_empty { Inner::NotCheckedOut } else { Inner::Orphaned });
    };
    let mut lookup = repository.git(&["cat-file", "-e", pin]);
    let lacks_pin = lookup.env("GIT_OBJECT_DIRECTORY", theirs.join("objects")).status()?.code() == Some(1);
    Ok(if lacks_pin { Inner::Stranger } else { Inner::Submodule { pin: pin.to_owned() } })
}

/// Git looks into an inner repository once the index has an entry below it. That entry then counts as deleted.
fn changed_paths_with_inner_ones(repository: &Repository) -> anyhow::Result<Vec<PathBuf>> {
    loop {
        let changed = changed_paths(repository)?;
        let inner = Vec::from_iter(changed.iter().filter(|path| path.as_os_str().as_bytes().ends_with(b"/")));
        if inner.is_empty() {
            return Ok(changed);
        }
        let empty = String::from_utf8(repository.run(&mut repository.git(&["hash-object", "/dev/null"]))?)?;
        for folder in inner {
            let mut add = repository.git(&["update-index", "--add", "--replace", "--cacheinfo", "100644"]);
            repository.run(add.arg(empty.trim_end()).arg(folder.join(".zeroshot-placeholder")))?;
        }
    }
}

fn changed_paths(repository: &Repository) -> anyhow::Result<Vec<PathBuf>> {
    let status = ["--no-optional-locks", "status", "--porcelain", "-z", "-uall", "--no-renames", "--ignore-submodules"];
    let Ok(listing) = repository.run(&mut repository.git(&status)) else { return suspects(repository) };
    let unstaged = entries(&listing).filter_map(|entry| match entry {
        // A file that was only taken out of the index is not gone.
        [staged, unstaged, _, path @ ..] if *staged == b'D' || *unstaged != b' ' => Some(as_path(path).to_owned()),
        _ => None,
    });
    Ok(unstaged.collect())
}

/// Unlike `git status`, this goes by a file's time without reading it.
fn suspects(repository: &Repository) -> anyhow::Result<Vec<PathBuf>> {
    let base = &repository.base;
    let queries: [&[&str]; 3] = [
        &["diff-files", "-z", "--name-only", "--ignore-submodules"],
        &["diff-index", "-z", "--name-only", "--ignore-submodules", "--cached", "--diff-filter=D", base, "--"],
        &["ls-files", "-z", "--others", "--exclude-standard"],
    ];
    let mut paths = Vec::new();
    for query in queries {
        let listing = repository.insist(query, &[])?;
        paths.extend(entries(&listing).map(|path| as_path(path).to_owned()));
    }
    Ok(paths)
}

enum OnDisk {
    Present,
    /// Or it is nothing that Git can store.
    Absent,
    Unreadable,
}

fn look_for(path: &Path, root: &Path) -> OnDisk {
    if path.ancestors().skip(1).any(|folder| root.join(folder).is_symlink()) {
        return OnDisk::Absent;
    }
    let path = root.join(path);
    match fs::symlink_metadata(&path) {
        Ok(found) if found.is_file() && access(&path, AccessFlags::R_OK).is_err() => OnDisk::Unreadable,
        Ok(found) if found.is_file() || found.is_symlink() => OnDisk::Present,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => OnDisk::Unreadable,
        _ => OnDisk::Absent,
    }
}

/// In a live run, a file that keeps changing must not cost the whole patch. Returns those that it left out.
fn add_steadily<'a>(repository: &Repository, add: &[&str], paths: &[&'a Path]) -> anyhow::Result<Vec<&'a Path>> {
    match paths {
        [] => Ok(Vec::new()),
        [path] => match repository.insist(add, paths) {
            Err(error) if UNSTEADY.iter().any(|words| error.to_string().to_lowercase().contains(words)) => {
                leave_out(repository, path, &format!("keeps changing ({error})"));
                Ok(vec![path])
            }
            added => added.map(|_| Vec::new()),
        },
        _ if repository.run(repository.git(add).stdin(repository.input(paths)?)).is_ok() => Ok(Vec::new()),
        _ => {
            let (some, others) = paths.split_at(paths.len() / 2);
            Ok([add_steadily(repository, add, some)?, add_steadily(repository, add, others)?].concat())
        }
    }
}

/// A pointer to an LFS object that no server has would be of no use, so changed files go in whole.
fn replace_pointers(repository: &Repository) -> anyhow::Result<()> {
    let (base, in_lfs) = (&repository.base, ":(attr:filter=lfs)");
    let changed = ["diff-index", "-z", "--cached", "--name-only", "--diff-filter=AM", base, "--", in_lfs];
    let pointers = repository.run(&mut repository.git(&changed))?;
    let from_input = ["--pathspec-from-file=-", "--pathspec-file-nul"];
    let add = [&["--literal-pathspecs", "-c", "filter.lfs.process=", "add", "--renormalize"], &from_input[..]].concat();
    let left_out = add_steadily(repository, &add, &Vec::from_iter(entries(&pointers).map(as_path)))?;
    if !left_out.is_empty() {
        repository
            .insist(&[&["--literal-pathspecs", "reset", "--quiet", base], &from_input[..]].concat(), &left_out)?;
    }
    Ok(())
}

fn update_index(repository: &Repository, option: &str, paths: &[&Path]) -> anyhow::Result<()> {
    if !paths.is_empty() {
        repository.insist(&["update-index", option, "-z", "--stdin"], paths)?;
    }
    Ok(())
}

fn leave_out(repository: &Repository, path: &Path, reason: &str) {
    eprintln!("{} {reason}, so it is left out", repository.place.join(path).display());
}

fn entries(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
