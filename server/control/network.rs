//! The variables that tell a run's programs about the operator's proxy and certificate authority.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];
const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "GIT_SSL_CAINFO",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

/// Most of those variables replace the system's certificates, so `ca_file` is joined with them in `bundle`.
pub fn variables(ca_file: Option<&Path>, bundle: &Path) -> anyhow::Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for lower in PROXY_VARIABLES {
        // Some programs read only one spelling.
        let names = [lower.to_owned(), lower.to_uppercase()];
        if let Some(value) =
            names.iter().filter_map(|name| std::env::var(name).ok()).find(|value| !value.trim().is_empty())
        {
            variables.extend(names.map(|name| (name, value.trim().to_owned())));
        }
    }
    if let Some(file) = ca_file {
        write_bundle(file, bundle).with_context(|| format!("cannot use {} (--ca-file)", file.display()))?;
        variables.extend(BUNDLE_VARIABLES.map(|name| (name.to_owned(), bundle.display().to_string())));
    }
    Ok(variables)
}

fn write_bundle(ca_file: &Path, bundle: &Path) -> anyhow::Result<()> {
    let own = certificates(&String::from_utf8_lossy(&fs::read(ca_file)?))?;
    ensure!(!own.is_empty(), "it holds no certificate in PEM form");
    let system = SYSTEM_BUNDLES.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    Ok(fs::write(bundle, own + &system)?)
}

/// Extracts only the certificates: every run can read the bundle, and a PEM file may hold a private key as well.
fn certificates(pem: &str) -> anyhow::Result<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let certificates = pem.split(BEGIN).enumerate().skip(1).map(|(number, rest)| {
        let lines = Vec::from_iter(rest.split_once(END).unwrap_or_default().0.split_whitespace());
        // One damaged certificate would make TLS libraries refuse the whole bundle. Its DER header has its length.
        let is_complete = match BASE64_STANDARD.decode(lines.concat()).as_deref() {
            Ok([0x30, 0x81, length, body @ ..]) => usize::from(*length) == body.len(),
            Ok([0x30, 0x82, high, low, body @ ..]) => usize::from(u16::from_be_bytes([*high, *low])) == body.len(),
            _ => false,
        };
        ensure!(is_complete, "its certificate number {number} is damaged or cut short");
        Ok(format!("{BEGIN}\n{}\n{END}\n", lines.join("\n")))
    });
    certificates.collect()
}

#[cfg(test)]
mod tests {
    use super::certificates;

    #[test]
    fn takes_the_certificates_however_they_were_saved_and_leaves_the_key() {
        let saved = "\u{feff}-----BEGIN CERTIFICATE----- \r\n  MIIA\r\nAgAA\r\n-----END CERTIFICATE-----\r\n\
                     -----BEGIN PRIVATE KEY-----\r\nCCCC\r\n-----END PRIVATE KEY-----";
        assert_eq!(
            certificates(saved).unwrap(),
            "-----BEGIN CERTIFICATE-----\nMIIA\nAgAA\n-----END CERTIFICATE-----\n"
        );
    }

    #[test]
    fn refuses_a_certificate_that_has_lost_a_line() {
        assert!(certificates("-----BEGIN CERTIFICATE-----\nMIIA\n-----END CERTIFICATE-----").is_err());
    }
}
