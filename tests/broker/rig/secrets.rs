//! Tokens and certificates for a test's nodes.

use std::path::Path;

use rcgen::{CertificateParams, KeyPair, date_time_ymd};

use super::run;

/// Appends a token with these flags to a file, and returns the secret.
pub fn new_token(file: &Path, args: &[&str]) -> String {
    let made = run(&[&["tokens", "new", "--json"], args].concat(), b"").ok();
    let made: serde_json::Value = serde_json::from_str(&made).unwrap();
    let entries = std::fs::read_to_string(file).unwrap_or_default();
    std::fs::write(file, entries + made["entry"].as_str().unwrap()).unwrap();
    made["token"].as_str().unwrap().to_owned()
}

/// Writes a self-signed `cert.pem` and its `key.pem`, and returns the settings that name them.
pub fn new_certificate(dir: &Path, host: &str, expiry_year: i32) -> [String; 2] {
    let (mut params, key) =
        (CertificateParams::new([host.to_owned()]).unwrap(), KeyPair::generate().unwrap());
    params.not_after = date_time_ymd(expiry_year, 1, 1);
    let (cert_file, key_file) = (dir.join("cert.pem"), dir.join("key.pem"));
    std::fs::write(&cert_file, params.self_signed(&key).unwrap().pem()).unwrap();
    std::fs::write(&key_file, key.serialize_pem()).unwrap();
    [
        format!("tls_cert_file={}", cert_file.display()),
        format!("tls_key_file={}", key_file.display()),
    ]
}
