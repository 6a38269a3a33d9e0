//! Tests that need Docker, a cluster or PostgreSQL. Each module is a group of `tests/run`.

mod docker;
mod kubernetes;
mod postgres;
