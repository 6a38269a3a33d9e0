//! What a mirror hands to a checkout.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A Git pack with just the objects that a fetch of the source's branch would bring.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seed {
    pub folder: PathBuf,
    pub tip: String,
}

impl Seed {
    /// Git takes up a pack when its index appears.
    pub const EXTENSIONS: [&str; 2] = ["pack", "idx"];

    pub fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("pack-{}.{extension}", self.tip))
    }
}
