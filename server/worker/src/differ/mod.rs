//! The program that prints a workspace's changes as a patch for `git apply`.
//!
//! It is a process of its own, so that it has only the rights of the run's user, and can be ended wherever it is.

mod repository;
mod staging;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use nix::unistd;

use self::repository::{Repository, file_shrank, succeeded};

/// The differ's `main`, for the current folder. Standard output must be a file. What it leaves out, and why it fails,
/// it tells on standard error, for the run's log.
pub fn print_changes(revision: &str, user: &[u32]) -> ! {
    let outcome = print_workspace(revision, user).inspect_err(|error| eprintln!("{error:#}"));
    std::process::exit(outcome.is_err().into())
}

fn print_workspace(revision: &str, user: &[u32]) -> anyhow::Result<()> {
    nix::sys::prctl::set_name(c"zeroshot-differ")?;
    if let &[uid, gid] = user {
        unistd::setgroups(&[])?;
        unistd::setgid(gid.into())?;
        unistd::setuid(uid.into())?;
    }
    let mut patch = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    print_repository(Path::new(""), revision, &std::env::temp_dir().join("git"), &mut patch)
}

/// That at `place` in the workspace, and then its submodules.
fn print_repository(place: &Path, base: &str, scratch: &Path, patch: &mut File) -> anyhow::Result<()> {
    let repository = Repository::borrow(place, base, scratch)?;
    if place == Path::new("") {
        tell_of_other_work(&repository.theirs);
    }
    let submodules = staging::stage_everything(&repository)?;
    print_staged(&repository, patch)?;
    fs::remove_dir_all(scratch)?;
    for (path, pin) in submodules {
        let place = place.join(path);
        print_repository(&place, &pin, scratch, patch).with_context(|| format!("in {}", place.display()))?;
    }
    Ok(())
}

fn print_staged(repository: &Repository, patch: &mut File) -> anyhow::Result<()> {
    let prefix = |flag: &str| OsString::from(Path::new(flag).join(&repository.place).join(""));
    let mut diff = repository.git(&["--work-tree=.", "diff-index", "--cached", "--binary", "--patch"]);
    diff.args([prefix("--src-prefix=a"), prefix("--dst-prefix=b")]).args([&repository.base, "--"]);
    let start = patch.stream_position()?;
    // Git reads the files again, which takes no memory. In an empty folder it reads its own copies, which hold still.
    let mut done = diff.stdout(patch.try_clone()?).output().context("cannot start git")?;
    if file_shrank(&done) {
        patch.set_len(start)?;
        patch.seek(SeekFrom::Start(start))?;
        done = diff.current_dir(repository.empty_folder()).output()?;
    }
    succeeded(&diff, done).map(drop)
}

fn tell_of_other_work(git_folder: &Path) {
    let has = |name: &str| git_folder.join(name).exists();
    if has("MERGE_HEAD") {
        eprintln!("a merge is unfinished, so there may be conflict markers");
    }
    let has_no_branch = fs::read_dir(git_folder.join("refs/heads")).is_ok_and(|mut heads| heads.next().is_none());
    if has_no_branch && !has("refs/stash") && !has("packed-refs") {
        return;
    }
    let notice = "--format=%(refname) is not checked out, so its commits are only in the archive";
    let mut unmerged = Command::new("git");
    unmerged.env("GIT_DIR", git_folder).args(["for-each-ref", "--no-merged=HEAD", notice, "refs/heads", "refs/stash"]);
    // The patch does not depend on the state of their references.
    let _ = unmerged.stdout(io::stderr()).output();
}
