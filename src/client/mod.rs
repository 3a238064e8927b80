//! A client that pipelines, publishes idempotently, and rides out restarts and failovers.
//!
//! Each [`Producer`] and [`Consumer`] has a connection and a task of its own. In a spread cluster a
//! producer has a connection to each leader that it writes to.

mod acks;
mod connection;
mod consumer;
mod consumer_state;
mod delivery;
mod dialer;
mod error;
mod members;
mod options;
mod producer;
mod receiver;
mod retry;
mod router;
mod socket;
#[cfg(feature = "tls")]
mod tls;
mod topic;
mod watchdog;

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use self::connection::{Connection, json_of};
pub use self::consumer::Consumer;
pub use self::delivery::Delivery;
use self::dialer::{Dialer, SUSPICION};
pub use self::error::Error;
pub use self::options::{ClientOptions, ConsumerOptions};
pub use self::producer::{Message, PendingReceipt, Producer, Receipt};
use self::retry::Retry;
pub use self::topic::Topic;
use self::topic::{declared, lookup};
use self::watchdog::{SILENCE, watched_call};
use crate::protocol::{
    DLQ_SUFFIX, Declare, DeclareOptions, NameError, Reply, Request, validate_existing,
    validate_group,
};
pub use crate::protocol::{ErrorCode, Headers, HeadersBuf, Start};

/// A handle to a broker or a cluster. Clones share it.
#[derive(Clone, derive_more::Debug)]
#[debug("Client({:?})", dialer.options)]
pub struct Client {
    dialer: Arc<Dialer>,
    /// A connection for the next call, and when it was last used.
    idle: Arc<Mutex<Option<(Connection, Instant)>>>,
}

impl Client {
    /// Connects to `HOST:PORT`, or to one of several with commas between them. It fails at once if
    /// none answers; later calls retry.
    pub async fn connect(servers: &str) -> Result<Self, Error> {
        Self::connect_with(ClientOptions::new(servers)).await
    }

    /// As [`Client::connect`], with a token, TLS or other options.
    pub async fn connect_with(options: ClientOptions) -> Result<Self, Error> {
        let dialer = Dialer::new(options)?;
        let started = Instant::now();
        let connection = match dialer.dial().await {
            // A load balancer cuts the connections to a node that it has just marked down, and
            // sends the next one elsewhere.
            Err(Error::Unreachable(_)) if started.elapsed() < SUSPICION => dialer.dial().await,
            dialled => dialled,
        }?;
        Ok(Self { dialer, idle: Arc::new(Mutex::new(Some((connection, Instant::now())))) })
    }

    /// Creates a topic unless it exists. 0 partitions means the broker's default, or any count.
    pub async fn declare(&self, topic: &str, partitions: u16) -> Result<Topic, Error> {
        let topic = checked(validate_existing(topic.as_bytes()))?.as_bytes();
        let declare = Declare { topic, partitions, options: DeclareOptions::NONE };
        self.call(Request::Declare(declare), true, declared).await
    }

    /// Finds a topic, or its dead-letter topic `NAME.dlq`.
    pub async fn lookup(&self, topic: &str) -> Result<Topic, Error> {
        self.call(lookup(checked(validate_existing(topic.as_bytes()))?), true, declared).await
    }

    /// Runs an ADMIN command, such as `{"command": "topics purge", "topic": "orders"}`, at most
    /// once.
    pub async fn admin(&self, command: &Value) -> Result<Value, Error> {
        self.call(Request::Admin(command.to_string().as_bytes()), false, json_of).await
    }

    /// As [`Client::admin`], but retries through failovers. Use it only for a command that is safe
    /// to repeat.
    pub async fn admin_retrying(&self, command: &Value) -> Result<Value, Error> {
        self.call(Request::Admin(command.to_string().as_bytes()), true, json_of).await
    }

    /// As [`Client::admin_retrying`], for the steps of a backup, which answer with bare bytes.
    #[doc(hidden)]
    pub async fn admin_bytes(&self, command: &Value) -> Result<Vec<u8>, Error> {
        let bytes = |reply: Reply<'_>| {
            if let Reply::Admin(bytes) = reply { Some(bytes.to_vec()) } else { None }
        };
        self.call(Request::Admin(command.to_string().as_bytes()), true, bytes).await
    }

    /// Starts publishing to a topic that exists.
    pub async fn producer(&self, topic: &str) -> Result<Producer, Error> {
        // Declaring creates no dead-letter topic, and fails for one that only the broker writes.
        let found = if topic.ends_with(DLQ_SUFFIX) {
            self.declare(topic, 0).await
        } else {
            self.lookup(topic).await
        };
        router::start(self.dialer.clone(), topic.to_owned(), found?)
    }

    /// Joins a group of a topic or a dead-letter topic, creating the group if need be.
    pub async fn consumer(
        &self,
        topic: &str,
        group: &str,
        options: ConsumerOptions,
    ) -> Result<Consumer, Error> {
        let topic = checked(validate_existing(topic.as_bytes()))?;
        let group = checked(validate_group(group.as_bytes()))?;
        receiver::start(self.dialer.clone(), topic, group, options).await
    }

    async fn call<T>(
        &self,
        request: Request<'_>,
        repeatable: bool,
        take: fn(Reply<'_>) -> Option<T>,
    ) -> Result<T, Error> {
        let mut retry = Retry::new(self.dialer.options.retry_for);
        loop {
            let mut connection = match self.connection().await {
                Ok(connection) => connection,
                Err(error) => {
                    retry.after(error).await?;
                    continue;
                }
            };
            match watched_call(&self.dialer, &mut connection, request, repeatable, take).await {
                Err(error) if repeatable && error.is_transient() => retry.after(error).await?,
                outcome => {
                    let ends = |error: &Error| {
                        error.is_transient() || error.code().is_none_or(|code| code.closes())
                    };
                    // The next call should look for a node that has a leader.
                    if connection.epoch.is_some() && !outcome.as_ref().is_err_and(ends) {
                        *self.idle.lock() = Some((connection, Instant::now()));
                    }
                    return outcome;
                }
            }
        }
    }

    /// The broker closes a silent connection, so one that has long been idle is not used again.
    async fn connection(&self) -> Result<Connection, Error> {
        let idle = self.idle.lock().take();
        match idle {
            Some((connection, used)) if used.elapsed() < 2 * SILENCE => Ok(connection),
            _ => self.dialer.dial().await,
        }
    }
}

fn checked(name: Result<&str, NameError>) -> Result<&str, Error> {
    name.map_err(|error| Error::refused(ErrorCode::INVALID_TOPIC, error))
}
