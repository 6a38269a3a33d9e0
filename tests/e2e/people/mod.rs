//! What a person can do to a run, through `/api` and the later clients' methods.

mod api;
mod approval;
mod connections;
mod follow_up;
mod later_clients;
mod notices;
mod pause;
mod questions;
mod steering;
