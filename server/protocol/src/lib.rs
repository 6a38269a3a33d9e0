//! What the client, the server and its workers say to each other, and what the ledger stores. No I/O.

pub mod authorship;
pub mod checks;
pub mod client;
pub mod context;
pub mod diagnostic;
pub mod dialect;
pub mod environment;
pub mod event;
pub mod forge;
pub mod history;
pub mod hold;
pub mod ids;
pub mod intervention;
pub mod json;
pub mod link;
pub mod project;
pub mod receipt;
pub mod replacement;
pub mod secrets;
pub mod source;
pub mod state;
pub mod steers;
pub mod submission;
pub mod text;
pub mod wait;
