//! Requests about who owns a group.

use serde::{Deserialize, Serialize};

use crate::partition::deliver::Start;

/// A change of a group's owner.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OwnerRequest {
    /// Gives a topic's group to the principal that asks, unless it has an owner. Answered with
    /// [`crate::catalog::AdminAnswer::Done`].
    Claim(String, String),
    /// The same for a Kafka group, which need have no topic yet.
    ClaimKafka(String),
    /// Gives a topic's group to a principal, or to whoever uses it next. Answered likewise.
    Set(String, String, Option<String>),
    /// Creates a topic's group unless it exists, and names any owner in the same edit, so that
    /// nobody else can take it first. Answered with [`crate::catalog::AdminAnswer::Group`].
    Create {
        topic: String,
        group: String,
        /// Where it starts, or `None` for a Kafka group, whose clients decide that.
        start: Option<Start>,
        owner: Option<String>,
    },
    /// Frees the name of a Kafka group that has no members and no offsets. Answered with
    /// [`crate::catalog::AdminAnswer::Done`].
    Release(String),
}
