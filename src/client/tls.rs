//! TLS towards a broker.

use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::connection::BrokerStream;
use super::error::Error;

pub(super) fn connector(ca_pem: Option<&[u8]>) -> Result<TlsConnector, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_pem {
        Some(pem) => CertificateDer::pem_slice_iter(pem).flatten().collect(),
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(Error::Protocol(
            "there is no certificate authority to trust; give one in PEM".to_owned(),
        ));
    }
    // Naming the provider keeps this working in a program that links another as well.
    #[allow(deprecated, reason = "the other provider adds minutes of C to every build")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let config = builder
        .map_err(|error| Error::Protocol(error.to_string()))?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

pub(super) async fn connect(
    connector: &TlsConnector,
    address: &str,
    socket: TcpStream,
) -> Result<Box<dyn BrokerStream>, Error> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let name = ServerName::try_from(host.to_owned())
        .map_err(|error| Error::Protocol(format!("{address}: {error}")))?;
    match connector.connect(name, socket).await {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            let fix = match error.to_string().contains("CaUsedAsEndEntity") {
                true => {
                    "its certificate is an authority's; make one with basicConstraints=CA:FALSE"
                }
                false => {
                    "check that it serves TLS, with a certificate for that name from a trusted \
                     authority"
                }
            };
            Err(Error::Protocol(format!("TLS to {address} failed: {error}; {fix}")))
        }
        Err(error) => Err(Error::Unreachable(format!("TLS to {address} failed: {error}"))),
    }
}
