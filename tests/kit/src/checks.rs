//! Checks for a test's repository.

use serde_json::json;

use super::gate::Gate;
use super::world::World;

pub const PROJECT_FILE: &str = ".zeroshot/project.toml";
/// Passes on what a [`Project`](super::forge::project::Project)'s worker writes.
pub const GREETS: &str = "grep -qx hello greeting.txt || { echo 'FAIL: the greeting is wrong'; exit 1; }";

/// The text of a check named `tests`. Further keys may follow it.
pub fn check(script: &str) -> String {
    format!("[[checks]]\nname = \"tests\"\nrun = {}\n", json!(script))
}

impl World {
    pub fn commit_check(&self, script: &str) {
        self.commit_check_with(script, "");
    }

    /// `more` is the rest of the file.
    pub fn commit_check_with(&self, script: &str, more: &str) {
        self.repository.commit(&[(PROJECT_FILE, &(check(script) + more))]);
    }

    /// Each run of the check arrives at the gate that this returns, which is open.
    #[must_use]
    pub fn commit_counted_check(&self, script: &str, more: &str) -> Gate {
        let runs = self.gate();
        runs.open();
        self.commit_check_with(&format!("{runs}; {script}"), more);
        runs
    }
}
