//! `topics create` and `topics configure`, which can take more than one request.

use mortarmq::protocol::{NameError, validate_topic};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::RequestError;

use super::grammar::ConfigureTopic;
use super::query::ask;
use super::rejected::Outcome;
use super::{keys, replies};
use crate::listener::Port;
use crate::observe::stats;

pub async fn create(port: &Port, name: String, partitions: u16) -> Outcome {
    match validate_topic(name.as_bytes()) {
        // Only the catalog knows whether a Kafka client has made a dead-letter topic its own.
        Ok(_) | Err(NameError::Twin) => {
            let request = AdminRequest::Declare { name, partitions };
            ask!(port, request, AdminAnswer::Topic { route, existed } => replies::created(&route, existed))
        }
        Err(misnamed) => match port.existing(&name, partitions).await {
            Err(RequestError::UnknownTopic) => Err(misnamed.into()),
            found => replies::created(&found?, true),
        },
    }
}

pub async fn configure(port: &Port, settings: ConfigureTopic) -> Outcome {
    let (change, hash) = (settings.change()?, settings.key_hash);
    let request = AdminRequest::ConfigureTopic(settings.topic.clone(), change);
    if hash.is_none() && change.compacts != Some(true) {
        return ask!(port, request, AdminAnswer::Limits(limits) => replies::reply(&stats::limits(&limits)));
    }
    let inspected = keys::inspect(port, &settings.topic).await?;
    if let Some(hash) = hash
        && change.compacts.unwrap_or(inspected.topic.limits.cleanup.compacts())
    {
        inspected.check_compacted(hash)?;
    }
    let limits = ask!(port, request, AdminAnswer::Limits(limits) => limits);
    inspected.finish(port, hash, stats::limits(&limits)).await
}
