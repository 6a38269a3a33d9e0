//! `serve --hosted`.

mod accounts;
mod authentication;
mod connections;
mod forge_credentials;
mod keys;
mod profiles;
mod rights;
mod runs;
mod sign_in;
