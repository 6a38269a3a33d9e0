//! Git LFS pointers, which stand in a commit for files that are stored beside it.

use std::path::PathBuf;

/// The specification allows no longer pointer.
pub const MAX_POINTER_BYTES: u64 = 1024;

pub struct Pointer {
    /// The SHA-256 of the file, in hex.
    pub id: String,
}

impl Pointer {
    pub fn parse(blob: &[u8]) -> Option<Self> {
        let text = str::from_utf8(blob).ok()?;
        if blob.len() as u64 > MAX_POINTER_BYTES || !text.starts_with("version https://") {
            return None;
        }
        Self::with_id(text.lines().find_map(|line| line.strip_prefix("oid sha256:"))?)
    }

    pub fn with_id(id: &str) -> Option<Self> {
        let is_valid = id.len() == 64 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_valid.then(|| Self { id: id.to_owned() })
    }

    /// Where the file lies, below a Git folder.
    pub fn object_path(&self) -> PathBuf {
        PathBuf::from_iter(["lfs", "objects", &self.id[..2], &self.id[2..4], &self.id])
    }
}
