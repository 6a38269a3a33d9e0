//! The web interface, in a real browser.

mod access;
mod caches;
mod changes;
mod checks;
mod list;
mod log;
mod new_run;
mod people;
mod profiles;
mod run;
mod storage_format;
mod team;
mod team_format;
mod team_profiles;
mod tour;
mod triggers;
mod usage;
mod waiting;
