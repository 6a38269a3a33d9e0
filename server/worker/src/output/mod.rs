//! The way from a program's bytes to the log: mask secrets, cut into lines, apply the cap, report.

mod excerpt;
mod lines;
mod logger;
mod redactor;
mod secrets;
mod spellings;

pub use excerpt::Excerpt;
pub use lines::{LastLines, Lines};
pub use logger::Logger;
pub use redactor::{Found, Redactor};
pub use secrets::Confidential;
pub use spellings::SHORTEST_SECRET;
