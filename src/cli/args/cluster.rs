//! The arguments of the commands that change a cluster, or back it up.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;

use crate::commands::flags::ConfigureCluster;
use crate::config::{parse_duration, reachable};

#[derive(Subcommand)]
pub enum ClusterVerb {
    /// Show each member, the format in force, and how many members may fail
    Status,
    /// Print the format in force; nodes raise their data to a new one by themselves
    Upgrade,
    /// Admit a node, which starts with `join` and an empty data_dir, before or after
    #[command(after_help = "Example: mortarmq cluster add 4 --peer mq4:7189 --client mq4:7188")]
    Add {
        /// An id that this cluster has never had
        node_id: u64,
        /// Where the other nodes reach it
        #[arg(long, value_name = "HOST:PORT", value_parser = reachable)]
        peer: String,
        /// Where clients reach it
        #[arg(long, value_name = "HOST:PORT", value_parser = reachable)]
        client: String,
        /// A name for what fails together with it, such as its rack
        #[arg(long)]
        zone: Option<String>,
    },
    /// Take a member's duties away and drop it, whether it is alive or dead
    Remove {
        /// The member
        node_id: u64,
    },
    /// Say where a member is reached from now on
    #[command(group = clap::ArgGroup::new("address").required(true).multiple(true))]
    SetAddress {
        /// The member
        node_id: u64,
        /// Where the other nodes reach it
        #[arg(long, group = "address", value_name = "HOST:PORT", value_parser = reachable)]
        peer: Option<String>,
        /// Where clients reach it
        #[arg(long, group = "address", value_name = "HOST:PORT", value_parser = reachable)]
        client: Option<String>,
    },
    /// Show or change how shards and leaders are laid out over the members
    #[command(after_help = "Example: mortarmq cluster configure --replicas 3 --shards 36")]
    Configure(ConfigureCluster),
    /// Wait until every member is up and in sync, and every replica and leader is in its place
    Wait {
        /// Give up after this long, with exit 4
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// Exit 0 if writes would go on without a member, and 4 if not
    SafeToStop {
        /// The member
        node_id: u64,
    },
}

#[derive(Subcommand)]
pub enum BackupVerb {
    /// Copy a running node or cluster; into an earlier backup, only what is new
    #[command(after_help = "Example: mortarmq backup create /backups/mq")]
    Create {
        /// A folder that is missing or empty, or holds a backup of the same cluster
        dir: PathBuf,
    },
    /// Read every byte of a backup; exit 1 on damage
    Verify {
        /// The backup's folder
        dir: PathBuf,
    },
    /// Write a backup as the data of a single node 1, of a new cluster
    Restore {
        /// The backup's folder
        dir: PathBuf,
        /// A folder that is missing or empty
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,
    },
}
