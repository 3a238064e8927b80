//! The names that no new topic may have, because of what they mean to Kafka's clients.

pub const DLQ_SUFFIX: &str = ".dlq";

/// Where Kafka keeps its groups' commits.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// Whether Kafka shows a topic of this name as internal.
pub fn is_internal(name: &str) -> bool {
    [OFFSETS_TOPIC, "__transaction_state", "__share_group_state"].contains(&name)
}

/// Whether Kafka keeps this name for itself.
pub fn is_reserved(name: &str) -> bool {
    is_internal(name) || name == "__cluster_metadata"
}

/// Whether Kafka would refuse a new name, since it differs from one of these only in `.` and `_`.
pub fn collides<'a>(name: &str, listed: impl Iterator<Item = &'a str>) -> bool {
    let unify = |byte| if byte == b'.' { b'_' } else { byte };
    listed
        .chain([OFFSETS_TOPIC])
        .any(|other| other != name && other.bytes().map(unify).eq(name.bytes().map(unify)))
}
