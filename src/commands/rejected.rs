//! Why a request gets an ERR.

use mortarmq::protocol::{ErrorCode, NameError};
use mortarmq_shards::model::RequestError;

use crate::auth::Denied;

/// By default, the bytes of a command's reply.
pub type Outcome<T = Vec<u8>> = Result<T, Rejected>;

#[derive(Debug, PartialEq, Eq, derive_more::From)]
pub enum Rejected {
    /// An error of the kind that a shard or the controller gives.
    #[from]
    Refused(RequestError),
    /// The request cannot be carried out as it stands. The message says what to do next.
    Invalid { code: ErrorCode, message: String },
}

impl Rejected {
    pub fn invalid(code: ErrorCode, message: impl Into<String>) -> Self {
        Self::Invalid { code, message: message.into() }
    }

    /// A command that is unknown, or has a bad argument.
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::invalid(ErrorCode::INVALID_REQUEST, message)
    }
}

impl From<NameError> for Rejected {
    fn from(error: NameError) -> Self {
        Self::invalid(ErrorCode::INVALID_TOPIC, error.to_string())
    }
}

impl From<Denied> for Rejected {
    fn from(denied: Denied) -> Self {
        Self::invalid(ErrorCode::NOT_PERMITTED, denied.to_string())
    }
}
