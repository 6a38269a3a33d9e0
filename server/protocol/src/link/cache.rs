//! What control and a worker tell each other about a hook's cache.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// The step whose files an entry holds. Of a setup or a startup, those are only the package managers' downloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheKind {
    Setup,
    Checkout,
    Install,
    Startup,
}

impl CacheKind {
    /// How the log's lines about this cache begin.
    pub fn label(self) -> &'static str {
        match self {
            Self::Setup => "Cache of setup's downloads",
            Self::Checkout => "Checkout cache",
            Self::Install => "Install cache",
            Self::Startup => "Cache of startup's downloads",
        }
    }
}

/// What a step is to do with its cache. The default is nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CacheUse {
    /// A digest of all that the step's result depends on.
    pub fingerprint: String,
    pub offer: Option<CacheOffer>,
    /// Whether control would store what the step makes.
    pub may_store: bool,
}

impl CacheUse {
    pub fn is_on(&self) -> bool {
        self.offer.is_some() || self.may_store
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheOffer {
    /// The entry's folder on control's machine.
    pub folder: PathBuf,
    /// Where the entry comes from, for the log.
    pub origin: String,
    pub spare: Option<OfferedSpare>,
}

/// An unpacked copy of an entry, which control has put into the run's folder.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum OfferedSpare {
    /// Nothing in it may have changed since then.
    UnpackedAt(SystemTime),
    /// The worker has adopted it already.
    Adopted,
}

/// What a worker finds in its workspace before a hook runs there.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SourceFacts {
    /// The Git object of each file on which the install depends, by its path.
    pub inputs: BTreeMap<String, String>,
    /// Whether the workspace is a new checkout of the tip of the source's branch.
    pub is_tip: bool,
    pub default_branch: Option<String>,
    pub has_submodules: bool,
}

/// What has become of a [`CacheUse`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CacheOutcome {
    pub is_offer_damaged: bool,
    /// The room that the new entry's files take, if the step has made one.
    pub unpacked_bytes: Option<u64>,
}

/// What a worker's container has to do with the image of a setup's result (`--cache-setups`).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SetupImageUse {
    /// It will become that image, once its setup has run.
    Store,
    /// It has started from that image, so its setup is not run.
    Restore,
}
