//! `topics create` and `topics configure`, which can take more than one request.

use mortarmq::protocol::{NameError, validate_topic};
use mortarmq_shards::messages::{AdminAnswer, AdminRequest};

use super::grammar::ConfigureTopic;
use super::step::{Outcome, ask};
use super::{keys, replies};
use crate::observe::stats;

pub fn create(name: String, partitions: u16) -> Outcome {
    let send = |request| ask!(request, AdminAnswer::Topic { route, existed } => replies::created(&route, existed));
    match validate_topic(name.as_bytes()) {
        // Only the catalog knows whether a Kafka client has made a dead-letter topic its own.
        Ok(_) | Err(NameError::Twin) => send(AdminRequest::Declare { name, partitions }),
        Err(misnamed) => {
            ask!(AdminRequest::Directory(Some(vec![name.clone()])), AdminAnswer::Directory(found) => {
                found.topics.first().ok_or(misnamed)?;
                send(AdminRequest::Lookup { name, partitions })
            })
        }
    }
}

pub fn configure(settings: ConfigureTopic) -> Outcome {
    let (change, hash) = (settings.change()?, settings.key_hash);
    let request = AdminRequest::ConfigureTopic(settings.topic.clone(), change);
    if hash.is_none() && change.compacts != Some(true) {
        return ask!(request, AdminAnswer::Limits(limits) => replies::reply(&stats::limits(&limits)));
    }
    keys::inspect(settings.topic, move |inspected| {
        if let Some(hash) = hash
            && change.compacts.unwrap_or(inspected.topic.limits.cleanup.compacts())
        {
            inspected.check_compacted(hash)?;
        }
        ask!(request, AdminAnswer::Limits(limits) => inspected.finish(hash, stats::limits(&limits)))
    })
}
