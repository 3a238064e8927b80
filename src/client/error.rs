//! What can go wrong for a client.

use crate::protocol::{ErrorCode, Refusal};

/// A failed call. Whatever could be retried safely has been, for as long as the options allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker said no; or would have, and the request was not sent.
    #[error("{message} ({code})")]
    #[non_exhaustive]
    Refused {
        /// Why, for a program.
        code: ErrorCode,
        /// Why, and what to do next, for a person.
        message: String,
    },
    /// No broker answered. A message that was on its way may have been stored.
    #[error("{0}")]
    Unreachable(String),
    /// The other side does not speak the protocol, or its TLS cannot be trusted.
    #[error("{0}")]
    Protocol(String),
    /// This many verdicts were not confirmed, so their messages may come again.
    #[error("{0} acknowledgements were not confirmed, so those messages may come again")]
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

    pub(super) fn refused(code: ErrorCode, message: impl ToString) -> Self {
        Self::Refused { code, message: message.to_string() }
    }

    /// Whether the same request may succeed later, or at another node.
    pub(super) fn is_passing(&self) -> bool {
        use ErrorCode as C;
        matches!(self, Self::Unreachable(_))
            || self.code().is_some_and(|code| {
                code.0 >= 0x6000
                    || [
                        C::METADATA_READ_ONLY,
                        C::BACKPRESSURE,
                        C::STORAGE_HIGH_WATERMARK,
                        C::SLOW_CONSUMER,
                    ]
                    .contains(&code)
            })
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

impl From<Refusal<'_>> for Error {
    fn from(refusal: Refusal<'_>) -> Self {
        Self::refused(refusal.code, refusal.message)
    }
}
