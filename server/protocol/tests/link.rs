//! A worker outlives the server that started it, so the messages between them must not change within a version.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use zeroshot_protocol::link::{Command, Handshake, Hello, Report, VERSION};

fn assert_unchanged<T: Serialize + DeserializeOwned>(messages: &Value) {
    for message in messages.as_array().unwrap() {
        let again = T::deserialize(message).and_then(serde_json::to_value).ok();
        assert_eq!(again.as_ref(), Some(message), "raise link::VERSION, and record its messages");
    }
}

#[test]
fn the_messages_of_this_version_are_as_they_were_recorded() {
    let file = format!("{}/tests/link-{VERSION}.json", env!("CARGO_MANIFEST_DIR"));
    let recorded: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_unchanged::<Hello>(&recorded["hellos"]);
    assert_unchanged::<Handshake>(&recorded["handshakes"]);
    assert_unchanged::<Command>(&recorded["commands"]);
    assert_unchanged::<Report>(&recorded["reports"]);
}
