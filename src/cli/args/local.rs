//! The arguments of the commands that work on this host's files.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::auth::TokenEntry;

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
pub enum InspectVerb {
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
pub enum TokensVerb {
    /// Print an entry for tokens_file, and the token itself on standard error
    #[command(
        after_help = "Example: mortarmq tokens new billing --consume orders >> tokens.toml\n\nA \
                      grant names one topic, with its dead-letter topic, or one group. It is a \
                      prefix if it ends in *, ., - or _, and '' covers every name."
    )]
    New {
        #[command(flatten)]
        entry: TokenEntry,
        /// Also make a key pair for AWS SDKs. Its secret is kept in tokens_file as it is
        #[arg(long)]
        sqs: bool,
    },
    /// List the tokens of a file, with their grants and quotas
    List(TokensSource),
    /// Remove every token of a name from a file; a node follows when it is reloaded
    Revoke {
        /// Its name in tokens_file
        name: String,
        #[command(flatten)]
        source: TokensSource,
    },
}

#[derive(Args)]
pub struct TokensSource {
    /// The tokens file; by default, that of --config, or of the packaged configuration
    #[arg(long, visible_alias = "tokens-file", conflicts_with_all = ["config", "set"])]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub node: ConfigArgs,
}
