//! Deletions that nothing waits for, except the server's stop.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use zeroshot_worker::host::DELETION_DELAY;

use super::Storage;

/// With less free, a save or the next run may need the room that a deletion frees.
const AMPLE_FREE_BYTES: u64 = 4 << 30;

#[derive(Clone, Default)]
pub(super) struct Deletions {
    tasks: TaskTracker,
    hurry: CancellationToken,
}

impl Storage {
    pub async fn has_ample_room(&self) -> bool {
        self.free_bytes().await >= AMPLE_FREE_BYTES
    }

    pub fn delete_later(&self, deleting: impl Future<Output = anyhow::Result<()>> + Send + 'static) {
        let storage = self.clone();
        self.1.tasks.spawn(async move {
            if storage.has_ample_room().await {
                storage.1.hurry.run_until_cancelled(tokio::time::sleep(DELETION_DELAY)).await;
            }
            if let Err(error) = deleting.await {
                tracing::warn!("some of a run's files stay until the next start: {error:#}");
            }
        });
    }

    /// A run's homes may hold its secrets, so a server that stops leaves none.
    pub async fn finish_deletions(&self) {
        self.1.hurry.cancel();
        self.1.tasks.close();
        self.1.tasks.wait().await;
    }
}
