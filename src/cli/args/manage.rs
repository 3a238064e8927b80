//! The arguments of the commands that manage topics, groups and the cluster.

use clap::{Args, Subcommand};

use super::messages::From;
use super::settings::TopicSettings;
use crate::cli::times::{self, Point};
use crate::cli::units::{self, Setting};

#[derive(Args)]
pub struct Confirm {
    /// Do not ask first, even on a terminal
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub enum Topics {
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
    Configure {
        /// The topic
        name: String,
        #[command(flatten)]
        settings: TopicSettings,
        /// Keep only the last message of each key; `--compact=false` ends that
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
        compact: Option<bool>,
        /// What gives a key its partition; by default, the first keys decide. Stored messages stay where they are
        #[arg(long, value_parser = ["fnv1a32", "murmur2", "crc32", "sarama"], ignore_case = true)]
        key_hash: Option<String>,
    },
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

#[derive(Args)]
pub struct GroupRef {
    /// The consumer group
    pub group: String,
    /// The topic
    #[arg(long)]
    pub topic: String,
}

#[derive(Subcommand)]
pub enum Groups {
    /// Create a group, so that it can be configured before its first consumer comes
    Create {
        #[command(flatten)]
        group: GroupRef,
        /// Where it starts
        #[arg(long, default_value = "earliest", ignore_case = true)]
        from: From,
        /// The name of the token that it belongs to; by default, the first that consumes in it
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
        /// Make it a group for Kafka's clients
        #[arg(long, conflicts_with = "from")]
        kafka: bool,
    },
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
    Configure {
        #[command(flatten)]
        group: GroupRef,
        /// How long a delivery may stay unsettled
        #[arg(long, value_name = "DURATION", value_parser = units::duration_setting)]
        lease: Option<Setting>,
        /// The attempt whose failure dead-letters a message
        #[arg(long, alias = "attempts", value_name = "N", value_parser = units::number_setting)]
        max_attempts: Option<Setting>,
        /// The wait before the first retry; it doubles, by default up to 30s
        #[arg(long, value_name = "DURATION", value_parser = units::duration_setting)]
        backoff: Option<Setting>,
        /// Keep each key in order through retries; `--ordered false` ends that
        #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
        ordered: Option<bool>,
        /// Let any member take the next message of any partition; `--shared=false` ends that
        #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
        shared: Option<bool>,
        /// The longest that the wait before a retry grows to
        #[arg(long, value_name = "DURATION", value_parser = units::duration_setting)]
        max_backoff: Option<Setting>,
        /// Hand it to the token of this name; with '', to the next that consumes in it
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum Leader {
    /// Show the leader and the health tier
    Get,
    /// Hand the leadership to a follower that is in sync
    Transfer {
        /// That follower; by default, the one furthest on
        node_id: Option<u64>,
    },
}

#[derive(Subcommand)]
pub enum Broker {
    /// Show the node's id, uptime, connections and version
    Status,
}

#[derive(Subcommand)]
pub enum Connections {
    /// List them, with their tokens and traffic
    List,
}
