//! An HTTPS client with the operator's proxy and certificates, and nothing from this process's environment.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use reqwest::{Certificate, Client, NoProxy, Proxy, redirect};

use super::causes;
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

pub fn build(network: &BTreeMap<String, String>, https_only: bool) -> Result<Client> {
    let mut builder = Client::builder()
        .user_agent(concat!("zeroshot-target/", env!("CARGO_PKG_VERSION")))
        .https_only(https_only)
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(CALL_TIMEOUT)
        .no_proxy();
    if let Some((name, address)) = ["https_proxy", "all_proxy"].iter().find_map(|name| network.get_key_value(*name)) {
        // The address may hold a password, so the message leaves it out.
        let proxy = Proxy::https(address)
            .map_err(|error| Error::Refused(format!("cannot use {name}: {}", causes(&error.without_url()))))?;
        builder = builder.proxy(proxy.no_proxy(network.get("no_proxy").and_then(|hosts| NoProxy::from_string(hosts))));
    }
    for root in roots(network.get("SSL_CERT_FILE"))? {
        builder = builder.add_root_certificate(root);
    }
    builder.build().map_err(|error| Error::Refused(format!("cannot set up HTTPS: {}", causes(&error))))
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
