//! What can go wrong for a client.

use crate::protocol::{ErrorCode, Refusal};

/// The refusals that are temporary. So are all from 0x6000 up, which are about the cluster.
const TRANSIENT: [ErrorCode; 4] = [
    ErrorCode::METADATA_READ_ONLY,
    ErrorCode::BACKPRESSURE,
    ErrorCode::STORAGE_HIGH_WATERMARK,
    ErrorCode::SLOW_CONSUMER,
];

/// A failed call. Whatever could be retried safely has been, for as long as the options allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker refused the request, or the client did not send it because the broker would.
    #[error("{message} ({code})")]
    #[non_exhaustive]
    Refused {
        /// Why, for a program.
        code: ErrorCode,
        /// Why, and what to do next, for a person.
        message: String,
        /// See [`Error::is_in_doubt`].
        in_doubt: bool,
    },
    /// No broker answered.
    #[error("{0}")]
    Unreachable(String),
    /// The other side does not speak the protocol, or TLS with it cannot be set up.
    #[error("{0}")]
    Protocol(String),
    /// This many ACKs and NACKs were not confirmed, so their messages may come again.
    #[error("{0} of the acknowledgements went unconfirmed, so those messages may come again")]
    Unconfirmed(u64),
}

impl Error {
    /// The broker's error number, if there is one.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Whether the request may have taken effect all the same. A message that fails so may be
    /// stored, and sending it anew may then store it twice.
    pub fn is_in_doubt(&self) -> bool {
        !matches!(self, Self::Refused { in_doubt: false, .. })
    }

    pub(super) fn refused(code: ErrorCode, message: impl ToString) -> Self {
        Self::Refused { code, message: message.to_string(), in_doubt: false }
    }

    /// A node that loses its majority, or times out, refuses requests that may still commit.
    pub(super) fn answered(refusal: Refusal<'_>) -> Self {
        let error = Self::refused(refusal.code, refusal.message);
        if error.is_transient() { error.doubted() } else { error }
    }

    pub(super) fn doubted(self) -> Self {
        match self {
            Self::Refused { code, message, .. } => Self::Refused { code, message, in_doubt: true },
            other => other,
        }
    }

    /// A node that knows of no leader can be out of date, so do not trust it to say that a topic or
    /// group does not exist.
    pub(super) fn unless_stale(self, epoch: Option<u64>) -> Self {
        match (self.code(), epoch) {
            (Some(ErrorCode::UNKNOWN_TOPIC | ErrorCode::UNKNOWN_GROUP), None) => Self::refused(
                ErrorCode::METADATA_READ_ONLY,
                "this node knows no such topic or group, but knows no leader and may be behind; \
                 start the other nodes",
            ),
            _ => self,
        }
    }

    /// Whether the same request may succeed later, or at another node.
    pub(super) fn is_transient(&self) -> bool {
        match self {
            Self::Refused { code, .. } => code.0 >= 0x6000 || TRANSIENT.contains(code),
            Self::Unreachable(_) => true,
            Self::Protocol(_) | Self::Unconfirmed(_) => false,
        }
    }

    pub(super) fn unexpected() -> Self {
        Self::Protocol(
            "the broker's answer does not fit the request; report this as a bug".to_owned(),
        )
    }

    pub(super) fn runtime_gone() -> Self {
        Self::Unreachable("the client's task has ended; keep its tokio runtime running".to_owned())
    }
}
