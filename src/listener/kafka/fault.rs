//! Kafka's error codes, and how the broker's errors map to them.

use mortarmq_shards::content::kafka::BadBatch;
use mortarmq_shards::groups::messages::GroupError;
use mortarmq_shards::model::{Limit, RequestError};

use crate::auth::Denied;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    OffsetOutOfRange = 1,
    CorruptMessage = 2,
    UnknownTopicOrPartition = 3,
    LeaderNotAvailable = 5,
    NotLeaderOrFollower = 6,
    RequestTimedOut = 7,
    MessageTooLarge = 10,
    OffsetMetadataTooLarge = 12,
    CoordinatorLoadInProgress = 14,
    CoordinatorNotAvailable = 15,
    NotCoordinator = 16,
    InvalidTopic = 17,
    InvalidRequiredAcks = 21,
    IllegalGeneration = 22,
    InconsistentGroupProtocol = 23,
    InvalidGroupId = 24,
    UnknownMemberId = 25,
    InvalidSessionTimeout = 26,
    RebalanceInProgress = 27,
    TopicAuthorizationFailed = 29,
    GroupAuthorizationFailed = 30,
    UnsupportedSaslMechanism = 33,
    IllegalSaslState = 34,
    UnsupportedVersion = 35,
    TopicAlreadyExists = 36,
    InvalidPartitions = 37,
    InvalidReplicationFactor = 38,
    InvalidReplicaAssignment = 39,
    InvalidConfig = 40,
    NotController = 41,
    InvalidRequest = 42,
    PolicyViolation = 44,
    OutOfOrderSequenceNumber = 45,
    InvalidProducerEpoch = 47,
    TransactionalIdAuthorizationFailed = 53,
    KafkaStorageError = 56,
    SaslAuthenticationFailed = 58,
    NonEmptyGroup = 68,
    GroupIdNotFound = 69,
    FetchSessionIdNotFound = 70,
    FencedLeaderEpoch = 74,
    UnknownLeaderEpoch = 75,
    UnsupportedCompressionType = 76,
    MemberIdRequired = 79,
    GroupMaxSizeReached = 81,
    FencedInstanceId = 82,
    GroupSubscribedToTopic = 86,
    InvalidRecord = 87,
    UnknownTopicId = 100,
}

/// An error, with its reason for the responses that have room for one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub code: Code,
    pub reason: Option<String>,
    /// The records that are at fault, by their indexes in the batch.
    pub records: Vec<i32>,
}

pub type Outcome<T = ()> = Result<T, Fault>;

impl Code {
    /// Whether a producer sends the same batch again.
    pub fn is_retried(self) -> bool {
        matches!(
            self,
            Self::UnknownTopicOrPartition | Self::NotLeaderOrFollower | Self::KafkaStorageError
        )
    }

    pub fn because(self, reason: impl ToString) -> Fault {
        Fault { reason: Some(reason.to_string()), ..self.into() }
    }
}

impl Fault {
    pub fn transactional() -> Self {
        Code::TransactionalIdAuthorizationFailed
            .because("MortarMQ has no transactions; remove transactional.id")
    }

    pub fn misnamed() -> Self {
        Code::InvalidTopic.because(
            "a topic's name has 1 to 249 ASCII letters, digits, `.`, `_` and `-`, and is not `.` or `..`",
        )
    }

    /// For `__consumer_offsets`. Every client gives this code to its user, and would retry most
    /// others in silence.
    pub fn unreadable() -> Self {
        Code::TopicAuthorizationFailed.because("commits are not kept in a topic; use OffsetFetch")
    }

    pub fn unchangeable() -> Self {
        Code::InvalidTopic.because("an internal topic cannot be written, changed or deleted")
    }

    /// For a request about a partition. A write whose outcome is unknown gets a code that clients
    /// retry.
    pub fn of_partition(error: RequestError) -> Self {
        let code = match error {
            RequestError::UnknownTopic | RequestError::UnknownPartition => {
                Code::UnknownTopicOrPartition
            }
            _ if needs_another_node(error) => Code::NotLeaderOrFollower,
            RequestError::SeqGap => return Code::OutOfOrderSequenceNumber.into(),
            RequestError::KeysDisagree => Code::InvalidRecord,
            RequestError::StaleEpoch => Code::InvalidProducerEpoch,
            _ => Code::KafkaStorageError,
        };
        code.because(error)
    }

    pub fn of_group(error: RequestError) -> Self {
        let code = match error {
            RequestError::UnknownTopic | RequestError::UnknownPartition => {
                Code::UnknownTopicOrPartition
            }
            _ if needs_another_node(error) => Code::NotCoordinator,
            RequestError::NotOwner => Code::GroupAuthorizationFailed,
            RequestError::StaleEpoch => Code::IllegalGeneration,
            RequestError::OtherProtocol => Code::InconsistentGroupProtocol,
            RequestError::Quota(_) => Code::PolicyViolation,
            _ => Code::CoordinatorLoadInProgress,
        };
        code.because(error)
    }

    /// For a change to a topic.
    pub fn of_topic(error: RequestError) -> Self {
        let code = match error {
            RequestError::UnknownTopic | RequestError::DeadLetterTopic => {
                Code::UnknownTopicOrPartition
            }
            RequestError::NameCollides => Code::InvalidTopic,
            RequestError::ReservedName => Code::InvalidRequest,
            _ if needs_another_node(error) => Code::NotController,
            RequestError::RetentionOverLimit(..) | RequestError::QueueOverLimit(..) => {
                Code::InvalidConfig
            }
            RequestError::Quota(Limit::TopicPartitions) => Code::InvalidPartitions,
            RequestError::Quota(_) => Code::PolicyViolation,
            _ => Code::RequestTimedOut,
        };
        code.because(error)
    }
}

/// Whether this node cannot serve as a leader now, so that the client should look for one.
fn needs_another_node(error: RequestError) -> bool {
    matches!(error, RequestError::ReadOnly | RequestError::MetadataReadOnly | RequestError::Claimed)
}

impl From<Code> for Fault {
    fn from(code: Code) -> Self {
        Self { code, reason: None, records: Vec::new() }
    }
}

impl From<Denied> for Fault {
    fn from(denied: Denied) -> Self {
        Code::TopicAuthorizationFailed.because(denied)
    }
}

impl From<BadBatch> for Fault {
    fn from(bad: BadBatch) -> Self {
        let code = match bad {
            BadBatch::Corrupt => Code::CorruptMessage,
            BadBatch::OldFormat | BadBatch::Invalid(_) => Code::InvalidRecord,
            BadBatch::UnknownCodec => Code::UnsupportedCompressionType,
            BadBatch::TooLarge => Code::MessageTooLarge,
        };
        code.because(bad)
    }
}

impl From<GroupError> for Fault {
    fn from(error: GroupError) -> Self {
        Self::from(match error {
            GroupError::UnknownMember => Code::UnknownMemberId,
            GroupError::IllegalGeneration => Code::IllegalGeneration,
            GroupError::Rebalancing => Code::RebalanceInProgress,
            GroupError::InconsistentProtocol => Code::InconsistentGroupProtocol,
            GroupError::Fenced => Code::FencedInstanceId,
            GroupError::Full => Code::GroupMaxSizeReached,
            GroupError::NotEmpty => Code::NonEmptyGroup,
        })
    }
}
