//! An HTTP client with the operator's proxy and certificates, and nothing from this process's environment.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use reqwest::{Certificate, Client, ClientBuilder, NoProxy, Proxy, redirect};

use super::causes;
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// For an API that answers soon.
pub fn build(network: &BTreeMap<String, String>, https_only: bool) -> Result<Client> {
    let builder = for_https(network)?
        .user_agent(concat!("zeroshot-target/", env!("CARGO_PKG_VERSION")))
        .https_only(https_only)
        .timeout(CALL_TIMEOUT);
    builder.build().map_err(|error| Error::Refused(format!("cannot set up HTTPS: {}", causes(&error))))
}

/// Reads the trusted certificates from disk.
pub fn for_https(network: &BTreeMap<String, String>) -> Result<ClientBuilder> {
    let mut builder = through_proxy(network, "https_proxy", |address| Proxy::https(address))?;
    for root in roots(network.get("SSL_CERT_FILE"))? {
        builder = builder.add_root_certificate(root);
    }
    Ok(builder)
}

pub fn for_plain_http(network: &BTreeMap<String, String>) -> Result<ClientBuilder> {
    through_proxy(network, "http_proxy", |address| Proxy::http(address))
}

fn through_proxy(
    network: &BTreeMap<String, String>,
    variable: &str,
    proxy_at: impl Fn(&str) -> reqwest::Result<Proxy>,
) -> Result<ClientBuilder> {
    let builder = Client::builder().redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT).no_proxy();
    let Some((name, address)) = [variable, "all_proxy"].iter().find_map(|name| network.get_key_value(*name)) else {
        return Ok(builder);
    };
    // The address may hold a password, so the message leaves it out.
    let proxy = proxy_at(address)
        .map_err(|error| Error::Refused(format!("cannot use {name}: {}", causes(&error.without_url()))))?;
    Ok(builder.proxy(proxy.no_proxy(network.get("no_proxy").and_then(|hosts| NoProxy::from_string(hosts)))))
}

pub fn is_bad_certificate(error: &(dyn std::error::Error + 'static)) -> bool {
    if let Some(rustls::Error::InvalidCertificate(_)) = error.downcast_ref() {
        return true;
    }
    // The `source` of an I/O error skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
        Some(wrapped) => is_bad_certificate(wrapped),
        None => error.source().is_some_and(is_bad_certificate),
    }
}

fn roots(file: Option<&String>) -> Result<Vec<Certificate>> {
    let system = || SYSTEM_BUNDLES.into_iter().find(|path| fs::exists(path).unwrap_or(false));
    let path = file.map(String::as_str).or_else(system).ok_or_else(|| {
        Error::Refused("this system trusts no certificate: install ca-certificates, or pass --ca-file".into())
    })?;
    let unusable = |cause| Error::Refused(format!("cannot read the certificates in {path}: {cause}"));
    let pem = fs::read(path).map_err(|error| unusable(causes(&error)))?;
    Certificate::from_pem_bundle(&pem).map_err(|error| unusable(causes(&error)))
}
