//! A listener on a free port, which closes when dropped. The network fixtures are built on it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::body::{Bytes, to_bytes};
use axum::response::Response;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::task::spawn_blocking;

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub type Request = axum::http::Request<Bytes>;

pub struct Service {
    pub address: SocketAddr,
    runtime: Option<Runtime>,
}

impl Service {
    /// Serves HTTP. `answer` may block.
    pub fn http(ip: IpAddr, answer: impl Fn(Request) -> Response + Send + Sync + 'static) -> Self {
        let answer = Arc::new(answer);
        let router = Router::new().fallback(async move |request: axum::extract::Request| {
            let (head, body) = request.into_parts();
            let request = Request::from_parts(head, to_bytes(body, usize::MAX).await.unwrap_or_default());
            spawn_blocking(move || answer(request)).await.expect("the fixture answers")
        });
        Self::start(ip, |listener| axum::serve(listener, router).into_future())
    }

    /// Gives each connection a task. An error ends that connection only: peers get killed on purpose.
    pub fn tcp<Handler>(ip: IpAddr, handle: impl Fn(TcpStream) -> Handler + Send + 'static) -> Self
    where
        Handler: Future<Output = io::Result<()>> + Send + 'static,
    {
        Self::start(ip, async move |listener| {
            loop {
                let (stream, _) = listener.accept().await?;
                let _ = stream.set_nodelay(true);
                tokio::spawn(handle(stream));
            }
        })
    }

    /// Gives each connection a thread.
    pub fn blocking(
        ip: IpAddr,
        handle: impl Fn(std::net::TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let handle = Arc::new(handle);
        Self::tcp(ip, move |stream| {
            let handle = handle.clone();
            async move {
                let stream = stream.into_std()?;
                stream.set_nonblocking(false)?;
                spawn_blocking(move || handle(stream)).await?
            }
        })
    }

    /// Accepts connections and sends nothing.
    pub fn silent() -> Self {
        Self::tcp(LOOPBACK, async |mut stream| tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop))
    }

    fn start<Serve>(ip: IpAddr, serve: impl FnOnce(TcpListener) -> Serve) -> Self
    where
        Serve: Future<Output = io::Result<()>> + Send + 'static,
    {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind((ip, 0))).expect("a free port");
        let address = listener.local_addr().unwrap();
        runtime.spawn(serve(listener));
        Self { address, runtime: Some(runtime) }
    }

    /// The path under which Bash opens a connection to this service.
    pub fn bash_path(&self) -> String {
        format!("/dev/tcp/{}/{}", self.address.ip(), self.address.port())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// A header's value; empty if it is absent.
pub fn header<'a>(request: &'a Request, name: &str) -> &'a str {
    request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
