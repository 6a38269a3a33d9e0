//! Turns a program's bytes into lines of text with the secrets masked.

mod check_output;
mod encodings;
mod excerpt;
mod lines;
mod redactor;
mod secrets;

pub use check_output::{CheckOutput, in_brief};
pub use encodings::SHORTEST_SECRET;
pub use excerpt::Excerpt;
pub use lines::{LastLines, Lines, MAX_LINE_BYTES};
pub use redactor::{Found, Redactor};
pub use secrets::Confidential;
