//! What every call has of its request, and how it finds a queue that its token may use.

use mortarmq_shards::model::{Ownership, RequestError};
use mortarmq_shards::queues::QueueName;
use serde::{Deserialize, Serialize};

use crate::auth::Grant;
use crate::listener::session::Port;
use crate::listener::sqs::access::Access;
use crate::listener::sqs::fault::{Outcome, required};
use crate::listener::sqs::names;
use crate::listener::sqs::queue::Queue;

/// What a call knows of its request, besides the body.
pub struct Call<'a> {
    pub port: &'a Port,
    pub access: &'a Access,
    /// Whether a long poll should end, because the client has left or the connection is closing.
    pub is_abandoned: &'a dyn Fn() -> bool,
    pub scheme: &'a str,
    pub host: &'a str,
    pub region: &'a str,
}

impl Call<'_> {
    pub fn check(&self, grant: Grant, name: &QueueName) -> Outcome {
        Ok(self.port.token.borrow().check(grant, &name.topic)?)
    }

    pub async fn named(&self, name: QueueName, grant: Grant) -> Outcome<Queue> {
        self.check(grant, &name)?;
        let queue = Queue::find(self.port, name).await?;
        // What is sent goes to the topic, whichever of its queues is named.
        if grant != Grant::Publish {
            self.check_owner(&queue)?;
        }
        Ok(queue)
    }

    /// The default queue stands for its topic, so it needs only the topic's grants.
    pub fn check_owner(&self, queue: &Queue) -> Outcome {
        if queue.name.group == names::DEFAULT_GROUP {
            return Ok(());
        }
        Ok(self.port.token().principal.check_group(&Ownership {
            group: queue.name.group.clone(),
            owner: queue.owner().map(str::to_owned),
            topics: vec![queue.route().name.clone()],
        })?)
    }

    /// Whether an answer may name a queue that the request did not.
    pub async fn may_see(&self, name: &QueueName) -> Outcome<bool> {
        let sees_topic = self.check(Grant::See, name).is_ok();
        if !sees_topic || name.group == names::DEFAULT_GROUP {
            return Ok(sees_topic);
        }
        match Queue::find(self.port, name.clone()).await {
            Ok(queue) => Ok(self.check_owner(&queue).is_ok()),
            // A queue that is gone has no owner.
            Err(RequestError::UnknownTopic | RequestError::UnknownGroup) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn queue(&self, url: Option<String>, grant: Grant) -> Outcome<Queue> {
        self.named(names::of_url(&required("QueueUrl", url)?), grant).await
    }

    pub fn url(&self, name: &QueueName) -> String {
        names::url(&format!("{}://{}", self.scheme, self.host), name)
    }
}

#[derive(Serialize)]
pub struct Done {}

/// A request that only names a queue.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Named {
    pub queue_url: Option<String>,
}
