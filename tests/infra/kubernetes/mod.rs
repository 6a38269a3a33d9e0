//! A pod for each run.

mod admission;
mod pods;
