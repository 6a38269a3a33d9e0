//! `serve --hosted`.

mod accounts;
mod connections;
mod doors;
mod format;
mod keys;
mod pages;
mod profiles;
mod rights;
mod runs;
