//! The arguments of the commands that publish, consume and look at messages.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Subcommand};

use crate::cli::times;
use crate::commands::flags::GroupStart;
use crate::commands::grammar::Point;
use crate::config::parse_duration;

#[derive(Args)]
pub struct PubArgs {
    /// The topic
    pub topic: String,
    /// The one message's value
    #[arg(conflicts_with = "file")]
    pub value: Option<OsString>,
    /// The key of every message
    #[arg(long, conflicts_with = "key_separator")]
    pub key: Option<OsString>,
    /// A header for every message; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub header: Vec<(String, String)>,
    /// Publish this whole file as one message
    #[arg(long, conflicts_with = "key_separator")]
    pub file: Option<PathBuf>,
    /// What comes before the first S in a message is its key; `\t` stands for a tab
    #[arg(long, value_name = "S", value_parser = separator)]
    pub key_separator: Option<String>,
    /// Schedule the messages: they join the topic only after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, conflicts_with = "at")]
    pub delay: Option<Duration>,
    /// Schedule them for a time, such as 2026-01-31T09:00Z
    #[arg(long, value_name = "TIME", value_parser = times::moment)]
    pub at: Option<u64>,
    /// Store the one message only if none with this id has come within the topic's dedup window
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub dedup_id: Option<String>,
    /// Keep every byte of each line: a CR at its end, a byte-order mark, and what is not text
    #[arg(long)]
    pub raw: bool,
    /// Read Windows text, which is the default
    #[arg(long, hide = true, conflicts_with_all = ["value", "file", "raw"])]
    pub crlf: bool,
    /// Publish nothing for an empty line
    #[arg(long, conflicts_with_all = ["value", "file"])]
    pub skip_empty: bool,
}

#[derive(Args)]
pub struct SubArgs {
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
    pub from: GroupStart,
    /// Stop once no message has come for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub idle_exit: Option<Duration>,
    /// Run this under `sh -c` for each message, with the value on standard input and the rest in
    /// MQ_* variables. Exit 0 acknowledges the message, and any other exit fails it
    #[arg(long, value_name = "COMMAND", value_parser = OsStringValueParser::new().try_map(shell_command))]
    pub exec: Option<OsString>,
    /// If the group is new, let any member take the next message of any partition
    #[arg(long)]
    pub shared: bool,
    /// How many commands may run at once
    #[arg(long, default_value_t = 1, requires = "exec")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub jobs: u16,
}

/// Which stored messages to look at.
#[derive(Args, Default)]
pub struct MessageFilter {
    /// Only this partition
    #[arg(long)]
    pub partition: Option<u16>,
    /// Only messages with this key
    #[arg(long)]
    pub key: Option<OsString>,
    /// Start at earliest, latest, a sequence, an RFC 3339 time, or a duration ago
    #[arg(long, visible_alias = "since")]
    #[arg(value_name = "POINT", allow_hyphen_values = true, value_parser = times::point)]
    pub from: Option<Point>,
    /// Stop at an RFC 3339 time, or a duration ago
    #[arg(long, value_name = "TIME", value_parser = times::time)]
    pub until: Option<u64>,
}

#[derive(Args)]
pub struct PeekArgs {
    /// The topic
    pub topic: String,
    #[command(flatten)]
    pub filter: MessageFilter,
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
pub struct ExplainArgs {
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
pub struct LetterFilter {
    /// The topic, not its dead-letter topic
    pub topic: String,
    /// Only what this group failed
    #[arg(long)]
    pub group: Option<String>,
    /// Only what failed for this reason
    #[arg(long, value_parser = ["nack", "terminal", "poison", "lease", "disconnect"])]
    pub reason: Option<String>,
    #[command(flatten)]
    pub filter: MessageFilter,
}

#[derive(Subcommand)]
pub enum DlqVerb {
    /// List dead letters
    List(LetterFilter),
    /// Send dead letters again, each only to the group that failed it
    #[command(
        after_help = "Example: mortarmq dlq redrive orders --group billing --since 1h --rate 200"
    )]
    Redrive {
        #[command(flatten)]
        letters: LetterFilter,
        /// The most messages a second
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        rate: Option<u32>,
        /// Only count them
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Subcommand)]
pub enum ScheduledVerb {
    /// List the messages that are not due yet, the next first
    List {
        /// The topic
        topic: String,
        /// Only messages with this key
        #[arg(long)]
        key: Option<OsString>,
        /// Stop after this many messages
        #[arg(long)]
        count: Option<u64>,
    },
    /// Cancel those that have a key
    Cancel {
        /// The topic
        topic: String,
        /// The key
        #[arg(long)]
        key: OsString,
    },
}

/// The shell takes an empty command for a success, which would acknowledge every message.
fn shell_command(text: OsString) -> Result<OsString, &'static str> {
    match text.as_encoded_bytes().trim_ascii() {
        [] => Err("the command is empty; is a variable unset?"),
        _ => Ok(text),
    }
}

fn name_and_value(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn separator(text: &str) -> Result<String, String> {
    match text {
        "" => Err("expected at least one character".to_owned()),
        "\\t" => Ok("\t".to_owned()),
        _ => Ok(text.to_owned()),
    }
}
