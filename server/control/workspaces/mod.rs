//! The files of runs.

mod mirrors;

pub use self::mirrors::Mirrors;
