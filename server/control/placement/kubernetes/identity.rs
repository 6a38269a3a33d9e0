//! How control and a pod authenticate each other. The certificate and the tokens derive from one key in the storage, so
//! they survive a restart.

use std::fs;
use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{CertificateParams, KeyPair};
use ring::hmac;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ServerConfig, crypto};
use zeroshot_protocol::link::CONTROL_NAME;

use crate::storage::{Storage, write_private};

#[derive(Clone)]
pub struct Identity {
    pub tls: TlsAcceptor,
    /// Self-signed. A pod that trusts it also trusts a later certificate for the same key.
    pub certificate: String,
    token_key: hmac::Key,
}

impl Identity {
    pub fn of(storage: &Storage) -> anyhow::Result<Self> {
        Self::load_or_create(storage).with_context(|| format!("cannot use {}", storage.link_key().display()))
    }

    fn load_or_create(storage: &Storage) -> anyhow::Result<Self> {
        if !storage.link_key().try_exists()? {
            write_private(&storage.link_key(), KeyPair::generate()?.serialized_der())?;
        }
        let key = fs::read(storage.link_key())?;
        let signed = CertificateParams::new([CONTROL_NAME.to_owned()])?.self_signed(&KeyPair::try_from(&key[..])?)?;
        let certificate = BASE64_STANDARD.encode(signed.der());
        let token_key = hmac::Key::new(hmac::HMAC_SHA256, &key);
        #[allow(deprecated, reason = "ring lacks post-quantum algorithms, but builds in seconds")]
        let config = ServerConfig::builder_with_provider(crypto::ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
        let config = config.with_single_cert(vec![signed.into()], PrivatePkcs8KeyDer::from(key).into())?;
        Ok(Self { tls: Arc::new(config).into(), certificate, token_key })
    }

    pub fn token_of(&self, job: &str) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&self.token_key, job.as_bytes()))
    }
}
