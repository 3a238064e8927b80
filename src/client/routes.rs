//! Asks where a topic's partitions are led, for as long as a producer wants to know.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::dialer::{Dialer, LEADER_GET};
use super::lock::lock;
use super::members::REFRESH;
use super::pipeline::Event;
use super::{Error, ErrorCode};
use crate::protocol::KeyHash;

/// It asks no more often than this.
const SPACING: Duration = Duration::from_millis(50);

/// The answer to `topics routes`.
#[derive(Deserialize)]
pub(super) struct Routes {
    /// By partition.
    pub shards: Vec<u16>,
    /// By shard.
    leaders: Vec<Option<String>>,
    /// `None` while it is not known, or later keys can still change it.
    pub key_hash: Option<KeyHash>,
}

impl Routes {
    pub async fn ask(connection: &mut Connection, topic: &str) -> Result<Self, Error> {
        let command = json!({ "command": "topics routes", "topic": topic }).to_string();
        match connection.admin(command.as_bytes()).await {
            Ok(answer) => Self::deserialize(answer).map_err(|_| Error::unexpected()),
            // The node answers from its own catalog, which can be a moment behind.
            Err(error) if error.code() == Some(ErrorCode::UNKNOWN_TOPIC) => {
                Err(error.unless_stale(None))
            }
            Err(error) => Err(error),
        }
    }

    pub fn leader(&self, shard: usize) -> Option<&String> {
        self.leaders.get(shard)?.as_ref()
    }
}

/// Sends the routes whenever they are `wanted`, and now and then besides, to keep up with the
/// members.
pub(super) async fn follow(
    dialer: Arc<Dialer>,
    topic: String,
    wanted: Arc<Notify>,
    events: mpsc::UnboundedSender<Event>,
) {
    let mut kept = None;
    loop {
        sleep(SPACING).await;
        _ = timeout(5 * REFRESH, wanted.notified()).await;
        let Ok(mut connection) = (match kept.take() {
            Some(connection) => Ok(connection),
            None => dialer.dial().await,
        }) else {
            continue;
        };
        let ask = async {
            if lock(&dialer.members).take_turn(REFRESH) {
                let answer = connection.admin(LEADER_GET).await?;
                lock(&dialer.members).learn(&answer);
            }
            Routes::ask(&mut connection, &topic).await
        };
        if let Ok(Ok(routes)) = timeout(REFRESH, ask).await {
            _ = events.send(Event::Routes(routes));
            kept = Some(connection).filter(|connection| connection.epoch.is_some());
        }
    }
}
