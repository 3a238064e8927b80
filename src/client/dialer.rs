//! Finds the node to talk to.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Connection, Duplex};
use super::error::Error;
use super::lock::lock;
use super::members::Members;
use super::options::ClientOptions;
use super::redirect::Redirect;
use super::retry::Retry;
use super::socket;
use crate::protocol::{Connect, ConnectOptions, ErrorCode, MAX_TOKEN_BYTES, Request, VERSION};

pub(super) const LEADER_GET: &[u8] = br#"{"command":"leader get"}"#;
/// After this much silence the other nodes are asked whether there is a new leader.
pub(super) const SUSPICION: Duration = Duration::from_millis(400);
const DIAL: Duration = Duration::from_secs(3);
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(50);

pub(super) struct Dialer {
    pub options: ClientOptions,
    redirect: Arc<Mutex<Redirect>>,
    pub members: Mutex<Members>,
    #[cfg(feature = "tls")]
    tls: Option<tokio_rustls::TlsConnector>,
}

impl Dialer {
    pub fn new(options: ClientOptions) -> Result<Arc<Self>, Error> {
        if options.token.len() > MAX_TOKEN_BYTES {
            return Err(Error::refused(
                ErrorCode::AUTH_FAILED,
                "the token is over 4 KiB; check it",
            ));
        }
        Ok(Arc::new(Self {
            #[cfg(feature = "tls")]
            tls: options.tls.as_ref().map(|ca| super::tls::connector(ca.as_deref())).transpose()?,
            redirect: Arc::default(),
            members: Mutex::default(),
            options,
        }))
    }

    pub fn retry(&self) -> Retry {
        Retry::new(self.options.retry_for, self.redirect.clone())
    }

    /// Remembers the leader's address, if the error names one.
    pub fn learn(&self, error: &Error) {
        if let Some(leader) = error.leader() {
            lock(&self.redirect).point_to(leader);
        }
    }

    /// Those that it was given, and then the other members.
    pub fn servers(&self) -> Vec<String> {
        let (given, members) = (&self.options.servers, lock(&self.members));
        given
            .iter()
            .chain(members.servers().iter().filter(|server| !given.contains(server)))
            .cloned()
            .collect()
    }

    /// Connects to the first node that knows of a leader, or else to any that answers.
    pub async fn dial(self: &Arc<Self>) -> Result<Connection, Error> {
        let hint = lock(&self.redirect).address().map(str::to_owned);
        let mut head_start = lock(&self.redirect).head_start();
        let others = self.servers().into_iter().filter(|server| Some(server) != hint.as_ref());
        let mut addresses =
            hint.clone().into_iter().chain(others).collect::<Vec<_>>().into_iter().peekable();
        let (mut tries, mut best) =
            (JoinSet::new(), Err(Error::Unreachable("no server is given".to_owned())));
        loop {
            if let Some(address) = addresses.next() {
                let dialer = self.clone();
                let is_leader = Some(&address) == hint.as_ref();
                tries.spawn(async move {
                    match is_leader {
                        true => Some(dialer.open_leader(address).await),
                        false if dialer.options.servers.contains(&address) => {
                            Some(dialer.open(address).await)
                        }
                        // Behind a load balancer, the members may be out of reach.
                        false => timeout(SUSPICION, dialer.open(address))
                            .await
                            .ok()
                            .filter(Result::is_ok),
                    }
                });
            }
            // A node with no leader is only worth a short wait for a better one.
            let patience = if addresses.peek().is_some() {
                STAGGER.max(std::mem::take(&mut head_start))
            } else if best.is_ok() {
                SUSPICION
            } else {
                2 * DIAL
            };
            match timeout(patience, tries.join_next()).await {
                Ok(Some(Ok(Some(Ok(connection))))) if connection.epoch.is_some() => {
                    return Ok(connection);
                }
                Ok(Some(Ok(Some(outcome))))
                    if best
                        .as_ref()
                        .is_err_and(|error| outcome.is_ok() || error.is_transient()) =>
                {
                    best = outcome
                }
                Ok(None) | Err(_) if addresses.peek().is_none() => return best,
                _ => {}
            }
        }
    }

    /// Goes on even if another node answers first, so that it is known why the leader did not.
    async fn open_leader(self: Arc<Self>, address: String) -> Result<Connection, Error> {
        let call = tokio::spawn(async move {
            let started = Instant::now();
            let opened = self.open(address.clone()).await;
            let outcome = opened.as_ref().map(|_| started.elapsed()).map_err(Error::clone);
            lock(&self.redirect).record(&address, outcome);
            opened
        });
        call.await.unwrap_or_else(|_| Err(Error::runtime_gone()))
    }

    pub async fn open(&self, address: String) -> Result<Connection, Error> {
        let unreachable = |why: &dyn std::fmt::Display| {
            Error::Unreachable(format!(
                "cannot reach {address}: {why}; check that a broker runs there"
            ))
        };
        let opened = timeout(DIAL, async {
            let socket = socket::connect(&address).await.map_err(|error| unreachable(&error))?;
            socket.set_nodelay(true).map_err(|error| unreachable(&error))?;
            let mut connection =
                Connection::new(address.clone(), self.secure(&address, socket).await?);
            let options = ConnectOptions::NONE.extended(true);
            let connect =
                Request::Connect(Connect { version: VERSION, token: &self.options.token, options });
            connection.call(connect, |_| Some(())).await?;
            let answer = connection.admin(LEADER_GET).await?;
            let mut members = lock(&self.members);
            let is_learnt =
                members.servers().contains(&address) && !self.options.servers.contains(&address);
            if is_learnt && !members.is_from_member(&answer) {
                return Err(unreachable(&"it is no longer a member"));
            }
            members.learn(&answer);
            connection.epoch = epoch_of(&answer);
            Ok(connection)
        });
        opened.await.unwrap_or_else(|_| Err(unreachable(&"it does not answer")))
    }

    #[cfg_attr(not(feature = "tls"), allow(unused_variables))]
    async fn secure(&self, address: &str, socket: TcpStream) -> Result<Box<dyn Duplex>, Error> {
        #[cfg(feature = "tls")]
        if let Some(connector) = &self.tls {
            return super::tls::connect(connector, address, socket).await;
        }
        Ok(Box::new(socket))
    }

    /// Returns once the node at `address` follows a later leader than `epoch`, and prefers it.
    pub async fn await_leader(&self, address: String, epoch: Option<u64>) {
        while self.watch(&address, epoch).await.is_none() {
            sleep(SUSPICION / 4).await;
        }
        lock(&self.redirect).point_to(&address);
    }

    /// As [`Dialer::await_leader`], over one connection. Returns `None` if that fails first.
    async fn watch(&self, address: &str, epoch: Option<u64>) -> Option<()> {
        let mut connection = timeout(SUSPICION, self.open(address.to_owned())).await.ok()?.ok()?;
        while connection.epoch <= epoch {
            sleep(SUSPICION / 8).await;
            let answer = timeout(SUSPICION, connection.admin(LEADER_GET)).await.ok()?.ok()?;
            connection.epoch = epoch_of(&answer);
        }
        Some(())
    }
}

/// The epoch in an answer to `leader get`, if it names a leader.
pub(super) fn epoch_of(answer: &serde_json::Value) -> Option<u64> {
    answer["leader_id"].as_u64().and(answer["leader_epoch"].as_u64())
}
