//! SQS's calls, each an async function from its JSON to its answer's.

mod batch;
mod call;
mod listings;
mod moves;
mod queues;
mod receive;
mod send;
mod settle;
mod tags;
#[cfg(test)]
mod tests;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::call::Call;
use self::settle::{deletion, hiding};
use super::fault::{Code, Outcome};
use super::json::parse;

pub async fn serve(call: &Call<'_>, action: &str, body: &[u8]) -> Outcome<String> {
    match action {
        "SendMessage" => answer(body, |json| send::one(call, json)).await,
        "SendMessageBatch" => answer(body, |json| send::batch(call, json)).await,
        "ReceiveMessage" => answer(body, |json| receive::receive(call, json)).await,
        "DeleteMessage" => answer(body, |json| settle::one(call, json, deletion)).await,
        "DeleteMessageBatch" => answer(body, |json| settle::batch(call, json, deletion)).await,
        "ChangeMessageVisibility" => answer(body, |json| settle::one(call, json, hiding)).await,
        "ChangeMessageVisibilityBatch" => {
            answer(body, |json| settle::batch(call, json, hiding)).await
        }
        "CreateQueue" => answer(body, |json| queues::create(call, json)).await,
        "DeleteQueue" => answer(body, |json| queues::delete(call, json)).await,
        "PurgeQueue" => answer(body, |json| queues::purge(call, json)).await,
        "GetQueueAttributes" => answer(body, |json| queues::get_attributes(call, json)).await,
        "SetQueueAttributes" => answer(body, |json| queues::set_attributes(call, json)).await,
        "GetQueueUrl" => answer(body, |json| listings::url(call, json)).await,
        "ListQueues" => answer(body, |json| listings::queues(call, json)).await,
        "ListDeadLetterSourceQueues" => answer(body, |json| listings::sources(call, json)).await,
        "TagQueue" => answer(body, |json| tags::tag(call, json)).await,
        "UntagQueue" => answer(body, |json| tags::untag(call, json)).await,
        "ListQueueTags" => answer(body, |json| tags::list(call, json)).await,
        "StartMessageMoveTask" => answer(body, |json| moves::start(call, json)).await,
        "CancelMessageMoveTask" => answer(body, |json| moves::cancel(call, json)).await,
        "ListMessageMoveTasks" => answer(body, |json| moves::list(call, json)).await,
        "AddPermission" | "RemovePermission" => Err(Code::UnsupportedOperation
            .because("this server would not enforce a policy; use tokens' grants")),
        _ => Err(Code::InvalidAction
            .because("X-Amz-Target names no call of SQS's; send one such as AmazonSQS.ListQueues")),
    }
}

async fn answer<Request: DeserializeOwned, Answer: Serialize>(
    body: &[u8],
    handler: impl AsyncFnOnce(Request) -> Outcome<Answer>,
) -> Outcome<String> {
    // Each is boxed, or a connection would keep room for the largest.
    let answer = Box::pin(handler(parse(body)?)).await?;
    Ok(serde_json::to_string(&answer).expect("plain data always encodes"))
}
