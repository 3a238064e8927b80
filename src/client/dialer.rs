//! Finds the node to talk to.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::connection::{BrokerStream, Connection};
use super::error::Error;
use super::members::KnownMembers;
use super::options::ClientOptions;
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
    pub members: Mutex<KnownMembers>,
    #[cfg(feature = "tls")]
    tls: Option<tokio_rustls::TlsConnector>,
}

impl Dialer {
    pub fn new(options: ClientOptions) -> Result<Arc<Self>, Error> {
        if options.token.len() > MAX_TOKEN_BYTES {
            let message = "the token is over 4 KiB; check it";
            return Err(Error::refused(ErrorCode::AUTH_FAILED, message));
        }
        Ok(Arc::new(Self {
            #[cfg(feature = "tls")]
            tls: options.tls.as_ref().map(|ca| super::tls::connector(ca.as_deref())).transpose()?,
            members: Mutex::default(),
            options,
        }))
    }

    /// Those that it was given, and then the other members.
    pub fn servers(&self) -> Vec<String> {
        let (given, members) = (&self.options.servers, self.members.lock());
        let learnt = members.servers().iter().filter(|server| !given.contains(server));
        given.iter().chain(learnt).cloned().collect()
    }

    /// Connects to the first node that knows of a leader and is not stopping, or else to any that
    /// answers.
    pub async fn dial(self: &Arc<Self>) -> Result<Connection, Error> {
        let (mut untried, mut tries) = (self.servers().into_iter(), JoinSet::new());
        let mut best = Err(Error::Unreachable("no server is given".to_owned()));
        loop {
            if let Some(address) = untried.next() {
                tries.spawn(self.clone().try_server(address));
            }
            let has_tried_all = untried.len() == 0;
            let patience = match (has_tried_all, best.is_ok()) {
                (false, _) => STAGGER,
                // A node with no leader is only worth a short wait for a better one.
                (true, true) => SUSPICION,
                (true, false) => 2 * DIAL,
            };
            let outcome = match timeout(patience, tries.join_next()).await {
                Ok(Some(Ok(Some(outcome)))) => outcome,
                Ok(None) | Err(_) if has_tried_all => return best,
                _ => continue,
            };
            let is_fit =
                |connection: &Connection| connection.epoch.is_some() && !connection.is_stopping;
            if outcome.as_ref().is_ok_and(is_fit) {
                return outcome;
            } else if best.as_ref().is_err_and(|error| outcome.is_ok() || error.is_transient()) {
                best = outcome;
            }
        }
    }

    /// Behind a load balancer the members may be out of reach, so only a server that was given is
    /// waited for, and has its failure reported.
    async fn try_server(self: Arc<Self>, address: String) -> Option<Result<Connection, Error>> {
        match self.options.servers.contains(&address) {
            true => Some(self.open(address).await),
            false => timeout(SUSPICION, self.open(address)).await.ok().filter(Result::is_ok),
        }
    }

    pub async fn open(&self, address: String) -> Result<Connection, Error> {
        let unreachable = |why: &dyn std::fmt::Display| {
            let fix = "check that a broker runs there";
            Error::Unreachable(format!("cannot reach {address}: {why}; {fix}"))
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
            let mut members = self.members.lock();
            let is_learnt =
                members.servers().contains(&address) && !self.options.servers.contains(&address);
            if is_learnt && !members.is_from_member(&answer) {
                return Err(unreachable(&"it is no longer a member"));
            }
            members.learn(&answer);
            connection.learn(&answer);
            Ok(connection)
        });
        opened.await.unwrap_or_else(|_| Err(unreachable(&"it does not answer")))
    }

    #[cfg_attr(not(feature = "tls"), allow(unused_variables))]
    async fn secure(
        &self,
        address: &str,
        socket: TcpStream,
    ) -> Result<Box<dyn BrokerStream>, Error> {
        #[cfg(feature = "tls")]
        if let Some(connector) = &self.tls {
            return super::tls::connect(connector, address, socket).await;
        }
        Ok(Box::new(socket))
    }
}
