//! `topics create` and `topics configure`, which can take more than one request.

use jiff::Timestamp;
use mortarmq::protocol::{NameError, validate_topic};
use mortarmq_shards::mail::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::{Hashes, KeyEvent};
use serde_json::json;

use super::grammar::ConfigureTopic;
use super::query::outline;
use super::replies;
use super::step::{Outcome, ask};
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
    let request = AdminRequest::ConfigureTopic(settings.topic.clone(), settings.change()?);
    ask!(request, AdminAnswer::Limits(limits) => {
        let mut reply = stats::limits(&limits);
        let Some(hash) = settings.key_hash else { return replies::reply(&reply) };
        reply["key_hash"] = json!(hash);
        outline(settings.topic, move |outline| {
            let event = KeyEvent::Set(Hashes::only(hash as usize), Timestamp::now().as_millisecond() as u64);
            ask!(AdminRequest::Keys(outline.route.topic, event), AdminAnswer::Keys { .. } => {
                replies::reply(&reply)
            })
        })
    })
}
