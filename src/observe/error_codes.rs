//! The number by which each error is known outside the node, in ERR frames and in `/stats`.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::model::RequestError;

pub fn error_code(error: RequestError) -> ErrorCode {
    match error {
        RequestError::UnknownTopic => ErrorCode::UNKNOWN_TOPIC,
        RequestError::UnknownPartition => ErrorCode::UNKNOWN_PARTITION,
        RequestError::Damaged(..) => ErrorCode::INTERNAL,
        RequestError::OtherProtocol
        | RequestError::KafkaGroup
        | RequestError::OpenGroup
        | RequestError::IdInUse(_)
        | RequestError::IdRetired(_)
        | RequestError::AddressInUse(_)
        | RequestError::UnknownMember(_)
        | RequestError::LastMember(_)
        | RequestError::NeededVote(_)
        | RequestError::NotJoinable
        | RequestError::ForeignData
        | RequestError::OtherNode(_)
        | RequestError::NoPeer
        | RequestError::SnapshotEnded
        | RequestError::FewerShards(_)
        | RequestError::TooManyForAll
        | RequestError::RetentionOverLimit(..)
        | RequestError::QueueOverLimit(..)
        | RequestError::KeyMissing
        | RequestError::KeysDisagree
        | RequestError::UnknownRequest
        | RequestError::NoSuccessor => ErrorCode::INVALID_REQUEST,
        RequestError::NotOwner => ErrorCode::NOT_PERMITTED,
        RequestError::DeadLetterTopic | RequestError::ReservedName | RequestError::NameCollides => {
            ErrorCode::INVALID_TOPIC
        }
        RequestError::SeqGap => ErrorCode::SEQ_GAP,
        RequestError::SeqExpired | RequestError::StaleEpoch => ErrorCode::SEQ_EXPIRED,
        RequestError::StaleOwner => ErrorCode::STALE_OWNER,
        RequestError::UnknownDelivery | RequestError::DeadLettered => ErrorCode::UNKNOWN_DELIVERY,
        RequestError::GroupFull => ErrorCode::GROUP_MEMBER_LIMIT,
        RequestError::PartitionsMismatch(_) => ErrorCode::TOPIC_EXISTS_MISMATCH,
        RequestError::MetadataReadOnly | RequestError::Claimed | RequestError::Leaderless(_) => {
            ErrorCode::METADATA_READ_ONLY
        }
        RequestError::UnknownGroup => ErrorCode::UNKNOWN_GROUP,
        RequestError::Busy
        | RequestError::Overtaking
        | RequestError::TooManyRefused
        | RequestError::TooManyIds
        | RequestError::TooManyProducers => ErrorCode::BACKPRESSURE,
        RequestError::Quota(_) | RequestError::TooManyMembers | RequestError::TooManyBackups => {
            ErrorCode::QUOTA_EXCEEDED
        }
        RequestError::StorageFull(_) | RequestError::TopicFull => ErrorCode::STORAGE_HIGH_WATERMARK,
        RequestError::ReadOnly => ErrorCode::READ_ONLY_DEGRADED,
    }
}
