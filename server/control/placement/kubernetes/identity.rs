//! How control and a pod know each other. All of it comes from one key in the storage, so it holds through a restart.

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
    /// It signs itself. A pod that trusts it also trusts a later one of the same key.
    pub certificate: String,
    signing: hmac::Key,
}

impl Identity {
    pub fn of(storage: &Storage) -> anyhow::Result<Self> {
        Self::read_or_make(storage).with_context(|| format!("cannot use {}", storage.link_key().display()))
    }

    fn read_or_make(storage: &Storage) -> anyhow::Result<Self> {
        if !storage.link_key().try_exists()? {
            write_private(&storage.link_key(), KeyPair::generate()?.serialized_der())?;
        }
        let key = fs::read(storage.link_key())?;
        let signed = CertificateParams::new([CONTROL_NAME.to_owned()])?.self_signed(&KeyPair::try_from(&key[..])?)?;
        let (certificate, signing) = (BASE64_STANDARD.encode(signed.der()), hmac::Key::new(hmac::HMAC_SHA256, &key));
        #[allow(deprecated, reason = "ring lacks post-quantum algorithms, but builds in seconds")]
        let config = ServerConfig::builder_with_provider(crypto::ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
        let config = config.with_single_cert(vec![signed.into()], PrivatePkcs8KeyDer::from(key).into())?;
        Ok(Self { tls: Arc::new(config).into(), certificate, signing })
    }

    pub fn token_of(&self, job: &str) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&self.signing, job.as_bytes()))
    }
}
