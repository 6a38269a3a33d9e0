//! Brings our index into line with what is on disk, however the agent left its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::{AccessFlags, access};

use super::repository::{Repository, git_folder_of};

const GITLINK: &str = "160000 ";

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
    update_index(repository, &["--force-remove"], &absent)?;
    add(repository, &present)?;
    if repository.uses_lfs() {
        replace_pointers(repository)?;
    }
    update_index(repository, &[], &Vec::from_iter(submodules.keys().map(PathBuf::as_path)))?;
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
    update_index(repository, &["--no-assume-unchanged"], &marked)?;
    update_index(repository, &["--no-skip-worktree"], &marked)?;
    update_index(repository, &["--force-remove"], &strangers)?;
    Ok(submodules)
}

enum Inner {
    Submodule { pin: String },
    NotCheckedOut,
    Stranger,
}

fn identify(repository: &Repository, path: &Path) -> anyhow::Result<Inner> {
    let mut in_source = repository.git(&["--literal-pathspecs", "ls-tree", &repository.base, "--"]);
    let entry = String::from_utf8_lossy(&repository.run(in_source.arg(path))?).into_owned();
    let pin = entry.strip_prefix(GITLINK).and_then(|rest| rest.split([' ', '\t']).nth(1));
    let folder = repository.files.join(path);
    let Some(pin) = pin.filter(|_| folder.is_dir() && !folder.is_symlink()) else { return Ok(Inner::Stranger) };
    let Ok(theirs) = git_folder_of(&folder) else { return Ok(Inner::NotCheckedOut) };
    let mut has_pin = repository.git(&["cat-file", "-e", pin]);
    Ok(match repository.run(has_pin.env("GIT_OBJECT_DIRECTORY", theirs.join("objects"))) {
        Ok(_) => Inner::Submodule { pin: pin.to_owned() },
        Err(_) => Inner::Stranger,
    })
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
    let Ok(listing) = repository.run(&mut repository.filtering_git(&status)) else { return suspects(repository) };
    let unstaged = entries(&listing).filter_map(|entry| match entry {
        // A file that was only taken out of the index is not gone.
        [staged, unstaged, _, path @ ..] if *staged == b'D' || *unstaged != b' ' => Some(as_path(path).to_owned()),
        _ => None,
    });
    Ok(unstaged.collect())
}

/// Unlike `git status`, this goes by a file's time without reading it.
fn suspects(repository: &Repository) -> anyhow::Result<Vec<PathBuf>> {
    let queries: [&[&str]; 3] = [
        &["diff-files", "-z", "--name-only", "--ignore-submodules"],
        &["diff-index", "-z", "--name-only", "--ignore-submodules", "--cached", "--diff-filter=D", "HEAD", "--"],
        &["ls-files", "-z", "--others", "--exclude-standard"],
    ];
    let mut paths = Vec::new();
    for query in queries {
        let listing = repository.insist(|| Ok(repository.filtering_git(query)))?;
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

/// In a live run, a file that keeps changing must not cost the whole patch.
fn add(repository: &Repository, paths: &[&Path]) -> anyhow::Result<()> {
    let options = ["--add", "--remove", "--replace"];
    if paths.is_empty() || repository.run(&mut updating(repository, &options, paths)?).is_ok() {
        return Ok(());
    }
    let [path] = paths else {
        let (some, others) = paths.split_at(paths.len() / 2);
        return add(repository, some).and_then(|()| add(repository, others));
    };
    let Err(error) = update_index(repository, &options, paths) else { return Ok(()) };
    let is_at_rest = fs::symlink_metadata(repository.files.join(path))
        .is_ok_and(|file| file.len() > 0 && file.modified().is_ok_and(|time| time < repository.borrowed_at));
    if is_at_rest {
        return Err(error);
    }
    leave_out(repository, path, "keeps changing");
    Ok(())
}

/// A pointer to an LFS object that no server has would be of no use, so changed files go in whole.
fn replace_pointers(repository: &Repository) -> anyhow::Result<()> {
    let pointers = ["diff-index", "-z", "--cached", "--name-only", "--diff-filter=AM", "HEAD", ":(attr:filter=lfs)"];
    let listing = repository.run(&mut repository.git(&pointers))?;
    if !listing.is_empty() {
        let add = ["--literal-pathspecs", "add", "--renormalize", "--pathspec-from-file=-", "--pathspec-file-nul"];
        let paths = repository.input(&Vec::from_iter(entries(&listing).map(as_path)))?;
        repository.run(repository.git(&add).stdin(paths))?;
    }
    Ok(())
}

fn update_index(repository: &Repository, options: &[&str], paths: &[&Path]) -> anyhow::Result<()> {
    if !paths.is_empty() {
        repository.insist(|| updating(repository, options, paths))?;
    }
    Ok(())
}

fn updating(repository: &Repository, options: &[&str], paths: &[&Path]) -> io::Result<Command> {
    let mut git = repository.filtering_git(&[&["update-index"], options, &["-z", "--stdin"]].concat());
    git.stdin(repository.input(paths)?);
    Ok(git)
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
