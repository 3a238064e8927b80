//! Asks where a topic's partitions are led, for as long as a producer wants to know.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use crate::client::Error;
use crate::client::connection::Connection;
use crate::client::dialer::{Dialer, LEADER_GET};
use crate::client::members::REFRESH;
use crate::protocol::{KeyHash, Published};

/// It asks no more often than this.
const SPACING: Duration = Duration::from_millis(50);

/// What a router hears from its tasks. A pipeline's events carry its number.
pub(super) enum RouterEvent {
    Routes(Routes),
    Connected(u64),
    Answers(u64, Vec<Result<Published, Box<Error>>>),
    Failed(u64, Error),
}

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
    async fn ask(connection: &mut Connection, topic: &str) -> Option<Self> {
        let command = json!({ "command": "topics routes", "topic": topic }).to_string();
        Self::deserialize(connection.admin(command.as_bytes()).await.ok()?).ok()
    }

    pub fn leader(&self, shard: usize) -> Option<&String> {
        self.leaders.get(shard)?.as_ref()
    }
}

/// Sends the routes whenever they are `wanted`, and now and then besides, to keep up with the
/// members. A single node is not asked: the address that it gives may not lead to it from here.
pub(super) async fn follow(
    dialer: Arc<Dialer>,
    topic: String,
    wanted: Arc<Notify>,
    events: mpsc::UnboundedSender<RouterEvent>,
) {
    let mut kept = None;
    loop {
        let ask = async {
            let known = dialer.members.lock().servers().len();
            let is_due = dialer.members.lock().take_turn();
            (known > 1 || is_due).then_some(())?;
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => dialer.dial().await.ok()?,
            };
            if is_due {
                let answer = timeout(REFRESH, connection.admin(LEADER_GET)).await.ok()?.ok()?;
                dialer.members.lock().learn(&answer);
            }
            if known > 1 {
                let routes =
                    timeout(REFRESH, Routes::ask(&mut connection, &topic)).await.ok()??;
                _ = events.send(RouterEvent::Routes(routes));
            }
            Some(connection).filter(|connection| connection.epoch.is_some())
        };
        kept = ask.await;
        sleep(SPACING).await;
        _ = timeout(5 * REFRESH, wanted.notified()).await;
    }
}
