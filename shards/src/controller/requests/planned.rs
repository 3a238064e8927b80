//! What is to be done for a request, and what the planners of all kinds of request share.

use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::catalog::{AdminAnswer, Edit};
use crate::cluster::{Order, ScaleChange};
use crate::groups::Applicant;
use crate::model::{Policy, Route};
use crate::partition::deliver::Properties;
use crate::reports::Filter;

#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Plan {
    Answer(AdminAnswer),
    /// Commit the edit, if there is one; wait for the topic's shards; and then go on.
    Shards(Route, Option<Edit>, Then),
    Report(Filter),
    Transfer(Option<u64>),
    ClusterStatus,
    /// With whether the member's address has been probed.
    Order(u64, Order, bool),
    Configure(ScaleChange),
}

/// What follows once the shards have applied their commands.
#[derive(Debug)]
pub enum Then {
    Answer(AdminAnswer),
    /// Answer with the first of the command's counts.
    Count,
    /// These two answer with both.
    Moved,
    Purged,
    Join(Applicant),
}

/// The limits that a new topic starts with.
pub fn first_limits(policy: &Policy) -> TopicLimits {
    let quota = |bytes| TopicLimits {
        max_bytes: Some(bytes),
        when_full: WhenFull::Refuse,
        ..TopicLimits::default()
    };
    policy.topic_max_bytes.map(quota).unwrap_or_default()
}

pub fn change_properties(properties: &mut Properties, changes: &[(String, Option<String>)]) {
    for (name, value) in changes.iter().cloned() {
        match value {
            Some(value) => properties.insert(name, value),
            None => properties.remove(&name),
        };
    }
}
