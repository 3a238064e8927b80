//! How a client connects, and how a consumer subscribes.

use std::time::Duration;

use crate::protocol::Start;

/// Where and how to connect.
#[derive(Clone)]
#[must_use]
pub struct ClientOptions {
    pub(super) servers: Vec<String>,
    pub(super) token: Vec<u8>,
    pub(super) retry_for: Duration,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<Option<Vec<u8>>>,
}

impl ClientOptions {
    /// `servers` is one `HOST:PORT`, or several with commas between them.
    pub fn new(servers: &str) -> Self {
        let servers = servers.split(',').map(str::trim).filter(|server| !server.is_empty());
        Self {
            servers: servers.map(str::to_owned).collect(),
            token: Vec::new(),
            retry_for: Duration::from_secs(30),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    /// The secret to authenticate with.
    pub fn token(self, token: impl Into<Vec<u8>>) -> Self {
        Self { token: token.into(), ..self }
    }

    /// How long to go on retrying through a restart, a failover or a full disk. 30 s by default.
    pub fn retry_for(self, retry_for: Duration) -> Self {
        Self { retry_for, ..self }
    }

    /// Uses TLS, trusting the system's certificate authorities.
    #[cfg(feature = "tls")]
    pub fn tls(self) -> Self {
        Self { tls: Some(None), ..self }
    }

    /// Uses TLS, trusting only the certificates in `pem`.
    #[cfg(feature = "tls")]
    pub fn tls_with_ca(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { tls: Some(Some(pem.into())), ..self }
    }
}

impl std::fmt::Debug for ClientOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClientOptions").field("servers", &self.servers).finish_non_exhaustive()
    }
}

/// How to subscribe.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConsumerOptions {
    pub(super) start: Start,
    pub(super) window: u16,
    pub(super) window_bytes: u32,
    pub(super) shared: bool,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl ConsumerOptions {
    /// A new group starts at the oldest retained message, with the broker's default window.
    pub fn new() -> Self {
        Self { start: Start::Earliest, window: 0, window_bytes: 0, shared: false }
    }

    /// Where the group starts, if it is new.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Whether the group is shared, if it is new: any member then takes the next message.
    pub fn shared(self, shared: bool) -> Self {
        Self { shared, ..self }
    }

    /// The most unsettled messages that the broker sends ahead.
    pub fn window(self, window: u16) -> Self {
        Self { window, ..self }
    }

    /// The same, in bytes of values. By default it is 8 KiB for each message of the window.
    pub fn window_bytes(self, window_bytes: u32) -> Self {
        Self { window_bytes, ..self }
    }
}
