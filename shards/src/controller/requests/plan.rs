//! What is to be done for a request, and what the planners of all kinds of request share.

use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::catalog::{AdminAnswer, Edit};
use crate::cluster::{Order, ScaleChange};
use crate::groups::Applicant;
use crate::model::{Policy, Route, ShardId, TopicId};
use crate::partition::deliver::Properties;

/// Commit the edits, if there are any; wait for the shards; and then go on.
#[derive(Debug)]
pub struct Plan {
    /// The topic that the request is about, if it is about one.
    pub topic: Option<TopicId>,
    /// These have to apply their commands first.
    pub shards: Vec<ShardId>,
    pub edits: Vec<Edit>,
    pub then: Then,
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
    Transfer(Option<u64>),
    ClusterStatus,
    /// With whether the member's address has been probed.
    Order(u64, Order, bool),
    Configure(ScaleChange),
}

impl Then {
    pub const DONE: Self = Self::Answer(AdminAnswer::Done);
}

impl Plan {
    /// A plan that waits for a topic's shards.
    pub fn on(route: &Route, edits: impl IntoIterator<Item = Edit>, then: Then) -> Self {
        let edits = Vec::from_iter(edits);
        Self { topic: Some(route.topic), shards: route.distinct_shards(), edits, then }
    }

    /// The same, answered with the topic's route.
    pub fn for_topic(route: &Route, edits: Vec<Edit>, existed: bool) -> Self {
        Self::on(route, edits, Then::Answer(AdminAnswer::Topic { route: route.clone(), existed }))
    }

    pub fn without_shards(edit: Option<Edit>, then: Then) -> Self {
        Self { topic: None, shards: Vec::new(), edits: Vec::from_iter(edit), then }
    }

    /// Whether its answer promises that the next request, on any node, finds the catalog as it is
    /// now. Joining a group that exists does not, nor does a request about the nodes.
    pub fn promises_catalog(&self) -> bool {
        match self.then {
            Then::Answer(_) | Then::Count | Then::Moved | Then::Purged => true,
            Then::Join(_) => !self.edits.is_empty(),
            Then::Transfer(_) | Then::ClusterStatus | Then::Order(..) | Then::Configure(_) => false,
        }
    }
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
