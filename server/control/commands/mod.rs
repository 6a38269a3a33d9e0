//! What each subcommand does.

pub mod accounts;
pub mod backup;
pub mod internal;
pub mod move_history;
pub mod prune;
pub mod serve;
