//! Receives a server's webhook.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tempfile::TempDir;

use super::machine::public_folder;
use super::service::{LOOPBACK, Service, header};
use super::wait::{Recorder, wait_for};
use super::world::Builder;

pub const KEY: &str = "a made-up key, of thirty-two B..";

#[derive(Clone)]
pub struct Post {
    pub id: String,
    pub timestamp: String,
    pub signature: String,
    pub body: String,
}

impl Post {
    pub fn json(&self) -> Value {
        self.body.parse().expect("JSON")
    }
}

pub struct Receiver {
    posts: Recorder<Post>,
    status: Arc<AtomicU16>,
    service: Service,
    folder: TempDir,
}

impl Receiver {
    pub fn answering(status: u16) -> Self {
        let posts = Recorder::default();
        let status = Arc::new(AtomicU16::new(status));
        let (seen, answer) = (posts.clone(), status.clone());
        let service = Service::http(LOOPBACK, move |request| {
            let [id, timestamp, signature] =
                ["id", "timestamp", "signature"].map(|name| header(&request, &format!("webhook-{name}")).to_owned());
            let status = StatusCode::from_u16(answer.load(SeqCst)).unwrap();
            seen.push(Post { id, timestamp, signature, body: String::from_utf8_lossy(request.body()).into_owned() });
            status.into_response()
        });
        let folder = public_folder();
        fs::write(folder.path().join("key"), format!("\u{feff}whsec_{} \r\n", BASE64_STANDARD.encode(KEY))).unwrap();
        Self { posts, status, service, folder }
    }

    pub fn answer_with(&self, status: u16) {
        self.status.store(status, SeqCst);
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.service.address)
    }

    /// Has the world's server post here, and sign with [`KEY`].
    pub fn of(&self, world: Builder) -> Builder {
        world
            .flag("--webhook-secret-file", self.folder.path().join("key"))
            .flag("--webhook-url", self.url("/hook/made-up-token"))
    }

    pub fn posts(&self) -> Vec<Post> {
        self.posts.all()
    }

    #[track_caller]
    pub fn wait_for(&self, count: usize) -> Vec<Post> {
        wait_for("the posts", || Some(self.posts()).filter(|posts| posts.len() >= count))
    }
}
