//! HTTP by hand, for the requests that the official client never sends.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use super::wait::wait_timeout;

pub const DISCOVERY: &str = "/.well-known/zeroshot-native-v2";
pub const SUBMIT: &str = "/native-v2/run";
pub const SESSION: &str = "/native-v2/oecp-session";
pub const SOCKET: &str = "/native-v2/oecp";

#[derive(Clone, Copy)]
pub struct Api(pub SocketAddr);

impl Api {
    pub fn get(self, path: &str) -> Request {
        let line = format!("GET {path}");
        Request { address: self.0, line, headers: vec![], body: vec![] }.header("Host", &self.0.to_string())
    }

    pub fn post(self, path: &str, body: impl ToString) -> Request {
        let body = body.to_string().into_bytes();
        let request = self.get(path).header("Content-Length", &body.len().to_string());
        Request { line: format!("POST {path}"), body, ..request }.header("Content-Type", "application/json")
    }

    pub fn put(self, path: &str, body: impl ToString) -> Request {
        Request { line: format!("PUT {path}"), ..self.post(path, body) }
    }

    pub fn delete(self, path: &str) -> Request {
        Request { line: format!("DELETE {path}"), ..self.get(path) }
    }

    /// The request that opens a WebSocket.
    pub fn upgrade(self) -> Request {
        self.get(SOCKET)
            .header("Connection", "Upgrade")
            .header("Upgrade", "websocket")
            .header("Sec-WebSocket-Version", "13")
            .header("Sec-WebSocket-Key", "bWFkZSB1cCBmb3IgdGVzdA==")
    }

    pub fn submit(self, request: &Value) -> Answer {
        self.post(SUBMIT, request).send()
    }
}

#[derive(Clone)]
pub struct Request {
    address: SocketAddr,
    pub line: String,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

impl Request {
    /// Sets a header, in place of any earlier value.
    pub fn header(self, name: &'static str, value: &str) -> Self {
        let mut request = self.without_header(name);
        request.headers.push((name, value.to_owned()));
        request
    }

    pub fn bearer(self, secret: &str) -> Self {
        self.header("Authorization", &format!("Bearer {secret}"))
    }

    pub fn without_header(mut self, name: &str) -> Self {
        self.headers.retain(|(given, _)| *given != name);
        self
    }

    #[track_caller]
    pub fn send(&self) -> Answer {
        let Some(answer) = self.dispatch().answer() else { panic!("{} got no whole answer", self.line) };
        answer
    }

    /// Sends the request and does not wait.
    pub fn dispatch(&self) -> Connection {
        let mut stream = Connection::open(self.address);
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        stream.write_all(format!("{} HTTP/1.1\r\n{headers}\r\n", self.line).as_bytes()).unwrap();
        // A server that refuses the request need not read its body.
        let _ = stream.write_all(&self.body);
        stream
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// `null` unless the body is JSON.
    pub body: Value,
    pub set_cookie: String,
}

impl Answer {
    fn parse(received: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(received).expect("HTTP") else { return None };
        let header = |name: &str| {
            let found = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            found.map(|header| String::from_utf8_lossy(header.value).into_owned())
        };
        let length: usize = header("content-length").map_or(0, |text| text.parse().unwrap());
        let body = serde_json::from_slice(received.get(start..start + length)?).unwrap_or_default();
        Some(Self { status: head.code?, body, set_cookie: header("set-cookie").unwrap_or_default() })
    }

    /// The run ID in a receipt.
    #[track_caller]
    pub fn accepted(&self) -> String {
        assert!((200..300).contains(&self.status), "{self:?}");
        self.body["runId"].as_str().expect("a run ID").to_owned()
    }

    /// The message of a refusal, which must have the only form that the official client shows.
    #[track_caller]
    pub fn refused_with(&self, status: u16, code: &str) -> &str {
        assert_eq!((self.status, self.body["code"].as_str()), (status, Some(code)), "{self:?}");
        let message = self.body["message"].as_str().expect("a message");
        assert!((1..=1024).contains(&message.len()) && !message.contains(char::is_control), "{message:?}");
        let mut fields = self.body.as_object().unwrap().keys();
        assert!(fields.all(|field| ["code", "message", "details"].contains(&field.as_str())), "{self:?}");
        message
    }
}

/// A connection whose reads time out. Linux does not restart such a read after a signal, and the
/// children of other tests send signals, so this does.
pub struct Connection(TcpStream);

impl Connection {
    pub fn open(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).expect("the server listens");
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(wait_timeout())).unwrap();
        Self(stream)
    }

    /// `None` if the connection ends first.
    pub fn answer(mut self) -> Option<Answer> {
        let (mut received, mut buffer) = (Vec::new(), [0; 8192]);
        loop {
            let count = self.read(&mut buffer).ok().filter(|count| *count > 0)?;
            received.extend(&buffer[..count]);
            if let Some(answer) = Answer::parse(&received) {
                return Some(answer);
            }
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
