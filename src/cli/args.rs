//! The command line's grammar and help.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::units::{
    Point, Setting, {self},
};

pub const EXAMPLES: &str = "\
Examples:
  mortarmq serve
  mortarmq topics create orders --partitions 8
  mortarmq pub orders 'charge 17' --key order-17
  mortarmq sub orders --group billing --idle-exit 2s
  mortarmq explain orders --key order-17

Exit codes: 0 done, 1 failed, 2 bad arguments, 3 unreachable, 4 refused.";

/// A message broker that syncs before it acknowledges.
#[derive(Parser)]
#[command(name = "mortarmq", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Connection and output")]
pub struct Global {
    /// The broker, or several nodes of a cluster
    #[arg(long, global = true, env = "MORTARMQ_SERVER", default_value = "127.0.0.1:7188")]
    #[arg(value_name = "HOST:PORT[,...]", value_parser = units::servers)]
    pub server: String,
    /// The secret to authenticate with
    #[arg(long, global = true, env = "MORTARMQ_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Use TLS, trusting the system's certificate authorities
    #[arg(long, global = true, env = "MORTARMQ_TLS")]
    #[arg(value_parser = clap::builder::FalseyValueParser::new())]
    pub tls: bool,
    /// Use TLS, trusting only the certificates in this PEM file
    #[arg(long, global = true, env = "MORTARMQ_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// How long to retry through a restart, a failover or a full disk
    #[arg(long, global = true)]
    #[arg(value_name = "DURATION", default_value = "10s", value_parser = units::duration)]
    pub retry_for: Duration,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Args)]
pub struct ConfigArgs {
    /// TOML configuration; without one, a single durable node on the defaults
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Override one configuration key; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a broker
    #[command(after_help = "Example: mortarmq serve --config /etc/mortarmq/mortarmq.toml --set \
                      log_level=debug")]
    Serve {
        #[command(flatten)]
        config: ConfigArgs,
        /// Give up the log entries that are damaged here and that no peer can supply
        #[arg(long)]
        salvage: bool,
    },
    /// Check a configuration and this host, and name each fix
    Doctor(ConfigArgs),
    /// Check or list what a stopped node has stored
    #[command(subcommand)]
    Inspect(Inspect),
    /// Make client tokens
    #[command(subcommand)]
    Tokens(Tokens),
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page, in roff
    Man,
    #[command(flatten)]
    Remote(Remote),
}

/// The commands that talk to a broker.
#[derive(Subcommand)]
pub enum Remote {
    /// Publish a value, a file, or each line of standard input
    #[command(
        name = "pub",
        after_help = "Example: mortarmq pub orders --key-separator : < orders.txt"
    )]
    Publish(Publish),
    /// Print a group's messages, one value a line, and acknowledge them
    #[command(
        name = "sub",
        after_help = "Example: mortarmq sub orders --group billing --count 10 --json"
    )]
    Subscribe(Subscribe),
    /// Create, change and list topics
    #[command(subcommand)]
    Topics(Topics),
    /// Inspect and manage consumer groups
    #[command(subcommand)]
    Groups(Groups),
    /// Print stored messages, with no group and no effect
    #[command(after_help = "Example: mortarmq peek orders --key order-17 --since 10m")]
    Peek(Peek),
    /// Say what became of a message, or what holds a group back
    #[command(
        after_help = "Examples:\n  mortarmq explain orders --key order-17\n  mortarmq explain \
                      orders --group billing"
    )]
    Explain(Explain),
    /// List and redrive dead letters
    #[command(subcommand)]
    Dlq(Dlq),
    /// Show or move the leadership
    #[command(subcommand)]
    Leader(Leader),
    /// Show the members, or raise the level
    #[command(subcommand)]
    Cluster(Cluster),
    /// Ask one node about itself
    #[command(subcommand)]
    Broker(Broker),
    /// Watch rates, lag and load
    Top {
        /// The time between two screens
        #[arg(long, default_value = "1s", value_parser = units::duration)]
        interval: Duration,
        /// Stop after this many screens
        #[arg(long)]
        count: Option<u64>,
    },
}

#[derive(Args)]
pub struct Publish {
    /// The topic
    pub topic: String,
    /// The one message's value
    #[arg(conflicts_with = "file")]
    pub value: Option<OsString>,
    /// The key of every message
    #[arg(long, conflicts_with = "key_separator")]
    pub key: Option<OsString>,
    /// A header for every message; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = units::header)]
    pub header: Vec<(String, String)>,
    /// Publish this whole file as one message
    #[arg(long, conflicts_with = "key_separator")]
    pub file: Option<PathBuf>,
    /// What comes before the first S in a message is its key; `\t` stands for a tab
    #[arg(long, value_name = "S", value_parser = units::separator)]
    pub key_separator: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum From {
    Earliest,
    Latest,
}

#[derive(Args)]
pub struct Subscribe {
    /// The topic
    pub topic: String,
    /// The consumer group
    #[arg(long)]
    pub group: String,
    /// Stop after this many messages
    #[arg(long)]
    pub count: Option<u64>,
    /// Where the group starts, if it is new
    #[arg(long, default_value = "earliest", ignore_case = true)]
    pub from: From,
    /// Stop once no message has come for this long
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub idle_exit: Option<Duration>,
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
    },
    /// Remove every message, settled ones too; print how many count as dropped
    Purge {
        /// The topic
        name: String,
    },
    /// Set a topic's own limits; `none` removes one
    Configure {
        /// The topic
        name: String,
        /// How long a settled message stays replayable
        #[arg(long, value_name = "DURATION", value_parser = units::duration_setting)]
        retention: Option<Setting>,
        /// Drop older messages, settled or not
        #[arg(long, value_name = "DURATION", value_parser = units::duration_setting)]
        max_age: Option<Setting>,
        /// Drop the oldest messages beyond this size, settled or not
        #[arg(long, value_name = "SIZE", value_parser = units::size_setting)]
        max_bytes: Option<Setting>,
    },
    /// Give up the messages that are known to be damaged, so that consumers go on
    Salvage {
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
    },
    /// List the groups
    List {
        /// Only this topic
        #[arg(long)]
        topic: Option<String>,
    },
    /// Show who owns each partition
    Describe {
        /// The consumer group
        group: String,
        /// Only this topic
        #[arg(long)]
        topic: Option<String>,
    },
    /// Delete a group, and end its subscriptions
    Delete(GroupRef),
    /// Deliver nothing, and spend no attempts
    Pause(GroupRef),
    /// Deliver again
    Resume(GroupRef),
    /// Replay or skip messages
    Seek {
        #[command(flatten)]
        group: GroupRef,
        /// earliest, latest, a sequence, an RFC 3339 time, or a duration ago
        #[arg(long, value_name = "POINT", allow_hyphen_values = true, value_parser = units::point)]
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
        /// The wait before the first retry; it doubles, up to 30s or this if it is more
        #[arg(long, value_name = "DURATION", value_parser = units::duration_setting)]
        backoff: Option<Setting>,
        /// Keep each key in order through retries; `--ordered false` ends that
        #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
        ordered: Option<bool>,
    },
}

/// Which stored messages to look at.
#[derive(Args, Default)]
pub struct Selection {
    /// Only this partition
    #[arg(long)]
    pub partition: Option<u16>,
    /// Only messages with this key
    #[arg(long)]
    pub key: Option<OsString>,
    /// Start at earliest, latest, a sequence, an RFC 3339 time, or a duration ago
    #[arg(long, visible_alias = "since")]
    #[arg(value_name = "POINT", allow_hyphen_values = true, value_parser = units::point)]
    pub from: Option<Point>,
    /// Stop at an RFC 3339 time, or a duration ago
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    pub until: Option<u64>,
}

#[derive(Args)]
pub struct Peek {
    /// The topic
    pub topic: String,
    #[command(flatten)]
    pub selection: Selection,
    /// Only the message at this sequence
    #[arg(long, conflicts_with_all = ["from", "follow"])]
    pub sequence: Option<u64>,
    /// Stop after this many messages
    #[arg(long)]
    pub count: Option<u64>,
    /// Wait for more
    #[arg(long, conflicts_with = "until")]
    pub follow: bool,
}

#[derive(Args)]
pub struct Explain {
    /// The topic
    pub topic: String,
    /// The message at this sequence, in each partition or in --partition
    #[arg(long, conflicts_with = "key")]
    pub sequence: Option<u64>,
    /// Every stored message with this key
    #[arg(long)]
    pub key: Option<OsString>,
    /// Only this partition
    #[arg(long)]
    pub partition: Option<u16>,
    /// Only this group
    #[arg(long)]
    pub group: Option<String>,
}

#[derive(Args)]
pub struct Letters {
    /// The topic, not its dead-letter topic
    pub topic: String,
    /// Only what this group failed
    #[arg(long)]
    pub group: Option<String>,
    /// Only what failed for this reason
    #[arg(long, value_parser = ["nack", "terminal", "poison", "lease", "disconnect"])]
    pub reason: Option<String>,
    #[command(flatten)]
    pub selection: Selection,
}

#[derive(Subcommand)]
pub enum Dlq {
    /// List dead letters
    List(Letters),
    /// Send dead letters again, each only to the group that failed it
    #[command(
        after_help = "Example: mortarmq dlq redrive orders --group billing --since 1h --rate 200"
    )]
    Redrive {
        #[command(flatten)]
        letters: Letters,
        /// The most messages a second
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        rate: Option<u32>,
        /// Only count them
        #[arg(long)]
        dry_run: bool,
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
pub enum Cluster {
    /// Show each member, the level in force, and how many members may fail
    Status,
    /// Switch to this release's formats, once every member runs it; there is no way back
    Upgrade,
}

#[derive(Subcommand)]
pub enum Broker {
    /// Show the node's id, uptime, connections and version
    Status,
}

#[derive(Subcommand)]
pub enum Inspect {
    /// Read and check every retained message; exit 1 on damage
    Verify {
        /// The directory of a node that is stopped
        data_dir: PathBuf,
    },
    /// Print every retained message; exit 1 on damage
    Dump {
        /// The directory of a node that is stopped
        data_dir: PathBuf,
        /// Only this topic
        #[arg(long)]
        topic: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum Tokens {
    /// Print an entry for tokens_file, and the token itself on standard error
    #[command(
        after_help = "Example: mortarmq tokens new billing --consume orders >> tokens.toml\n\nA \
                      PREFIX of '' covers every topic."
    )]
    New {
        /// Its name in tokens_file
        name: String,
        /// May publish to topics that start with this; may be repeated
        #[arg(long, value_name = "PREFIX")]
        publish: Vec<String>,
        /// May consume them
        #[arg(long, value_name = "PREFIX")]
        consume: Vec<String>,
        /// May create, change and delete them
        #[arg(long, value_name = "PREFIX")]
        admin: Vec<String>,
    },
}
