//! What each subcommand does.

pub mod accounts;
pub mod backup;
pub mod prune;
pub mod serve;
