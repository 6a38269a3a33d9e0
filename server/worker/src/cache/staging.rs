//! A cache entry's files as a tree: laid out as in the run's folder, beside a list of the outputs.
//!
//! An *output* is a file or a whole folder that the hook has made. Each moves into its place with one rename.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::relocation::relocate;
use super::walk::look_up;
use crate::folder::{RunFolder, create_private};
use crate::process::User;

const LIST: &str = "outputs.json";
const MAX_LIST_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct List {
    /// The name of the run's folder, as the files may embed it.
    folder: String,
    /// Relative to that folder.
    outputs: Vec<PathBuf>,
    made_at: SystemTime,
}

/// What becomes of files that are already where an output belongs.
#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    Stay,
    /// For a workspace in which agents have worked. Elsewhere they are replaced.
    StayInWorkspace,
    /// Except for those of the revision, with which an output collides.
    AreReplaced,
}

/// The entry is whole, but does not fit this run.
#[derive(Debug, thiserror::Error)]
#[error("{0}, which the cached install has made, is there already")]
pub struct Collision(String);

#[derive(Clone)]
pub struct Staging(PathBuf);

impl Staging {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Moves `links`, which holds the `outputs` of the run in `folder`, to where that run cannot replace it.
    pub fn take(&self, links: &Path, folder: &RunFolder, outputs: Vec<PathBuf>) -> anyhow::Result<()> {
        fs::rename(links, &self.0)?;
        ensure!(self.0.symlink_metadata()?.is_dir(), "its folder has been replaced");
        let list = serde_json::to_vec(&List { folder: folder.name(), outputs, made_at: SystemTime::now() })?;
        Ok(File::create_new(self.0.join(LIST))?.write_all(&list)?)
    }

    /// Changes nothing outside this tree. The entry is not trusted to stay within the run's own folders.
    pub fn plan_moves(&self, folder: &RunFolder, existing: Existing) -> anyhow::Result<Moves> {
        let list = self.read_list().context("cannot read its list of files")?;
        if list.folder != folder.name() {
            relocate(&self.0, &list.folder, &folder.name())?;
        }
        let mut outputs = Vec::new();
        for output in list.outputs {
            let target = folder.path().join(&output);
            let is_within = |area: &PathBuf| target.starts_with(area) && target != *area;
            let staged = look_up(&self.0, &output).ok().flatten();
            let staged = staged.filter(|_| folder.areas_of_hooks().iter().any(is_within));
            let staged = staged.with_context(|| format!("it lacks {}", output.display()))?;

            let is_in_workspace = target.starts_with(folder.workspace());
            let is_in_source = RunFolder::is_in_source(&output);
            let must_stay = existing == Existing::Stay || (existing == Existing::StayInWorkspace && is_in_workspace);
            match look_up(folder.path(), &output) {
                // What was made for a folder of the source goes with that folder.
                Ok(None) if is_in_source && !target.parent().is_some_and(Path::is_dir) => {}
                Ok(None) => outputs.push(output),
                _ if must_stay => {}
                Ok(Some(found)) if !is_in_source && !found.is_dir() && !staged.is_dir() => outputs.push(output),
                _ => return Err(Collision(folder.describe(&output)).into()),
            }
        }
        // Otherwise an output could be a link through which a later one is moved.
        outputs.sort();
        ensure!(outputs.windows(2).all(|pair| !pair[1].starts_with(&pair[0])), "it has one output within another");
        Ok(Moves { from: self.0.clone(), to: folder.path().to_owned(), outputs, made_at: list.made_at })
    }

    fn read_list(&self) -> anyhow::Result<List> {
        ensure!(self.0.join(LIST).symlink_metadata()?.is_file(), "it is not a file");
        let mut text = String::new();
        File::open(self.0.join(LIST))?.take(MAX_LIST_BYTES).read_to_string(&mut text)?;
        Ok(serde_json::from_str(&text)?)
    }
}

pub struct Moves {
    from: PathBuf,
    to: PathBuf,
    pub made_at: SystemTime,
    outputs: Vec<PathBuf>,
}

impl Moves {
    pub fn carry_out(self, owner: Option<User>) -> anyhow::Result<()> {
        for output in &self.outputs {
            let target = self.to.join(output);
            let missing = Vec::from_iter(target.ancestors().skip(1).take_while(|parent| !parent.exists()));
            for parent in missing.into_iter().rev() {
                create_private(parent, owner)?;
            }
            rename(&self.from.join(output), &target).with_context(|| format!("cannot move {}", output.display()))?;
        }
        Ok(())
    }
}

/// Only root can move a read-only folder, such as those of Go's modules.
fn rename(from: &Path, to: &Path) -> std::io::Result<()> {
    let metadata = from.symlink_metadata()?;
    if !metadata.is_dir() || metadata.mode() & 0o200 != 0 {
        return fs::rename(from, to);
    }
    fs::set_permissions(from, Permissions::from_mode(0o700))?;
    fs::rename(from, to)?;
    fs::set_permissions(to, metadata.permissions())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_entry_cannot_place_files_outside_the_hooks_folders() {
        let root = tempfile::tempdir().unwrap();
        let folder = RunFolder::new(root.path().join("run"));
        let staging = Staging::new(root.path().join("staging"));
        for path in ["run/workspace", "run/tools", "staging/tools/real/inner", "staging/internal/x", "outside/inner"] {
            fs::create_dir_all(root.path().join(path)).unwrap();
        }
        symlink(root.path().join("outside"), root.path().join("staging/tools/link")).unwrap();
        let plan = |outputs: &[&str]| {
            let outputs = outputs.iter().map(PathBuf::from).collect();
            let list = List { folder: "run".to_owned(), outputs, made_at: SystemTime::now() };
            fs::write(staging.path().join(LIST), serde_json::to_vec(&list).unwrap()).unwrap();
            staging.plan_moves(&folder, Existing::AreReplaced)
        };

        assert_eq!(plan(&["tools/real", "tools/link"]).unwrap().outputs.len(), 2);
        for outputs in [
            &["internal/x"][..],
            &["tools"],
            &["tools/../internal/x"],
            &["/etc"],
            &["tools/link/inner"],
            &["tools/real", "tools/real/inner"],
        ] {
            assert!(plan(outputs).is_err(), "{outputs:?}");
        }
    }
}
