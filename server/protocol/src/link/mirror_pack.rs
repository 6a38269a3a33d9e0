//! What a mirror hands to a checkout.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A Git pack with just the objects that the run's own fetch would bring, and a list of their references.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MirrorPack {
    pub folder: PathBuf,
    pub tip: String,
    pub base: BaseUse,
}

/// What a [`MirrorPack`] has made of a [`CachedCheckout`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BaseUse {
    /// The pack leaves out that checkout's objects.
    Extended,
    /// There was none, or it does not fit this revision.
    Unused,
    /// It does not even fit the default branch any more.
    Outdated,
}

/// What the cache's checkout of a repository's default branch holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CachedCheckout {
    /// The commit whose files it has.
    pub commit: String,
    /// It has these Git objects, those that they lead to, and no others.
    pub tips: Vec<String>,
}

impl MirrorPack {
    pub const PACK: &str = "pack";
    pub const INDEX: &str = "idx";
    pub const REFS: &str = "refs";
    /// In this order, since Git starts to use a pack when its index appears.
    pub const EXTENSIONS: [&str; 3] = [Self::PACK, Self::INDEX, Self::REFS];

    pub fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("pack-{}.{extension}", self.tip))
    }
}
