//! A little disk space that the ledger holds back, so that it can still record endings when the disk is full.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use tokio::task::spawn_blocking;

use crate::storage::free_bytes;

const BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Reserve(pub PathBuf);

impl Reserve {
    /// Takes the space if it is not held and the disk has room to spare. Returns whether it is held.
    pub async fn hold(&self) -> bool {
        let file = self.0.clone();
        let holding = spawn_blocking(move || {
            if fs::metadata(&file).is_ok_and(|held| held.len() == BYTES as u64) {
                return true;
            }
            let has_room = file.parent().is_some_and(|folder| free_bytes(folder) >= 2 * BYTES as u64);
            has_room
                && fs::File::create(&file)
                    .and_then(|mut file| (0..BYTES / 4096).try_for_each(|_| file.write_all(&[0xff; 4096])))
                    .is_ok()
        });
        holding.await.unwrap_or(false)
    }

    /// Gives the space up if the disk is full. Returns whether it was held until now.
    pub async fn spend(&self) -> bool {
        let file = self.0.clone();
        let spending = move || {
            file.parent().is_some_and(|folder| free_bytes(folder) < BYTES as u64)
                && fs::remove_file(&file).is_ok()
        };
        spawn_blocking(spending).await.unwrap_or(false)
    }
}
