//! The crate's tests, as one program. They use nothing but its public interface.

mod actions;
mod build;
mod cases;
mod delivery;
mod editions;
mod limits;
mod lookahead;
mod properties;
mod reading;
mod support;
