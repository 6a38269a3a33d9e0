//! A real Git host: `git http-backend` behind TLS, with a store for LFS.

use std::fs;
use std::io::{Seek, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::machine::public_folder;
use super::proxy::Tunnel;
use super::repository::{Repository, git_in};
use super::service::{Request, Service, header};
use super::tls::Authority;
use super::wait::Recorder;

pub struct GitHost {
    front: Tunnel,
    backend: Arc<Backend>,
    _http: Service,
    folder: TempDir,
}

#[derive(Clone, Debug)]
pub struct GitRequest {
    pub path: String,
    /// `user:password`, if the request had any.
    pub credentials: Option<String>,
}

struct Backend {
    root: PathBuf,
    rules: Mutex<Rules>,
    requests: Recorder<GitRequest>,
}

#[derive(Clone, Default)]
struct Rules {
    credentials: Option<String>,
    only_protocol_v0: bool,
    interceptor: Option<Arc<Interceptor>>,
    site: Option<Arc<Site>>,
}

type Site = dyn Fn(&Request, &dyn Fn() -> Response) -> Response + Send + Sync;
type Interceptor = dyn Fn(&Request) -> Option<Response> + Send + Sync;

impl GitHost {
    pub fn start(authority: &Authority, ip: IpAddr) -> Self {
        let folder = public_folder();
        let root = folder.path().join("published");
        let backend = Arc::new(Backend { root, rules: Mutex::default(), requests: Recorder::default() });
        let serving = backend.clone();
        let http = Service::http(ip, move |request| {
            let site = serving.rules.lock().unwrap().site.clone();
            let git = || serving.answer(&request);
            site.map_or_else(git, |site| site(&request, &git))
        });
        let front = Tunnel::with_tls(authority, ip);
        front.forward_to(http.address);
        Self { front, backend, _http: http, folder }
    }

    /// Publishes a repository such as `acme/app`, with one commit of `files` on `main`.
    pub fn publish(&self, name: &str, files: &[(&str, &str)]) -> Repository {
        let repository = Repository::create(
            format!("{}/{name}.git", self.front.origin()),
            self.backend.root.join(format!("{name}.git")),
            self.folder.path().join("checkouts").join(name),
        );
        repository.commit(files);
        repository
    }

    pub fn address(&self) -> SocketAddr {
        self.front.address()
    }

    pub fn require_login(&self, user: &str, password: &str) {
        self.backend.rules.lock().unwrap().credentials = Some(format!("{user}:{password}"));
    }

    pub fn require_no_login(&self) {
        self.backend.rules.lock().unwrap().credentials = None;
    }

    /// Like an old host, it then refuses to send a commit that no branch points at.
    pub fn speak_only_protocol_v0(&self) {
        self.backend.rules.lock().unwrap().only_protocol_v0 = true;
    }

    /// Lets `answer` take the place of the host, for any request that has passed the login.
    pub fn intercept(&self, answer: impl Fn(&Request) -> Option<Response> + Send + Sync + 'static) {
        self.backend.rules.lock().unwrap().interceptor = Some(Arc::new(answer));
    }

    /// Gives every request to `site`, along with a way to have the host answer it.
    pub fn put_behind(&self, site: impl Fn(&Request, &dyn Fn() -> Response) -> Response + Send + Sync + 'static) {
        self.backend.rules.lock().unwrap().site = Some(Arc::new(site));
    }

    /// From now on, completes the TLS handshake and leaves the rest to `other`.
    pub fn forward_to(&self, other: &Service) {
        self.front.forward_to(other.address);
    }

    pub fn requests(&self) -> Vec<GitRequest> {
        self.backend.requests.all()
    }
}

impl Backend {
    fn answer(&self, request: &Request) -> Response {
        let path = request.uri().path();
        let credentials = header(request, "authorization")
            .split_once(' ')
            .and_then(|(_scheme, encoded)| String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok());
        self.requests.push(GitRequest { path: path.to_owned(), credentials: credentials.clone() });

        let rules = self.rules.lock().unwrap().clone();
        if rules.credentials.is_some() && credentials != rules.credentials {
            return (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"git\"")]).into_response();
        }
        if let Some(response) = rules.interceptor.as_ref().and_then(|answer| answer(request)) {
            return response;
        }
        if let Some(objects) = path.strip_suffix("/batch") {
            lfs_batch(&self.root, request, objects)
        } else if request.method() == "PUT" {
            let object = self.root.join(&path[1..]);
            fs::create_dir_all(object.parent().unwrap()).unwrap();
            fs::write(object, request.body()).unwrap();
            StatusCode::OK.into_response()
        } else if path.contains("/info/lfs/objects/") {
            fs::read(self.root.join(&path[1..])).map_err(|_| StatusCode::NOT_FOUND).into_response()
        } else {
            let protocol = if rules.only_protocol_v0 { "" } else { header(request, "git-protocol") };
            http_backend(&self.root, request, protocol)
        }
    }
}

fn lfs_batch(root: &Path, request: &Request, objects_path: &str) -> Response {
    let mut batch: Value = serde_json::from_slice(request.body()).unwrap();
    let is_upload = batch["operation"] == "upload";
    for object in batch["objects"].as_array_mut().unwrap() {
        let path = format!("{objects_path}/{}", object["oid"].as_str().unwrap());
        let link = json!({"href": format!("https://{}{path}", header(request, "host"))});
        match (is_upload, root.join(&path[1..]).exists()) {
            (true, true) => {}
            (true, false) => object["actions"] = json!({"upload": link}),
            (false, true) => object["actions"] = json!({"download": link}),
            (false, false) => object["error"] = json!({"code": 404, "message": "The object does not exist"}),
        }
    }
    let answer = json!({"transfer": "basic", "objects": batch["objects"]});
    ([("content-type", "application/vnd.git-lfs+json")], answer.to_string()).into_response()
}

fn http_backend(root: &Path, request: &Request, protocol: &str) -> Response {
    let mut body = tempfile::tempfile().unwrap();
    body.write_all(request.body()).unwrap();
    body.rewind().unwrap();
    let output = git_in(Path::new("/"))
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            // Without a user, the backend refuses pushes.
            ("REMOTE_USER", "user"),
            ("GIT_PROTOCOL", protocol),
            ("REQUEST_METHOD", request.method().as_str()),
            ("PATH_INFO", request.uri().path()),
            ("QUERY_STRING", request.uri().query().unwrap_or_default()),
            ("CONTENT_TYPE", header(request, "content-type")),
            ("HTTP_CONTENT_ENCODING", header(request, "content-encoding")),
        ])
        .stdin(body)
        .output()
        .unwrap();

    let mut headers = [httparse::EMPTY_HEADER; 16];
    let (length, headers) = httparse::parse_headers(&output.stdout, &mut headers).unwrap().unwrap();
    let response = headers.iter().fold(Response::builder(), |response, header| match header.name {
        "Status" => response.status(&header.value[..3]),
        name => response.header(name, header.value),
    });
    response.body(output.stdout[length..].to_vec().into()).unwrap()
}
