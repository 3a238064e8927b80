//! The arguments of the commands that manage topics, groups and the cluster.

use clap::{Args, Subcommand};

use crate::cli::times;
use crate::commands::flags::{ConfigureGroup, ConfigureTopic, CreateGroup, GroupRef};
use crate::commands::grammar::Point;

#[derive(Args)]
pub struct Confirm {
    /// Do not ask first, even on a terminal
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub enum TopicsVerb {
    /// Create a topic and its dead-letter topic
    Create {
        /// The topic
        name: String,
        /// How many it has, which cannot change; by default, the broker's partition_default_count
        #[arg(long)]
        partitions: Option<u32>,
    },
    /// Delete a topic, its dead-letter topic and their groups
    Delete {
        /// The topic
        name: String,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Remove every message, settled ones too; print how many count as dropped
    Purge {
        /// The topic
        name: String,
        /// Give up only the messages that wait for their first reader, since no group starts before them
        #[arg(long)]
        unread: bool,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Set a topic's own limits; `none` removes one
    Configure(ConfigureTopic),
    /// Give up the messages that are known to be damaged, so that consumers go on
    Salvage {
        /// The topic
        name: String,
    },
    /// Show a topic's limits, counts, partitions and groups
    Describe {
        /// The topic
        name: String,
    },
    /// List the topics
    List,
}

#[derive(Subcommand)]
pub enum GroupsVerb {
    /// Create a group, so that it can be configured before its first consumer comes
    Create(CreateGroup),
    /// List the groups
    List {
        /// Only this topic
        #[arg(long)]
        topic: Option<String>,
    },
    /// Show the group's owner, and which member has each partition
    Describe {
        /// The consumer group
        group: String,
        /// Only this topic
        #[arg(long)]
        topic: Option<String>,
    },
    /// Delete a group, and end its subscriptions
    Delete {
        #[command(flatten)]
        group: GroupRef,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Deliver nothing, and spend no attempts
    Pause(GroupRef),
    /// Deliver again
    Resume(GroupRef),
    /// Replay or skip messages
    Seek {
        #[command(flatten)]
        group: GroupRef,
        /// earliest, latest, a sequence, an RFC 3339 time, or a duration ago
        #[arg(long, value_name = "POINT", allow_hyphen_values = true, value_parser = times::point)]
        to: Point,
        /// Move only this partition
        #[arg(long)]
        partition: Option<u16>,
        /// Only say how many messages would come again, and how many be skipped
        #[arg(long)]
        dry_run: bool,
    },
    /// Set a group's own rules; `default` goes back to the node's
    Configure(ConfigureGroup),
}

#[derive(Subcommand)]
pub enum LeaderVerb {
    /// Show the leader and the health tier
    Get,
    /// Hand the leadership to a follower that is in sync
    Transfer {
        /// That follower; by default, the one furthest on
        node_id: Option<u64>,
    },
}

#[derive(Subcommand)]
pub enum BrokerVerb {
    /// Show the node's id, uptime, connections and version
    Status,
}

#[derive(Subcommand)]
pub enum ConnectionsVerb {
    /// List them, with their tokens and traffic
    List,
}
