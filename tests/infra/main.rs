//! Tests that need Docker, a cluster or PostgreSQL. Each module is a group of `tests/run`.

use testkit as support;

mod docker;
mod kubernetes;
mod postgres;
