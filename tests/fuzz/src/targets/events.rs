//! The input is what an agent printed. Every harness reads it, and where the reads are cut must not matter.

use zeroshot_agents::Transcript;
use zeroshot_protocol::text::plain;

use crate::agent::events::{Events, Line, parse};

pub fn check(input: &[u8]) {
    let size = 1 + input.len() % 61;
    assert_eq!(read(Events::framed(), input.chunks(size)), read(Events::framed(), [input]));
    let lines = read(Events::default(), [input]);
    assert_eq!(read(Events::default(), input.chunks(size)), lines);

    for line in String::from_utf8_lossy(input).lines() {
        if let Ok(event @ serde_json::Value::Object(_)) = serde_json::from_str(line) {
            assert_eq!(parse(line).unwrap(), event, "valid JSON needs no mending");
            let frame = format!("Content-Length: {}\r\n\r\n{line}", line.len());
            assert_eq!(read(Events::framed(), frame.as_bytes().chunks(size)), [Line::Event(event)]);
        }
    }
    for harness in zeroshot_agents::ALL {
        let mut transcript = Transcript::default();
        for line in &lines {
            if let Line::Event(event) = line {
                harness.read(event, &mut transcript);
            }
        }
        transcript.finish_message();
        harness.may_retry(&transcript);
        transcript.session_tokens.unwrap_or_default().since(transcript.turn_tokens);
        for (_, message) in &transcript.unlogged {
            let shown = plain(message, 100);
            assert!(shown.len() <= 100 && !shown.contains(char::is_control), "{shown:?}");
        }
    }
}

fn read<'a>(mut events: Events, chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<Line> {
    let mut lines = Vec::from_iter(chunks.into_iter().flat_map(|chunk| events.push(chunk)));
    lines.extend(events.finish());
    lines
}
