//! The storage fixtures have no run that waits, since that needs a forge or a person, and none with checks. Their
//! events are kept here.

use serde_json::{Value, json};
use zeroshot_protocol::event::Event;

fn assert_read_whole(fixture: &str) {
    let stored: Value = serde_json::from_str(fixture).unwrap();

    let events: Vec<Event> = serde_json::from_value(stored.clone()).unwrap();

    assert_eq!(json!(events), stored);
}

#[test]
fn the_events_of_a_wait_in_ledger_format_7_are_read_whole() {
    assert_read_whole(include_str!("waiting-7.json"));
}

#[test]
fn the_events_of_holds_and_interventions_in_ledger_format_8_are_read_whole() {
    assert_read_whole(include_str!("people-8.json"));
}

#[test]
fn the_events_of_checks_in_ledger_format_8_are_read_whole() {
    assert_read_whole(include_str!("checks-8.json"));
}

#[test]
fn the_events_of_spending_and_of_waits_for_models_in_ledger_format_9_are_read_whole() {
    assert_read_whole(include_str!("spending-9.json"));
}

#[test]
fn the_events_of_an_install_in_ledger_format_10_are_read_whole() {
    assert_read_whole(include_str!("installs-10.json"));
}
