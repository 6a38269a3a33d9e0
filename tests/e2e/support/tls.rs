//! A throw-away certificate authority.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::machine::{public_folder, set_mode};
use super::process::stdout_of;

/// The names that tests map to the Git host through a proxy.
pub const HOST_NAMES: [&str; 5] = ["git.test", "github.com", "api.github.com", "gitlab.com", "logs.test"];

pub struct Authority(TempDir);

impl Authority {
    pub fn create() -> Self {
        let authority = Self(public_folder());
        stdout_of(&mut new_certificate(authority.0.path(), "authority"));
        set_mode(&authority.certificate(), 0o644);
        authority
    }

    /// The PEM file that a peer must trust.
    pub fn certificate(&self) -> PathBuf {
        self.0.path().join("authority.pem")
    }

    /// Serves a new certificate for `ip`, and for [`HOST_NAMES`].
    pub fn acceptor(&self, ip: IpAddr) -> TlsAcceptor {
        let folder = public_folder();
        let names = HOST_NAMES.map(|name| format!("DNS:{name}")).join(",");
        stdout_of(
            new_certificate(folder.path(), "host")
                .args(["-addext", &format!("subjectAltName=IP:{ip},{names}")])
                .args(["-addext", "basicConstraints=CA:FALSE", "-CA"])
                .arg(self.certificate())
                .arg("-CAkey")
                .arg(self.0.path().join("authority.key")),
        );
        let certificate = CertificateDer::from_pem_file(folder.path().join("host.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(folder.path().join("host.key")).unwrap();
        #[allow(deprecated, reason = "ring lacks post-quantum algorithms, but builds in seconds")]
        let builder = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()));
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = builder.with_single_cert(vec![certificate], key);
        TlsAcceptor::from(Arc::new(config.unwrap()))
    }
}

fn new_certificate(folder: &Path, name: &str) -> Command {
    let mut openssl = Command::new("openssl");
    openssl
        .current_dir(folder)
        .args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2".split(' '))
        .args(["-subj", &format!("/CN=test {name}")])
        .args(["-keyout", &format!("{name}.key"), "-out", &format!("{name}.pem")]);
    openssl
}
