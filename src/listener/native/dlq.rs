//! The extra rules for publishing to a dead-letter topic, which is allowed once a Kafka client has
//! made it stand alone.

use mortarmq::protocol::{ErrorCode, Publish};
use mortarmq_shards::content::message::Content;
use mortarmq_shards::model::{DedupId, Origin};
use mortarmq_shards::partition::deliver::letter::original;

use crate::commands::Rejected;

pub fn check(publish: &Publish<'_>) -> Result<(), Rejected> {
    let content = Content::new(publish.key, publish.options.headers.as_bytes(), publish.value);
    let (_, group) = original(&content);
    let problem = if publish.options.delay_ms > 0 {
        "a dead-letter topic takes no scheduled messages; leave out the delay"
    } else if !group.is_empty() {
        // A redrive would copy it into a topic on which its publisher may have no grant.
        "these `mq-` headers mark the broker's own dead letters; rename or remove them"
    } else {
        return Ok(());
    };
    Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, problem))
}

/// The dedup id by which a retry is recognized. A dead-letter topic keeps no producer state,
/// because dead letters carry their original seqs in any order.
#[cold]
pub fn id_of(Origin { producer, seq }: Origin) -> Option<DedupId> {
    (producer != 0).then(|| DedupId::of([producer, seq].map(u64::to_be_bytes).as_flattened()))
}
