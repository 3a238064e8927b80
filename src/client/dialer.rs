//! Finds the node to talk to, and notices when another has taken over.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Connection, Duplex};
use super::{ClientOptions, Error, lock};
use crate::protocol::{
    Connect, ConnectOptions, ErrorCode, MAX_TOKEN_BYTES, Op, Refusal, Request, VERSION,
};

pub(super) const LEADER_GET: &[u8] = br#"{"command":"leader get"}"#;
const DIAL: Duration = Duration::from_secs(3);
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(50);
/// After this much silence the other nodes are asked whether there is a new leader.
pub(super) const SUSPICION: Duration = Duration::from_millis(400);
/// After this much, the connection is given up whatever they say.
pub(super) const SILENCE: Duration = Duration::from_secs(15);

pub(super) struct Dialer {
    pub options: ClientOptions,
    /// Where the leader was last said to be.
    hint: Mutex<Option<String>>,
    #[cfg(feature = "tls")]
    tls: Option<tokio_rustls::TlsConnector>,
}

/// Paces the retries of one thing, and says when to give up.
pub(super) struct Retry {
    limit: Duration,
    failing: Option<(Instant, Duration)>,
}

impl Retry {
    pub fn succeeded(&mut self) {
        self.failing = None;
    }

    /// Waits for the next try, or gives the error back.
    pub async fn after(&mut self, error: Error) -> Result<(), Error> {
        let (since, pause) = self.failing.get_or_insert((Instant::now(), Duration::from_millis(5)));
        if !error.is_passing() || since.elapsed() >= self.limit {
            self.failing = None;
            return Err(error);
        }
        sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        *pause = (*pause * 2).min(Duration::from_millis(200));
        Ok(())
    }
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
            hint: Mutex::new(None),
            options,
        }))
    }

    pub fn retry(&self) -> Retry {
        Retry { limit: self.options.retry_for, failing: None }
    }

    /// Remembers where a refusal says that the leader is.
    pub fn learn(&self, error: &Error) {
        if let Error::Refused { code, message } = error
            && let Some(leader) = (Refusal { code: *code, request_op: Op::Err, message }).leader()
        {
            *lock(&self.hint) = Some(leader.to_owned());
        }
    }

    /// Connects to the first node that knows of a leader, or else to any that answers.
    pub async fn dial(self: &Arc<Self>) -> Result<Connection, Error> {
        let hint = lock(&self.hint).clone();
        let others =
            self.options.servers.iter().filter(|server| Some(*server) != hint.as_ref()).cloned();
        let mut addresses =
            hint.clone().into_iter().chain(others).collect::<Vec<_>>().into_iter().peekable();
        let (mut tries, mut best) =
            (JoinSet::new(), Err(Error::Unreachable("no server is given".to_owned())));
        loop {
            if let Some(address) = addresses.next() {
                let dialer = self.clone();
                tries.spawn(async move { dialer.open(address).await });
            }
            // A node with no leader is only worth a short wait for a better one.
            let patience = if addresses.peek().is_some() {
                STAGGER
            } else if best.is_ok() {
                SUSPICION
            } else {
                2 * DIAL
            };
            match timeout(patience, tries.join_next()).await {
                Ok(Some(Ok(Ok(connection)))) if connection.epoch.is_some() => {
                    return Ok(connection);
                }
                Ok(Some(Ok(outcome)))
                    if best.as_ref().is_err_and(|error| outcome.is_ok() || error.is_passing()) =>
                {
                    best = outcome
                }
                Ok(None) | Err(_) if addresses.peek().is_none() => return best,
                _ => {}
            }
        }
    }

    async fn open(&self, address: String) -> Result<Connection, Error> {
        let unreachable = |why: &dyn std::fmt::Display| {
            Error::Unreachable(format!(
                "cannot reach {address}: {why}; check that a broker runs there"
            ))
        };
        let opened = timeout(DIAL, async {
            let socket = TcpStream::connect(&address).await.map_err(|error| unreachable(&error))?;
            socket.set_nodelay(true).map_err(|error| unreachable(&error))?;
            let mut connection =
                Connection::new(address.clone(), self.secure(&address, socket).await?);
            let options = ConnectOptions::NONE.extended(true);
            let connect =
                Request::Connect(Connect { version: VERSION, token: &self.options.token, options });
            connection.call(connect, |_| Some(())).await?;
            connection.epoch = epoch_of(&connection.admin(LEADER_GET).await?);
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

    /// Starts looking for a node that follows a later leader than `epoch`.
    pub fn scout(self: &Arc<Self>, epoch: Option<u64>) -> Scout {
        let mut tasks = JoinSet::new();
        for address in self.options.servers.clone() {
            let dialer = self.clone();
            tasks.spawn(async move {
                while !timeout(SUSPICION, dialer.open(address.clone()))
                    .await
                    .is_ok_and(|found| found.is_ok_and(|found| found.epoch > epoch))
                {
                    sleep(SUSPICION / 4).await;
                }
                *lock(&dialer.hint) = Some(address);
            });
        }
        Scout(tasks)
    }
}

/// A search for a later leader, which ends when this is dropped.
pub(super) struct Scout(JoinSet<()>);

/// Tells a node that is slow from one that has been replaced.
pub(super) struct Watchdog {
    dialer: Arc<Dialer>,
    heard: Instant,
    scout: Option<Scout>,
}

impl Watchdog {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, heard: Instant::now(), scout: None }
    }

    /// The node has answered, or owes no answer.
    pub fn reset(&mut self) {
        (self.heard, self.scout) = (Instant::now(), None);
    }

    /// Whether it barked because there is a later leader, rather than because time ran out.
    pub fn found_leader(&self) -> bool {
        self.heard.elapsed() < SILENCE
    }

    /// Returns once the connection should be given up. Dropping it loses nothing.
    pub async fn bark(&mut self, epoch: Option<u64>) -> Error {
        tokio::time::sleep_until(self.heard + SUSPICION).await;
        let Scout(tasks) = self.scout.get_or_insert_with(|| self.dialer.scout(epoch));
        let replaced =
            tokio::time::timeout_at(self.heard + SILENCE, tasks.join_next()).await.is_ok();
        Error::Unreachable(
            if replaced { "another node has taken over" } else { "the broker stopped answering" }
                .to_owned(),
        )
    }
}

/// The epoch in an answer to `leader get`, if it names a leader.
pub(super) fn epoch_of(answer: &serde_json::Value) -> Option<u64> {
    answer["leader_id"].as_u64().and(answer["leader_epoch"].as_u64())
}
