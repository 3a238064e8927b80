//! The requests that the controller answers. Names in them are already validated.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::settings::{LimitsChange, TopicLimits};
use crate::cluster::{BackupRequest, ClusterStatus, Order, ScaleChange};
use crate::model::names::DLQ_SUFFIX;
use crate::model::{GroupId, MemberId, Principal, Route, TopicId};
use crate::partition::deliver::{GroupRules, RulesChange, Seek, Start, Window};
use crate::partition::publish::{KeyEvent, Keys};
use crate::partition::retain::DefaultAge;
use crate::queues::QueueRequest;
use crate::reports::{Filter, Report};

/// A request about topics, groups or the node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AdminRequest {
    /// Create a topic unless it exists. Answered with [`AdminAnswer::Topic`].
    Declare {
        name: String,
        /// Its partitions, or 0 for the default or whatever it has.
        partitions: u16,
    },
    /// Wait until a topic's shards have applied their commands. Answered with [`AdminAnswer::Done`].
    AwaitShards(TopicId),
    /// Delete a topic with its groups, and its dead-letter topic unless that stands alone. Answered
    /// with [`AdminAnswer::Topic`].
    DeleteTopic(String),
    /// Remove every message of a topic. Answered with [`AdminAnswer::Purged`].
    Purge(String),
    /// Drop a topic's messages that wait for their first reader. Answered with
    /// [`AdminAnswer::Count`].
    PurgeUnread(String),
    /// Join a group, creating it if need be. Answered with [`AdminAnswer::Joined`].
    Join {
        group: String,
        /// The id that clients use for the topic.
        topic: u16,
        /// Where a new group starts.
        start: Start,
        /// The client's address, for reports.
        address: String,
        /// The member's window, for reports.
        window: Window,
        /// Whether the group is shared, if it is new.
        shared: bool,
    },
    /// Delete a group. Answered with [`AdminAnswer::Done`].
    DeleteGroup {
        topic: String,
        group: String,
    },
    /// Change a topic's limits. Answered with [`AdminAnswer::Limits`].
    ConfigureTopic(String, LimitsChange),
    /// Give up a topic's damaged messages. Answered with [`AdminAnswer::Count`].
    Salvage(String),
    /// Change the rules of a topic's group. Answered with [`AdminAnswer::Rules`].
    ConfigureGroup(String, String, RulesChange),
    /// Move a topic's group. Answered with [`AdminAnswer::Moved`].
    Seek(String, String, Seek),
    /// Hand leadership to this node, or to any. Answered with [`AdminAnswer::Leader`].
    Transfer(Option<u64>),
    /// Describe the members. Answered with [`AdminAnswer::Cluster`].
    ClusterStatus,
    /// Change a member. Answered with [`AdminAnswer::Cluster`], once the order is on record.
    Order(u64, Order),
    /// An `Order` whose new address has been probed, with nothing wrong found there.
    Probed(u64, Order),
    /// Change how the cluster is laid out. Answered likewise.
    Configure(ScaleChange),
    Queue(QueueRequest),
    Backup(BackupRequest),
    /// Gather figures from the shards. Answered with [`AdminAnswer::Report`].
    Report(Filter),
    /// Adapt the catalog leader's report, if it gave one, to this node. Answered likewise.
    Localize(Filter, Option<Arc<Report>>),
    /// Create a topic with its settings, unless it exists. Answered with [`AdminAnswer::Topic`].
    CreateDefined(Definition, u16),
    /// Record what an event changes about a topic's keys. Answered with [`AdminAnswer::Keys`].
    Keys(TopicId, KeyEvent),
    /// Have a dead-letter topic stand alone, and so outlive its source. Answered with
    /// [`AdminAnswer::Done`].
    KeepDlq(TopicId),
    /// Change a topic's settings. Answered with [`AdminAnswer::Done`].
    Redefine(Definition),
    /// Answer or refuse as [`AdminRequest::Redefine`] would, and change nothing.
    TryRedefine(Definition),
    /// Give the coordinators' slots their shards, unless they have them. Answered with
    /// [`AdminAnswer::Done`].
    PlaceSlots,
    /// Make a topic's Kafka group, unless it exists. Answered with [`AdminAnswer::Done`].
    Enrol(TopicId, String),
    Owner(OwnerRequest),
    /// Carry out a request if this principal may use its group. See [`AdminRequest::by`].
    By(Arc<Principal>, Box<AdminRequest>),
}

/// A change of a group's owner. All but `Create` are answered with [`AdminAnswer::Done`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OwnerRequest {
    /// Gives a topic's group to the principal that asks, unless it has an owner.
    Claim(String, String),
    /// The same for a Kafka group, which need have no topic yet.
    ClaimKafka(String),
    /// Gives a topic's group to a principal, or to whoever uses it next.
    Set(String, String, Option<String>),
    /// Creates a topic's group unless it exists, and names any owner in the same edit, so that
    /// nobody else can take it first. Answered with [`AdminAnswer::Group`].
    Create {
        topic: String,
        group: String,
        /// Where it starts, or `None` for a Kafka group, whose clients decide that.
        start: Option<Start>,
        owner: Option<String>,
    },
    /// Frees the name of a Kafka group that has no members and no offsets.
    Release(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum AdminAnswer {
    Done,
    /// The request took effect on this many messages.
    Count(u64),
    Topic {
        route: Route,
        existed: bool,
    },
    Group {
        existed: bool,
    },
    /// This node leads now.
    Leader(u64),
    Joined(Joined),
    /// What is known of the topic's keys, after the request's event.
    Keys {
        keys: Keys,
        /// Whether it was this request that made native and Kafka writers disagree on where keys
        /// go.
        begin_to_disagree: bool,
    },
    /// The topic's limits now.
    Limits(TopicLimits),
    /// The group's rules now, with none left unset.
    Rules(GroupRules),
    /// How many messages come again, and how many were skipped.
    Moved(u64, u64),
    /// How many messages count as dropped, and how many scheduled ones are gone besides.
    Purged(u64, u64),
    Report(Arc<Report>),
    Cluster(ClusterStatus),
    /// The id of a pinned snapshot, and its encoded length.
    PinnedSnapshot(u64, usize),
    /// Some of a backup, in pieces.
    Bytes(Vec<Bytes>),
}

/// A topic's settings, as a Kafka client gives them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub limits: LimitsChange,
    /// The properties to set, or to remove.
    pub properties: Vec<(String, Option<String>)>,
}

impl Definition {
    /// The definition of a topic for which a client gives no settings.
    pub fn usual(name: String) -> Self {
        let default_age = (!name.ends_with(DLQ_SUFFIX)).then_some(DefaultAge::Limit);
        let limits = LimitsChange { default_age, ..LimitsChange::default() };
        Self { name, limits, properties: Vec::new() }
    }
}

/// A new member.
#[derive(Clone, Debug, Serialize, Deserialize, Default)]
pub struct Joined {
    pub member: MemberId,
    pub group: GroupId,
    /// The id that clients see for the group.
    pub group_wire_id: u16,
    pub route: Route,
    /// Rises with each join and leave.
    pub membership_epoch: u32,
    /// Rises with each change that moves a partition.
    pub assignment_epoch: u32,
}

/// A member, as its node reports it to a new leader of the catalog.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    /// With the latest epochs that the member has been told.
    pub joined: Joined,
    pub group_name: String,
    pub address: String,
    pub window: Window,
    pub principal: Option<Arc<Principal>>,
    /// The numbers of its partitions, each with its ownership epoch.
    pub owned: BTreeMap<u16, u64>,
}

impl AdminRequest {
    /// A hand-over to this node id changes nothing, and is answered with the leader's id.
    pub(crate) const WHOEVER_LEADS: u64 = u64::MAX;

    /// The request as a client makes it. If it concerns a group, the controller has to know who
    /// asks.
    pub fn by(self, principal: &Arc<Principal>) -> Self {
        let concerns_group = matches!(
            self,
            Self::Join { .. }
                | Self::DeleteGroup { .. }
                | Self::ConfigureGroup(..)
                | Self::Seek(..)
                | Self::Enrol(..)
                | Self::Owner(_)
        );
        match concerns_group && !principal.is_anonymous() {
            true => Self::By(principal.clone(), self.into()),
            false => self,
        }
    }

    /// The request itself, whoever makes it.
    pub(crate) fn bare(&self) -> &Self {
        if let Self::By(_, request) = self { request } else { self }
    }
}
