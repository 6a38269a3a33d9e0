//! The rule by which runs share the free space of a nearly full disk.

use serde::{Deserialize, Serialize};

/// `--min-free-mib`, in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MinFree(pub u64);

impl MinFree {
    /// With less than the minimum free, no writer may take more than it leaves for the others. A small writer is
    /// exempt, since it is not what has filled the disk.
    pub fn is_violated(self, taken_bytes: u64, free_bytes: u64) -> bool {
        free_bytes < self.0 && taken_bytes > free_bytes && taken_bytes > self.0 / 16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_writer_on_a_nearly_full_disk_violates_it() {
        let min_free = MinFree(512);
        assert!(min_free.is_violated(300, 299));
        assert!(!min_free.is_violated(10_000, 512), "the minimum is still free");
        assert!(!min_free.is_violated(200, 300), "it leaves more than it takes");
        assert!(!min_free.is_violated(8, 0), "something else has filled the disk");
        assert!(!MinFree(0).is_violated(10_000, 0));
    }
}
