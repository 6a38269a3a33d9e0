//! The sizes that a run may ask for.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use zeroshot_graph::Size;
use zeroshot_protocol::submission::InvalidSubmission;

use crate::config::Limits;
use crate::readable;

const HOST: &str = "host";
const MEDIUM: &str = "medium";
const GIB: u64 = 1 << 30;

#[derive(Clone)]
pub enum Sizes {
    /// Every run has what the machine has.
    Host,
    Limited(BTreeMap<Size, Limits>),
}

impl Sizes {
    pub fn limited(given: &[(Size, Limits)]) -> Self {
        let mut sizes = BTreeMap::new();
        for (name, cpus) in Size::CLASSIC.into_iter().zip([2, 4, 8]) {
            sizes.insert(Size::known(name), Limits { cpus: cpus as f64, memory_bytes: 2 * cpus * GIB });
        }
        sizes.extend(given.iter().cloned());
        Self::Limited(sizes)
    }

    /// Client 10.19 must name a classic size, and later clients may name `host`, so every server takes those.
    pub fn choose(&self, requested: Option<&Size>) -> Result<Size, InvalidSubmission> {
        match (self, requested) {
            (Self::Limited(sizes), Some(size)) if sizes.contains_key(size) => Ok(size.clone()),
            (Self::Host, Some(size)) if Size::CLASSIC.contains(&size.as_str()) => Ok(size.clone()),
            (_, Some(size)) if size.as_str() != HOST => {
                let known = Vec::from_iter(self.descriptions().into_iter().map(|(name, _)| name)).join(", ");
                Err(InvalidSubmission::Rejected(format!("runtime.size: this server has no size {size}, only {known}")))
            }
            _ => Ok(Size::known(self.default())),
        }
    }

    /// A run whose size the operator has since removed must still be saved.
    pub fn limits(&self, size: &Size) -> Option<Limits> {
        let Self::Limited(sizes) = self else { return None };
        sizes.get(size).or(sizes.get(&Size::known(MEDIUM))).copied()
    }

    /// How many runs of the default size fit into this much memory, but at least one.
    pub fn runs_that_fit(&self, memory_bytes: u64) -> Option<u16> {
        let bytes_per_run = self.limits(&Size::known(self.default()))?.memory_bytes;
        Some(u16::try_from(memory_bytes.checked_div(bytes_per_run)?).unwrap_or(u16::MAX).max(1))
    }

    /// The entry `run_size_catalog` of discovery.
    pub fn catalog(&self) -> Value {
        let sizes =
            self.descriptions().into_iter().map(|(id, description)| json!({"id": id, "description": description}));
        json!({"kind": "openengine.run-sizes/v2", "default": self.default(), "sizes": Vec::from_iter(sizes)})
    }

    fn default(&self) -> &'static str {
        if matches!(self, Self::Host) { HOST } else { MEDIUM }
    }

    fn descriptions(&self) -> Vec<(&str, String)> {
        let Self::Limited(sizes) = self else { return vec![(HOST, "Whatever the server's machine has".to_owned())] };
        let describe =
            |limits: &Limits| format!("{} processors and {}", limits.cpus, readable::size(limits.memory_bytes));
        sizes.iter().map(|(size, limits)| (size.as_str(), describe(limits))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn as_many_runs_fit_as_the_default_size_has_memory_for() {
        let usual = Sizes::limited(&[]);
        assert_eq!([4, 15, 16, 64].map(|gib| usual.runs_that_fit(gib * GIB)), [1, 1, 2, 8].map(Some));
        let smaller = Sizes::limited(&[(Size::known(MEDIUM), Limits { cpus: 1.0, memory_bytes: 2 * GIB })]);
        assert_eq!(smaller.runs_that_fit(15 * GIB), Some(7));
        assert_eq!(Sizes::Host.runs_that_fit(15 * GIB), None);
    }
}
