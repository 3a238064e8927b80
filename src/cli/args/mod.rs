//! The command line's grammar and help.

mod cluster;
mod local;
mod manage;
mod messages;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

pub use self::cluster::{BackupVerb, ClusterVerb};
pub use self::local::{ConfigArgs, InspectVerb, TokensSource, TokensVerb};
pub use self::manage::{BrokerVerb, Confirm, ConnectionsVerb, GroupsVerb, LeaderVerb, TopicsVerb};
pub use self::messages::{
    DlqVerb, ExplainArgs, LetterFilter, MessageFilter, PeekArgs, PubArgs, ScheduledVerb, SubArgs,
};
use crate::config::{host_of, parse_duration};
use crate::node::Rescue;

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
    pub verb: Verb,
}

#[derive(Args)]
#[command(next_help_heading = "Connection and output")]
pub struct Global {
    /// The broker, or several nodes of a cluster
    #[arg(long, global = true, env = "MORTARMQ_SERVER", default_value = "127.0.0.1:7188")]
    #[arg(value_name = "HOST:PORT[,...]", value_parser = servers)]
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
    #[arg(value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub retry_for: Duration,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Run a broker
    #[command(after_help = "Example: mortarmq serve --config /etc/mortarmq/mortarmq.toml --set \
                      log_level=debug")]
    Serve {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        rescue: Rescue,
    },
    /// Check a configuration and this host, and name each fix
    Doctor(ConfigArgs),
    /// Check or list what a stopped node has stored
    #[command(subcommand)]
    Inspect(InspectVerb),
    /// Make, check and restore backups
    #[command(subcommand)]
    Backup(BackupVerb),
    /// Make, list and revoke client tokens
    #[command(subcommand)]
    Tokens(TokensVerb),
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
    Publish(PubArgs),
    /// Print a group's messages, one value a line, and acknowledge them
    #[command(
        name = "sub",
        after_help = "Example: mortarmq sub orders --group billing --count 10 --json"
    )]
    Subscribe(SubArgs),
    /// Create, change and list topics
    #[command(subcommand)]
    Topics(TopicsVerb),
    /// Inspect and manage consumer groups
    #[command(subcommand)]
    Groups(GroupsVerb),
    /// Print stored messages, with no group and no effect
    #[command(after_help = "Example: mortarmq peek orders --key order-17 --since 10m")]
    Peek(PeekArgs),
    /// Say what became of a message, or what holds a group back
    #[command(
        after_help = "Examples:\n  mortarmq explain orders --key order-17\n  mortarmq explain \
                      orders --group billing"
    )]
    Explain(ExplainArgs),
    /// List and redrive dead letters
    #[command(subcommand)]
    Dlq(DlqVerb),
    /// List or cancel messages that are not due yet
    #[command(subcommand)]
    Scheduled(ScheduledVerb),
    /// Show or move the leadership
    #[command(subcommand)]
    Leader(LeaderVerb),
    /// Show and change the members
    #[command(subcommand)]
    Cluster(ClusterVerb),
    /// Ask one node about itself
    #[command(subcommand)]
    Broker(BrokerVerb),
    /// Show one node's clients
    #[command(subcommand)]
    Connections(ConnectionsVerb),
    /// Watch rates, lag and load; `q` quits
    Top {
        /// The time between two screens
        #[arg(long, default_value = "1s", value_parser = parse_duration)]
        interval: Duration,
        /// Stop after this many screens
        #[arg(long)]
        count: Option<u64>,
    },
}

fn servers(text: &str) -> Result<String, &'static str> {
    match text.split(',').all(|server| host_of(server.trim()).is_some()) {
        true => Ok(text.to_owned()),
        false => Err("expected HOST:PORT, such as 127.0.0.1:7188"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::commands::grammar::{self, Command};

    /// The JSON that a `configure` verb sends, once the broker has read it.
    fn as_read(line: &str) -> Value {
        let Verb::Remote(verb) = Cli::try_parse_from(line.split(' ')).unwrap().verb else {
            panic!("{line} needs no broker")
        };
        let command = match verb {
            Remote::Topics(TopicsVerb::Configure(flags)) => Command::TopicsConfigure(flags),
            Remote::Groups(GroupsVerb::Configure(flags)) => Command::GroupsConfigure(flags),
            _ => panic!("{line} configures nothing"),
        };
        json!(grammar::parse(json!(command).to_string().as_bytes()).unwrap().0)
    }

    #[test]
    fn a_setting_is_given_reset_or_left_alone() {
        let group = as_read("mortarmq groups configure g --topic t --lease 2s --backoff default");
        assert_eq!(group["lease_ms"], 2000);
        assert_eq!((group.get("backoff_ms"), group.get("owner")), (Some(&Value::Null), None));
        let topic = as_read("mortarmq topics configure t --max-age none --key-hash CRC32");
        assert_eq!(topic["key_hash"], "crc32");
        assert_eq!((topic.get("max_age_ms"), topic.get("max_bytes")), (Some(&Value::Null), None));
    }
}
