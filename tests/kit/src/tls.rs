//! A throw-away certificate authority.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use super::machine::{install_program, project_file, public_folder, set_mode};

/// The names that tests map to the Git host through a proxy.
pub const HOST_NAMES: [&str; 5] = ["git.test", "github.com", "api.github.com", "gitlab.com", "logs.test"];

/// The names that one test maps to the scripted model.
pub const PROVIDER_HOSTS: [&str; 8] = [
    "api.openai.com",
    "api.anthropic.com",
    "openrouter.ai",
    "acme.openai.azure.com",
    "acme.services.ai.azure.com",
    "bedrock.eu-west-1.amazonaws.com",
    "bedrock-runtime.eu-west-1.amazonaws.com",
    "bedrock-mantle.eu-west-1.api.aws",
];

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    pub fn create() -> Self {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key).unwrap();

        let authority = Self { issuer: Issuer::new(params, key), folder: public_folder() };
        fs::write(authority.certificate(), pem("CERTIFICATE", certificate.der())).unwrap();
        set_mode(&authority.certificate(), 0o644);
        authority
    }

    /// The PEM file that a peer must trust.
    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("authority.pem")
    }

    /// Serves a new certificate for `ip`, and for [`HOST_NAMES`] and [`PROVIDER_HOSTS`].
    pub fn acceptor(&self, ip: IpAddr) -> TlsAcceptor {
        let (certificate, key) = self.issue(ip);
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        #[allow(deprecated, reason = "ring lacks post-quantum algorithms, but builds in seconds")]
        let builder = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()));
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = builder.with_single_cert(vec![certificate.into()], key);
        TlsAcceptor::from(Arc::new(config.unwrap()))
    }

    /// Writes such a certificate and its key as PEM files, for another program to serve.
    pub fn issue_files(&self, ip: IpAddr, certificate_file: &Path, key_file: &Path) {
        let (certificate, key) = self.issue(ip);
        fs::write(certificate_file, pem("CERTIFICATE", certificate.der())).unwrap();
        fs::write(key_file, pem("PRIVATE KEY", &key.serialize_der())).unwrap();
    }

    /// Puts a `git` that trusts only this authority, and so connects faster, into a folder of a run's `PATH`.
    pub fn install_fast_git(&self, folder: &Path) {
        install_program(&project_file("tests/fixtures/fast-git"), &folder.join("git"));
        fs::copy(self.certificate(), folder.join("authority.pem")).unwrap();
        fs::create_dir(folder.join("no-authorities")).unwrap();
        set_mode(&folder.join("no-authorities"), 0o755);
    }

    fn issue(&self, ip: IpAddr) -> (Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        let mut names = vec![ip.to_string()];
        names.extend(HOST_NAMES.map(String::from));
        names.extend(PROVIDER_HOSTS.map(String::from));
        let mut params = CertificateParams::new(names).unwrap();
        params.distinguished_name.push(DnType::CommonName, "test host");
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        (params.signed_by(&key, &self.issuer).unwrap(), key)
    }
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}
