//! `serve --hosted`.

mod accounts;
mod connections;
mod doors;
mod forge_credentials;
mod keys;
mod profiles;
mod rights;
mod runs;
mod sign_in;
