//! The web interface, in a real browser.

mod access;
mod changes;
mod list;
mod log;
mod profiles;
mod run;
mod tour;
mod waiting;
