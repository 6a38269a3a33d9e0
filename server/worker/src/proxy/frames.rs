//! Cuts a response's body into its JSON events, however its bytes arrive.

use serde_json::json;

/// A larger event is passed on, but not read.
const MAX_EVENT_BYTES: usize = 8 << 20;
/// An AWS frame begins with its length, the length of its headers and a checksum, and ends with another checksum.
const AWS_PRELUDE_BYTES: usize = 12;
const AWS_CHECKSUM_BYTES: usize = 4;
const AWS_EXCEPTION_HEADER: &[u8] = b":exception-type\x07";

#[derive(Clone, Copy)]
enum Framing {
    ServerSentEvents,
    AwsEventStream,
    /// The body is one event.
    Whole,
}

pub struct Frames {
    framing: Framing,
    /// The line, the frame or the body that is not complete yet.
    partial: Vec<u8>,
    /// The `data` lines of the server-sent event that is not complete yet.
    data: Vec<u8>,
}

impl Frames {
    pub fn of(content_type: &str) -> Self {
        let framing = if content_type.contains("amazon.eventstream") {
            Framing::AwsEventStream
        } else if content_type.contains("json") {
            Framing::Whole
        } else {
            Framing::ServerSentEvents
        };
        Self { framing, partial: Vec::new(), data: Vec::new() }
    }

    pub fn push(&mut self, bytes: &[u8], mut read: impl FnMut(&[u8])) {
        match self.framing {
            Framing::ServerSentEvents => self.push_lines(bytes, read),
            Framing::AwsEventStream => {
                append(&mut self.partial, bytes);
                while let Some(length) = read_aws_frame(&self.partial, &mut read) {
                    self.partial.drain(..length);
                }
            }
            Framing::Whole => append(&mut self.partial, bytes),
        }
    }

    /// Reads what is left at the body's end.
    pub fn finish(&mut self, mut read: impl FnMut(&[u8])) {
        match self.framing {
            Framing::ServerSentEvents => self.push_lines(b"\n\n", read),
            Framing::AwsEventStream => {}
            Framing::Whole => read(&std::mem::take(&mut self.partial)),
        }
    }

    fn push_lines(&mut self, bytes: &[u8], mut read: impl FnMut(&[u8])) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            append(&mut self.partial, piece);
            if !piece.ends_with(b"\n") {
                return;
            }
            if let Some(data) = self.partial.strip_prefix(b"data:") {
                append(&mut self.data, data);
            } else if self.partial.trim_ascii().is_empty() && !self.data.is_empty() {
                read(&self.data);
                self.data.clear();
            }
            self.partial.clear();
        }
    }
}

/// What is cut off here is no JSON, and so is skipped.
fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.extend_from_slice(&bytes[..bytes.len().min(MAX_EVENT_BYTES - buffer.len())]);
}

/// Returns the length of the frame at the start of `bytes`. `None` until it is complete.
fn read_aws_frame(bytes: &[u8], read: &mut impl FnMut(&[u8])) -> Option<usize> {
    let number_at = |at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let length = number_at(0)?;
    let contents = bytes.get(..length)?.get(AWS_PRELUDE_BYTES..length.checked_sub(AWS_CHECKSUM_BYTES)?)?;
    let (headers, payload) = contents.split_at_checked(number_at(4)?)?;
    match exception_in(headers) {
        Some(code) => read(json!({"error": {"code": code, "message": code}}).to_string().as_bytes()),
        None => read(payload),
    }
    Some(length)
}

fn exception_in(headers: &[u8]) -> Option<&str> {
    let at = headers.windows(AWS_EXCEPTION_HEADER.len()).position(|window| window == AWS_EXCEPTION_HEADER)?;
    let (length, rest) = headers[at + AWS_EXCEPTION_HEADER.len()..].split_first_chunk()?;
    str::from_utf8(rest.get(..u16::from_be_bytes(*length).into())?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The events, which must be the same however the body is cut.
    fn events_in(content_type: &str, body: &[u8]) -> Vec<String> {
        let cut_into = |size: usize| {
            let mut frames = Frames::of(content_type);
            let mut events = Vec::new();
            let mut read = |event: &[u8]| events.push(String::from_utf8_lossy(event.trim_ascii()).into_owned());
            for chunk in body.chunks(size) {
                frames.push(chunk, &mut read);
            }
            frames.finish(read);
            events
        };
        for size in 1..body.len() {
            assert_eq!(cut_into(size), cut_into(body.len()), "in pieces of {size}");
        }
        cut_into(body.len())
    }

    fn aws_frame(headers: &[u8], payload: &[u8]) -> Vec<u8> {
        let [length, headers_length] = [16 + headers.len() + payload.len(), headers.len()].map(|it| it as u32);
        [&length.to_be_bytes(), &headers_length.to_be_bytes(), &[0; 4][..], headers, payload, &[0; 4]].concat()
    }

    #[test]
    fn server_sent_events_may_have_comments_several_lines_and_no_end() {
        let body = b": ping\n\nevent: a\r\ndata: {\"a\":\r\ndata:1}\r\n\r\ndata: {}";
        assert_eq!(events_in("text/event-stream", body), ["{\"a\":\r\n1}", "{}"]);
    }

    #[test]
    fn an_aws_stream_gives_its_payloads_and_its_exceptions() {
        let body = [aws_frame(b"", b"{}"), aws_frame(b"\x0f:exception-type\x07\x00\x04busy", b"{}")].concat();
        let expected = ["{}", r#"{"error":{"code":"busy","message":"busy"}}"#];
        assert_eq!(events_in("application/vnd.amazon.eventstream", &body), expected);
    }

    #[test]
    fn a_line_without_an_end_takes_bounded_memory() {
        let mut frames = Frames::of("text/event-stream");
        let mut events = 0;
        for _ in 0..3 {
            frames.push(&vec![b'x'; MAX_EVENT_BYTES], |_| events += 1);
        }
        assert_eq!(frames.partial.len(), MAX_EVENT_BYTES);
        frames.push(b"\ndata: {}\n\n", |_| events += 1);
        assert_eq!(events, 1);
    }
}
