//! What starts runs without a client.

pub mod workflows;
