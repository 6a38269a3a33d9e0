//! A temporary file or folder that goes with its owner.

use std::path::{Path, PathBuf};

use tokio::task::JoinHandle;

use super::Storage;

/// Whatever is at the path is deleted, in the background, when this is dropped.
pub struct TempPath {
    storage: Storage,
    path: PathBuf,
    user: Option<JoinHandle<()>>,
}

impl TempPath {
    pub fn new(storage: &Storage) -> Self {
        Self { storage: storage.clone(), path: storage.temporary(), user: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has the deletion wait for a task that still uses the path.
    pub fn keep_until(&mut self, user: JoinHandle<()>) {
        self.user = Some(user);
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        let storage = self.storage.clone();
        let path = self.path.clone();
        let user = self.user.take();
        self.storage.delete_later(async move {
            if let Some(user) = user {
                let _ = user.await;
            }
            storage.trash(path).await?.await
        });
    }
}
