//! SQS's calls, each an async function from its JSON to its answer's.

mod batch;
mod listings;
mod moves;
mod queues;
mod receive;
mod send;
mod settle;
mod tags;

use mortarmq_shards::model::{Ownership, QueueName, RequestError};
use serde::{Deserialize, Serialize};

use super::access::Access;
use super::fault::{Code, Outcome, required};
use super::json::parse;
use super::names;
use super::queue::Queue;
use crate::auth::Grant;
use crate::listener::session::port::Port;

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
    fn check(&self, grant: Grant, name: &QueueName) -> Outcome {
        Ok(self.port.token.borrow().check(grant, &name.topic)?)
    }

    async fn named(&self, name: QueueName, grant: Grant) -> Outcome<Queue> {
        self.check(grant, &name)?;
        let queue = Queue::find(self.port, name).await?;
        // What is sent goes to the topic, whichever of its queues is named.
        if grant != Grant::Publish {
            self.check_owner(&queue)?;
        }
        Ok(queue)
    }

    /// The default queue stands for its topic, so it needs only the topic's grants.
    fn check_owner(&self, queue: &Queue) -> Outcome {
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
    async fn may_see(&self, name: &QueueName) -> Outcome<bool> {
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

    async fn queue(&self, url: Option<String>, grant: Grant) -> Outcome<Queue> {
        self.named(names::of_url(&required("QueueUrl", url)?), grant).await
    }

    fn url(&self, name: &QueueName) -> String {
        names::url(&format!("{}://{}", self.scheme, self.host), name)
    }
}

/// The answer that has no fields.
#[derive(Serialize)]
pub struct Done {}

/// A request that only names a queue.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Named {
    queue_url: Option<String>,
}

pub async fn serve(call: &Call<'_>, action: &str, body: &[u8]) -> Outcome<String> {
    // Each is boxed, or a connection would keep room for the largest.
    macro_rules! calls {
        ($($name:literal => $function:path,)+) => {
            match action {
                $($name => Ok(serde_json::to_string(&Box::pin($function(call, parse(body)?)).await?).expect("plain data always encodes")),)+
                "AddPermission" | "RemovePermission" => {
                    Err(Code::UnsupportedOperation.because("this server would not enforce a policy; use tokens' grants"))
                }
                _ => Err(Code::InvalidAction.because("X-Amz-Target names no call of SQS's; send one such as AmazonSQS.ListQueues")),
            }
        };
    }
    calls! {
        "SendMessage" => send::one,
        "SendMessageBatch" => send::batch,
        "ReceiveMessage" => receive::receive,
        "DeleteMessage" => settle::delete,
        "DeleteMessageBatch" => settle::delete_batch,
        "ChangeMessageVisibility" => settle::hide,
        "ChangeMessageVisibilityBatch" => settle::hide_batch,
        "CreateQueue" => queues::create,
        "DeleteQueue" => queues::delete,
        "PurgeQueue" => queues::purge,
        "GetQueueAttributes" => queues::get_attributes,
        "SetQueueAttributes" => queues::set_attributes,
        "GetQueueUrl" => listings::url,
        "ListQueues" => listings::queues,
        "ListDeadLetterSourceQueues" => listings::sources,
        "TagQueue" => tags::tag,
        "UntagQueue" => tags::untag,
        "ListQueueTags" => tags::list,
        "StartMessageMoveTask" => moves::start,
        "CancelMessageMoveTask" => moves::cancel,
        "ListMessageMoveTasks" => moves::list,
    }
}
