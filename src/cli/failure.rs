//! Why a command failed, which decides its exit code.

use std::io;

use mortarmq::client;
use mortarmq_shards::backup::BackupError;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Client(#[from] client::Error),
    /// The broker has no such thing, or a line of input cannot be a message.
    #[error("{0}")]
    Refused(String),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    Backup(#[from] BackupError),
    /// With the number of the signal.
    #[error("stopped by a signal")]
    Interrupted(u8),
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Output(_) | Self::Failed(_) | Self::Backup(_) => 1,
            Self::Usage(_) => 2,
            Self::Interrupted(signal) => 128 + signal,
            Self::Client(client::Error::Unreachable(_) | client::Error::Protocol(_)) => 3,
            Self::Client(_) | Self::Refused(_) => 4,
        }
    }
}
