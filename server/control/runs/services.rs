//! What all drivers share.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::backoffs::Backoffs;
use super::budgets::Budgets;
use super::forges::Forges;
use super::machine::TimeLimits;
use super::ports::Ports;
use super::secrets::RunSecrets;
use super::slots::Slots;
use crate::placement::{Isolation, Placement};
use crate::storage::Storage;
use crate::store::Ledger;
use crate::team::{Connections, LazyVault, Team};
use crate::workspaces::Workspaces;

pub struct Limits {
    pub budgets: Budgets,
    pub time_limits: TimeLimits,
    pub max_runs: u16,
    pub min_free_bytes: u64,
}

pub struct Services {
    pub storage: Storage,
    /// `None` on a direct target.
    pub team: Option<Team>,
    pub connections: Connections,
    pub placement: Arc<dyn Placement>,
    pub workspaces: Arc<Workspaces>,
    pub max_runs: u16,
    pub min_free_bytes: u64,
    pub budgets: Budgets,
    /// Cancelled when the server starts no more runs.
    pub closing: CancellationToken,
    pub(super) time_limits: TimeLimits,
    pub(super) backoffs: Backoffs,
    pub(super) slots: Slots,
    pub(super) secrets: RunSecrets,
    pub(super) vault: LazyVault,
    pub(super) forges: Forges,
    /// Setups that share a machine share its package locks, so they take turns.
    pub(super) setup_lock: Option<Arc<Mutex<()>>>,
    /// `None` where each run has a network of its own.
    pub(super) ports: Option<Ports>,
}

impl Services {
    /// `network` has the operator's proxy and certificates.
    pub fn new(
        ledger: Ledger,
        storage: Storage,
        team: Option<Team>,
        placement: Arc<dyn Placement>,
        workspaces: Workspaces,
        network: BTreeMap<String, String>,
        limits: Limits,
    ) -> Self {
        let Limits { budgets, time_limits, max_runs, min_free_bytes } = limits;
        let shares_machine = placement.isolation() != Isolation::Container;
        let vault = LazyVault::new(&storage, team.as_ref().map(|team| team.vault.clone()));
        let connections =
            Connections::new(ledger, vault.clone(), team.as_ref().map(|team| team.trust_level), network.clone());
        Self {
            secrets: RunSecrets::new(storage.clone(), vault.clone()),
            vault,
            connections,
            storage,
            team,
            placement,
            workspaces: Arc::new(workspaces),
            max_runs,
            min_free_bytes,
            closing: CancellationToken::new(),
            time_limits,
            budgets,
            backoffs: Backoffs::default(),
            slots: Slots::new(max_runs),
            forges: Forges::new(network),
            setup_lock: shares_machine.then(Arc::default),
            ports: shares_machine.then(Ports::default),
        }
    }

    pub(super) fn slot_notice(&self) -> String {
        format!("Waiting for a free slot: the server has {} (--max-runs)", self.max_runs)
    }
}
