//! Saves a workspace as incremental layers, and reads it back. `docs/snapshots.md` has the format.
//!
//! A save compares the tree with an `index` of the last one (`scan`) and stores what differs (`pack`).
//! A layer's `manifest` lists those differences, so replaying a chain's manifests rebuilds the index, and
//! the index tells `restore` and `export` where each file's bytes are.

mod access;
mod archive;
mod cursor;
mod digest;
mod export;
mod holes;
mod index;
mod layers;
mod manifest;
mod mapping;
mod pack;
mod path;
mod report;
mod restore;
mod save;
mod scan;
mod stamp;

use std::path::PathBuf;

pub use export::{export, export_tar};
pub use layers::Layers;
pub use report::{Progress, ProgressCallback};
pub use restore::restore;
pub use save::{Saved, Saver};

/// A workspace.
#[derive(Clone, Debug)]
pub struct Tree {
    pub path: PathBuf,
    /// The user and group ID whose file rights alone are used on the tree, and on the path to it.
    /// To name one, the caller must be root and have no supplementary groups.
    pub owner: Option<(u32, u32)>,
}
