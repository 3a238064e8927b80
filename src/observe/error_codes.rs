//! The number by which each refusal is known outside the node, in ERR frames and in `/stats`.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::model::Refusal;

pub fn error_code(refusal: Refusal) -> ErrorCode {
    match refusal {
        Refusal::UnknownTopic => ErrorCode::UNKNOWN_TOPIC,
        Refusal::UnknownPartition => ErrorCode::UNKNOWN_PARTITION,
        Refusal::Damaged(..) => ErrorCode::INTERNAL,
        Refusal::OtherProtocol
        | Refusal::KafkaGroup
        | Refusal::OpenGroup
        | Refusal::IdInUse(_)
        | Refusal::IdRetired(_)
        | Refusal::AddressInUse(_)
        | Refusal::UnknownMember(_)
        | Refusal::LastMember(_)
        | Refusal::NeededVote(_)
        | Refusal::NotJoinable
        | Refusal::ForeignData
        | Refusal::OtherNode(_)
        | Refusal::NoPeer
        | Refusal::CutEnded
        | Refusal::FewerShards(_)
        | Refusal::TooManyForAll
        | Refusal::RetentionOverLimit(..)
        | Refusal::QueueOverLimit(..)
        | Refusal::KeyMissing
        | Refusal::KeysDisagree
        | Refusal::NoSuccessor => ErrorCode::INVALID_REQUEST,
        Refusal::NotOwner => ErrorCode::NOT_PERMITTED,
        Refusal::DeadLetterTopic | Refusal::ReservedName | Refusal::NameCollides => {
            ErrorCode::INVALID_TOPIC
        }
        Refusal::SeqGap => ErrorCode::SEQ_GAP,
        Refusal::SeqExpired | Refusal::StaleEpoch => ErrorCode::SEQ_EXPIRED,
        Refusal::StaleOwner => ErrorCode::STALE_OWNER,
        Refusal::UnknownDelivery | Refusal::DeadLettered => ErrorCode::UNKNOWN_DELIVERY,
        Refusal::GroupFull => ErrorCode::GROUP_MEMBER_LIMIT,
        Refusal::PartitionsMismatch(_) => ErrorCode::TOPIC_EXISTS_MISMATCH,
        Refusal::MetadataReadOnly | Refusal::Claimed | Refusal::Leaderless(_) => {
            ErrorCode::METADATA_READ_ONLY
        }
        Refusal::UnknownGroup => ErrorCode::UNKNOWN_GROUP,
        Refusal::Busy
        | Refusal::Overtaking
        | Refusal::TooManyRefused
        | Refusal::TooManyIds
        | Refusal::TooManyProducers => ErrorCode::BACKPRESSURE,
        Refusal::Quota(_) | Refusal::TooManyMembers | Refusal::TooManyBackups => {
            ErrorCode::QUOTA_EXCEEDED
        }
        Refusal::StorageFull | Refusal::TopicFull => ErrorCode::STORAGE_HIGH_WATERMARK,
        Refusal::ReadOnly => ErrorCode::READ_ONLY_DEGRADED,
        Refusal::NotLeader(_) => ErrorCode::STALE_LEADER_EPOCH,
    }
}
