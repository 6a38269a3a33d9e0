//! Which runs share the content of their checkpoints, and freeing what none of them needs any more.

use ring::digest::{SHA256, digest};
use tokio::task::spawn_blocking;
use zeroshot_snapshot::{Layers, Pool};

use crate::storage::{Storage, entries};
use crate::store::{Attempt, Owner};

/// The layers of the attempt's chain.
pub fn layers_of(storage: &Storage, attempt: &Attempt) -> Layers {
    Layers::sharing(storage.layers(attempt.chain), pool_of(storage, attempt))
}

/// A worker can read all of its pool, and only a run's owner and admins may download its workspace. So each owner has
/// a pool for each repository. Stored layers name no pool, so a chain's pool must never change.
pub fn pool_of(storage: &Storage, attempt: &Attempt) -> Pool {
    let owner = attempt.owner.as_ref().map_or("", Owner::as_str);
    let scope = digest(&SHA256, format!("{owner}\n{}", attempt.meta.source.url()).as_bytes());
    let name: String = scope.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    Pool::new(storage.pools().join(name))
}

/// Frees the room of what removed chains had shared, as far as no other chain uses it.
pub async fn collect_pool(storage: &Storage, pool: Pool) -> anyhow::Result<()> {
    let chains = storage.snapshots();
    spawn_blocking(move || pool.collect(&chains)).await?
}

/// A failure in one pool does not keep the others from being collected.
pub async fn collect_pools(storage: &Storage) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    for pool in pools(storage).await? {
        outcome = outcome.and(collect_pool(storage, pool).await);
    }
    outcome
}

/// The size of what is kept of removed chains.
pub async fn orphaned_bytes(storage: &Storage) -> anyhow::Result<u64> {
    let pools = pools(storage).await?;
    let chains = storage.snapshots();
    spawn_blocking(move || pools.iter().map(|pool| pool.orphaned_bytes(&chains)).sum()).await?
}

async fn pools(storage: &Storage) -> anyhow::Result<Vec<Pool>> {
    let folder = storage.pools();
    Ok(spawn_blocking(move || entries(&folder)).await??.into_iter().map(Pool::new).collect())
}
