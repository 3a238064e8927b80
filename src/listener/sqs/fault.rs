//! SQS's errors.

use hyper::StatusCode;
use mortarmq_shards::model::RequestError;

use crate::auth::Denied;

/// A message may quote the request, and is truncated to this length.
const MESSAGE_MAX_BYTES: usize = 512;

/// Each has the name that SDKs know it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    AccessDenied,
    BatchEntryIdsNotDistinct,
    BatchRequestTooLong,
    EmptyBatchRequest,
    IncompleteSignature,
    InvalidAction,
    InvalidAttributeName,
    InvalidAttributeValue,
    InvalidBatchEntryId,
    InvalidClientTokenId,
    InvalidMessageContents,
    InvalidParameterValue,
    MessageNotInflight,
    MissingAuthenticationToken,
    MissingParameter,
    OverLimit,
    QueueDoesNotExist,
    QueueNameExists,
    ReceiptHandleIsInvalid,
    RequestThrottled,
    ResourceNotFoundException,
    SerializationException,
    ServiceUnavailable,
    SignatureDoesNotMatch,
    TooManyEntriesInBatchRequest,
    UnsupportedOperation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

pub type Outcome<T = ()> = Result<T, Fault>;

impl Code {
    pub fn because(self, message: impl ToString) -> Fault {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_MAX_BYTES));
        Fault { code: self, message }
    }

    /// Its name in the older protocol, by which SDKs still choose the exception.
    pub fn query_name(self) -> String {
        match self {
            Self::QueueDoesNotExist => "AWS.SimpleQueueService.NonExistentQueue".to_owned(),
            Self::QueueNameExists => "QueueAlreadyExists".to_owned(),
            Self::BatchEntryIdsNotDistinct
            | Self::BatchRequestTooLong
            | Self::EmptyBatchRequest
            | Self::InvalidBatchEntryId
            | Self::MessageNotInflight
            | Self::TooManyEntriesInBatchRequest
            | Self::UnsupportedOperation => format!("AWS.SimpleQueueService.{self:?}"),
            _ => format!("{self:?}"),
        }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::AccessDenied
            | Self::InvalidClientTokenId
            | Self::MissingAuthenticationToken
            | Self::SignatureDoesNotMatch => StatusCode::FORBIDDEN,
            Self::ServiceUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        }
    }

    pub fn blames_sender(self) -> bool {
        self != Self::ServiceUnavailable
    }
}

impl From<RequestError> for Fault {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::UnknownTopic | RequestError::UnknownGroup => Code::QueueDoesNotExist
                .because("the queue does not exist; create it, or make its group shared"),
            RequestError::UnknownDelivery => Code::MessageNotInflight
                .because("that receipt is not in flight any more; receive the message again"),
            RequestError::DeadLettered => Code::ReceiptHandleIsInvalid.because(error),
            RequestError::NotOwner => Code::AccessDenied.because(error),
            RequestError::Quota(_) | RequestError::TopicFull => Code::OverLimit.because(error),
            RequestError::QueueOverLimit(..) => Code::InvalidAttributeValue.because(error),
            RequestError::KeysDisagree | RequestError::ReservedName => invalid(error),
            RequestError::KeyMissing => {
                Code::MissingParameter.because(format!("{error}; give it as MessageGroupId"))
            }
            _ => Code::ServiceUnavailable.because(error),
        }
    }
}

impl From<Denied> for Fault {
    fn from(denied: Denied) -> Self {
        Code::AccessDenied.because(denied)
    }
}

pub fn invalid(message: impl ToString) -> Fault {
    Code::InvalidParameterValue.because(message)
}

pub fn required<T>(name: &str, value: Option<T>) -> Outcome<T> {
    value.ok_or_else(|| {
        Code::MissingParameter.because(format!("the request must contain the parameter {name}"))
    })
}

/// Checks a number that may be left out.
pub fn within(name: &str, value: Option<i64>, least: u64, most: u64) -> Outcome<Option<u64>> {
    let Some(value) = value else { return Ok(None) };
    match u64::try_from(value) {
        Ok(number) if (least..=most).contains(&number) => Ok(Some(number)),
        _ => Err(invalid(format!("{name} is {value}, and must be from {least} to {most}"))),
    }
}
