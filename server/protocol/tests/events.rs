//! The storage fixtures have no run that waits, since that needs a forge. Its events are kept here.

use serde_json::{Value, json};
use zeroshot_protocol::event::Event;

#[test]
fn the_events_of_a_wait_in_ledger_format_7_are_read_whole() {
    let stored: Value = serde_json::from_str(include_str!("waiting-7.json")).unwrap();

    let events: Vec<Event> = serde_json::from_value(stored.clone()).unwrap();

    assert_eq!(json!(events), stored);
}
