//! Loads a node's certificate, and checks it as its peers and clients will.

use std::path::Path;
use std::sync::Arc;

use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use futures_rustls::rustls::client::{
    verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use futures_rustls::rustls::crypto::CryptoProvider;
use futures_rustls::rustls::server::ParsedCertificate;
use futures_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use futures_rustls::{TlsAcceptor, TlsConnector};
use jiff::{SignedDuration, Timestamp};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::config::{Config, text};

const VERSIONS: &str = "ring supports the default versions";
const EXPIRES_SOON: SignedDuration = SignedDuration::from_hours(14 * 24);

#[derive(Clone)]
pub struct Certificate {
    pub(super) acceptor: TlsAcceptor,
    pub(super) connector: TlsConnector,
    pub expires: Timestamp,
    /// Why some clients will refuse it. What would stop all of them, or the peers, is an error.
    pub objection: Option<String>,
}

impl Certificate {
    /// Loads the certificate and key, if the configuration names them.
    pub(super) fn load(config: &Config) -> Result<Option<Self>, String> {
        let (Some(cert_file), Some(key_file)) = (&config.tls_cert_file, &config.tls_key_file)
        else {
            return Ok(None);
        };
        let chain = read_chain("tls_cert_file", cert_file)?;
        let key = read_key(key_file)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &config.tls_ca_file {
            Some(ca_file) => read_chain("tls_ca_file", ca_file)?,
            None => [chain.clone(), rustls_native_certs::load_native_certs().certs].concat(),
        });
        #[allow(deprecated, reason = "the other provider adds minutes of C to every build")]
        let provider = Arc::new(futures_rustls::rustls::crypto::ring::default_provider());
        let named = |problem| format!("tls_cert_file: {} {problem}", cert_file.display());
        let (expires, objection) = check(config, &chain, &roots, &provider).map_err(named)?;

        let server = ServerConfig::builder_with_provider(provider.clone());
        let server = server.with_safe_default_protocol_versions().expect(VERSIONS);
        let server =
            server.with_no_client_auth().with_single_cert(chain, key).map_err(|error| {
                format!(
                    "tls_key_file: it does not go with tls_cert_file ({error}); use a matching pair"
                )
            })?;
        let client = ClientConfig::builder_with_provider(provider);
        let client = client.with_safe_default_protocol_versions().expect(VERSIONS);
        let client = client.with_root_certificates(roots).with_no_client_auth();
        Ok(Some(Self {
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
            expires,
            objection: objection.map(named),
        }))
    }

    pub fn expires_soon(&self) -> bool {
        self.expires.duration_since(Timestamp::now()) < EXPIRES_SOON
    }
}

fn read_chain(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let pem = text::read(path).map_err(|problem| format!("{key}: {problem}"))?;
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    chain
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| format!("{key}: {} holds no PEM certificate", path.display()))
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let pem = text::read(path).map_err(|problem| format!("tls_key_file: {problem}"))?;
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| {
        format!("tls_key_file: {} holds no unencrypted PEM private key", path.display())
    })
}

/// The name that a certificate must have for whoever calls `HOST:PORT`.
pub(super) fn server_name(address: &str) -> Option<ServerName<'static>> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).ok()
}

/// Returns when the certificate expires, and any objection.
fn check(
    config: &Config,
    chain: &[CertificateDer<'_>],
    roots: &RootCertStore,
    provider: &CryptoProvider,
) -> Result<(Timestamp, Option<String>), String> {
    let unreadable =
        |error: &dyn std::fmt::Display| format!("cannot be read ({error}); issue it again");
    let parsed = ParsedCertificate::try_from(&chain[0]).map_err(|error| unreadable(&error))?;
    let fields = x509_cert::Certificate::from_der(&chain[0]).map_err(|error| unreadable(&error))?;
    let expires = check_dates(&fields)?;
    let is_for = |address: &str| {
        let name =
            server_name(address).ok_or(format!("cannot be for {address}; fix that address"))?;
        verify_server_name(&parsed, &name)
            .map_err(|error| format!("is not for {address} ({error}); issue one with that name"))
    };
    let algorithms = provider.signature_verification_algorithms.all;
    let (rest, now) = (&chain[1..], UnixTime::now());
    let trusted = verify_server_cert_signed_by_trust_anchor(&parsed, roots, rest, now, algorithms)
        .map_err(|error| {
            format!(
                "does not lead to a trusted authority ({error}); name its authority in \
                 tls_ca_file, put any intermediates after it, and issue it with CA:FALSE"
            )
        });
    if let Some(this_node) = config.own_entry() {
        trusted.and(is_for(&this_node.peer))?;
        return Ok((expires, is_for(&this_node.client).err()));
    }
    // A single node knows neither whom its clients trust nor, mostly, by what name they call it.
    let untrusted = trusted.err().filter(|_| config.tls_ca_file.is_some());
    let listen = config.listen_client;
    let may_match = match listen.ip().is_loopback() {
        true => is_for("localhost").is_ok(),
        false => listen.ip().is_unspecified() || has_host_name(&fields),
    };
    Ok((expires, untrusted.or(is_for(&listen.to_string()).err().filter(|_| !may_match))))
}

fn check_dates(fields: &x509_cert::Certificate) -> Result<Timestamp, String> {
    let validity = fields.tbs_certificate.validity;
    let [starts, expires] = [validity.not_before, validity.not_after].map(|time| {
        Timestamp::from_second(time.to_unix_duration().as_secs() as i64).unwrap_or(Timestamp::MAX)
    });
    match Timestamp::now() {
        now if now > expires => Err(format!("expired at {expires}; renew it")),
        now if now < starts => {
            Err(format!("is not valid before {starts}; check this host's clock"))
        }
        _ => Ok(expires),
    }
}

fn has_host_name(fields: &x509_cert::Certificate) -> bool {
    let names = fields.tbs_certificate.get::<SubjectAltName>().ok().flatten();
    names.is_some_and(|(_, names)| {
        names.0.iter().any(|name| matches!(name, GeneralName::DnsName(_)))
    })
}
