//! CI checks and merge rules: what makes a pull request ready, and what starts a repair.
