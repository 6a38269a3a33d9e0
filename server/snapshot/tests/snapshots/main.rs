//! Saves and reads back real trees. Under root, each test runs both with an owner and as an ordinary user.

mod damage;
mod depth;
mod faithfulness;
mod format;
mod increments;
mod interference;
mod listing;
mod mappings;
mod property;
mod sharing;
mod support;
