//! TLS for the client, WebSocket and peer listeners, and for calls to peers.

use std::io;
use std::path::Path;
use std::sync::Arc;

use futures_lite::future::BoxedLocal;
use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use futures_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use futures_rustls::{TlsAcceptor, TlsConnector};
use mortarmq_shards::runtime::{Stream, Tls};

use crate::config::{Config, text};

const VERSIONS: &str = "ring supports the default versions";

struct Rustls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let pem = text::read(path).map_err(|problem| format!("{key}: {problem}"))?;
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    chain
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| format!("{key}: {} holds no PEM certificate", path.display()))
}

/// Loads the certificate and key, if the configuration names them.
pub fn load(config: &Config) -> Result<Option<Arc<dyn Tls>>, String> {
    let (Some(cert_file), Some(key_file)) = (&config.tls_cert_file, &config.tls_key_file) else {
        return Ok(None);
    };
    let chain = certificates("tls_cert_file", cert_file)?;
    let pem = text::read(key_file).map_err(|problem| format!("tls_key_file: {problem}"))?;
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| {
        format!("tls_key_file: {} holds no unencrypted PEM private key", key_file.display())
    })?;

    #[allow(deprecated, reason = "the other provider adds minutes of C to every build")]
    let provider = Arc::new(futures_rustls::rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &config.tls_ca_file {
        Some(ca_file) => certificates("tls_ca_file", ca_file)?,
        None => {
            chain.iter().cloned().chain(rustls_native_certs::load_native_certs().certs).collect()
        }
    });
    let server =
        ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let server = server.expect(VERSIONS).with_no_client_auth().with_single_cert(chain, key);
    let server = server.map_err(|error| {
        format!("tls_key_file: it does not go with tls_cert_file ({error}); use a matching pair")
    })?;
    let client =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let client = client.expect(VERSIONS).with_root_certificates(roots).with_no_client_auth();
    Ok(Some(Arc::new(Rustls {
        acceptor: Arc::new(server).into(),
        connector: Arc::new(client).into(),
    })))
}

impl Tls for Rustls {
    fn connect(&self, address: &str, stream: Stream) -> BoxedLocal<io::Result<Stream>> {
        let host =
            address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let (name, connector) = (ServerName::try_from(host.to_owned()), self.connector.clone());
        Box::pin(async move {
            Ok(Box::new(connector.connect(name.map_err(io::Error::other)?, stream).await?)
                as Stream)
        })
    }

    fn accept(&self, stream: Stream) -> BoxedLocal<io::Result<Stream>> {
        let accepted = self.acceptor.accept(stream);
        Box::pin(async move { Ok(Box::new(accepted.await?) as Stream) })
    }
}
