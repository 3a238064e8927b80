//! TLS for the client, WebSocket and peer listeners, and for calls to peers.

use std::io;

use futures_lite::future::BoxedLocal;
use mortarmq_shards::runtime::{BoxedStream, Tls};
use parking_lot::RwLock;

use super::certificate::{Certificate, server_name};

/// Each handshake uses the certificate of the moment. Connections that are open keep theirs.
pub struct ReplaceableTls(RwLock<Certificate>);

impl ReplaceableTls {
    pub fn new(certificate: Certificate) -> Self {
        Self(certificate.into())
    }

    pub fn replace(&self, certificate: Certificate) {
        *self.0.write() = certificate;
    }

    pub fn expires_unix_s(&self) -> i64 {
        self.0.read().expires.as_second()
    }
}

impl Tls for ReplaceableTls {
    fn connect(&self, address: &str, stream: BoxedStream) -> BoxedLocal<io::Result<BoxedStream>> {
        let (name, connector) = (server_name(address), self.0.read().connector.clone());
        Box::pin(async move {
            let name = name.ok_or_else(|| io::Error::other("its address is no valid host name"))?;
            Ok(Box::new(connector.connect(name, stream).await?) as BoxedStream)
        })
    }

    fn accept(&self, stream: BoxedStream) -> BoxedLocal<io::Result<BoxedStream>> {
        let accepted = self.0.read().acceptor.accept(stream);
        Box::pin(async move { Ok(Box::new(accepted.await?) as BoxedStream) })
    }
}
