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

pub use self::call::Call;
use super::fault::{Code, Outcome};
use super::json::parse;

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
