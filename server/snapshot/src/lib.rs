//! Saves a workspace as incremental layers, and reads it back. `docs/snapshots.md` has the format.
//!
//! A save compares the tree with an `index` of the last one (`scan`) and stores what differs (`pack`).
//! A layer's `manifest` lists those differences, so replaying a chain's manifests rebuilds the index, and
//! the index tells `restore` and `export` where each file's bytes are.
//!
//! Those bytes are cut into chunks (`chunker`). A layer stores (`store`) only the chunks that its `catalog` of other
//! layers lacks, and its `recipe` says where all of them are. Chains find each other's layers in a `pool`.

mod access;
mod archive;
mod blocks;
mod catalog;
mod chunker;
mod collect;
mod contents;
mod copy;
mod cursor;
mod digest;
mod draft;
mod export;
mod halves;
mod hashed;
mod holes;
mod index;
mod layers;
mod manifest;
mod mapping;
mod pack;
mod path;
mod pool;
mod publish;
mod recipe;
mod report;
mod restore;
mod save;
mod scan;
mod section;
mod stamp;
mod store;
mod table;

use std::path::PathBuf;

pub use export::{export, export_tar};
pub use halves::in_halves;
pub use hashed::{HashedFiles, hash_files};
pub use layers::Layers;
pub use pool::Pool;
pub use publish::ChunkUnavailable;
pub use report::{Progress, ProgressCallback};
pub use restore::restore;
pub use save::{CatalogSource, Saved, Saver};

/// A workspace.
#[derive(Clone, Debug)]
pub struct Tree {
    pub path: PathBuf,
    /// The user and group ID whose file rights alone are used on the tree, and on the path to it.
    /// To name one, the caller must be root and have no supplementary groups.
    pub owner: Option<(u32, u32)>,
}
