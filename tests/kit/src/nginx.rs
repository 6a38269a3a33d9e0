//! A real nginx with the configuration in `deploy/proxy`, changed only where an operator changes it.

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::machine::{project_file, public_folder};
use super::process::Running;
use super::server::reserve_port;
use super::service::LOOPBACK;
use super::tls::Authority;
use super::wait::wait_until;

/// One process, which writes nowhere but in its folder and to standard error.
const MAIN_CONFIG: &str = "
    daemon off; master_process off; pid nginx.pid; error_log stderr;
    events {}
    http {
        access_log off;
        client_body_temp_path body; proxy_temp_path proxy;
        fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
        include site.conf;
    }";

/// Has its origin before it serves, since the server must be told that first.
pub struct Nginx {
    process: Option<Running>,
    port: TcpSocket,
    folder: TempDir,
}

impl Nginx {
    pub fn reserve() -> Self {
        Self { process: None, port: reserve_port(LOOPBACK), folder: public_folder() }
    }

    pub fn origin(&self) -> String {
        format!("https://{}", self.address())
    }

    pub fn serve(&mut self, server: SocketAddr, authority: &Authority, clients: &[IpAddr]) {
        let (folder, address) = (self.folder.path(), self.address());
        authority.issue_files(address.ip(), &folder.join("fullchain.pem"), &folder.join("privkey.pem"));
        let mut site = fs::read_to_string(project_file("deploy/proxy/nginx.conf")).unwrap();
        for (shipped, ours) in [
            ("listen 443", format!("listen {address}")),
            ("/etc/ssl/zeroshot/", String::new()),
            ("http://127.0.0.1:8080", format!("http://{server}")),
            ("# allow 203.0.113.7;", clients.iter().map(|client| format!("allow {client};")).collect()),
        ] {
            assert!(site.contains(shipped), "the configuration no longer has {shipped:?}");
            site = site.replace(shipped, &ours);
        }
        fs::write(folder.join("site.conf"), site).unwrap();
        fs::write(folder.join("nginx.conf"), MAIN_CONFIG).unwrap();

        let mut nginx = Command::new("/usr/sbin/nginx");
        let mut process = Running::start(nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder));
        wait_until("nginx to listen", || {
            assert!(process.exit_status().is_none(), "nginx ended: {}", process.stderr());
            TcpStream::connect(address).is_ok()
        });
        self.process = Some(process);
    }

    /// How many requests have found no server behind the proxy.
    pub fn requests_without_server(&self) -> usize {
        self.process.as_ref().expect("nginx serves").stderr().matches("while connecting to upstream").count()
    }

    fn address(&self) -> SocketAddr {
        self.port.local_addr().unwrap()
    }
}
