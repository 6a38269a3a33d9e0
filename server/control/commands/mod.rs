//! What each subcommand does.

pub mod backup;
pub mod prune;
pub mod serve;
