//! DeleteMessage and ChangeMessageVisibility, and their batch forms.

use mortarmq_shards::partition::publish::AckKind;
use serde::Deserialize;

use super::batch::{BatchRequest, BatchResults, entries, results};
use super::call::{Call, Done};
use crate::auth::Grant;
use crate::listener::sqs::attributes::VISIBILITY_MAX_S;
use crate::listener::sqs::fault::{Code, Outcome, invalid, required, within};
use crate::listener::sqs::handle::Seal;
use crate::listener::sqs::queue::Queue;
use crate::listener::sqs::writes::ShardWrites;

/// A single call, or an entry of a batch.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settle {
    queue_url: Option<String>,
    id: Option<String>,
    receipt_handle: Option<String>,
    visibility_timeout: Option<i64>,
}

/// It is given how long ago the message was received, in milliseconds.
type AckKindOf = fn(&Settle, u64) -> Outcome<AckKind>;

pub fn deletion(_: &Settle, _: u64) -> Outcome<AckKind> {
    Ok(AckKind::Ack { cumulative: false })
}

pub fn hiding(settle: &Settle, age_ms: u64) -> Outcome<AckKind> {
    let seconds = within("VisibilityTimeout", settle.visibility_timeout, 0, VISIBILITY_MAX_S)?;
    let seconds = required("VisibilityTimeout", seconds)?;
    match seconds == 0 || age_ms / 1000 + seconds <= VISIBILITY_MAX_S {
        true => Ok(AckKind::Hold(seconds as u32 * 1000)),
        false => Err(invalid(
            "VisibilityTimeout would hide the message for over 12 hours since it was received",
        )),
    }
}

async fn settle(
    call: &Call<'_>,
    queue: &Queue,
    all: &[Settle],
    ack_kind_of: AckKindOf,
) -> Vec<Outcome<Done>> {
    let (seal, mut writes) = (Seal::of(queue), ShardWrites::default());
    let stage = |settle: &Settle| {
        let text = required("ReceiptHandle", settle.receipt_handle.as_ref())?;
        let handle = seal.as_ref().and_then(|seal| seal.open(text));
        let Some((handle, shard)) = handle.zip(handle.and_then(|handle| handle.shard(queue)))
        else {
            let why =
                "this queue gave out no such receipt handle; pass the one from ReceiveMessage";
            return Err(Code::ReceiptHandleIsInvalid.because(why));
        };
        let age_ms = call.port.unix_ms().saturating_sub(handle.received_ms);
        ack_kind_of(settle, age_ms).map(|ack_kind| writes.settle(shard, handle, ack_kind))
    };
    let staged: Vec<Outcome> = all.iter().map(stage).collect();
    let mut outcomes = writes.commit(call.port).await.into_iter();
    let finish = |staged: Outcome| {
        staged?;
        outcomes.next().expect("each has an outcome")?;
        Ok(Done {})
    };
    staged.into_iter().map(finish).collect()
}

pub async fn one(call: &Call<'_>, mut request: Settle, ack_kind_of: AckKindOf) -> Outcome<Done> {
    let queue = call.queue(request.queue_url.take(), Grant::Consume).await?;
    settle(call, &queue, &[request], ack_kind_of).await.remove(0)
}

pub async fn batch(
    call: &Call<'_>,
    request: BatchRequest<Settle>,
    ack_kind_of: AckKindOf,
) -> Outcome<BatchResults<Done>> {
    let queue = call.queue(request.queue_url, Grant::Consume).await?;
    let (ids, all) = entries(request.entries, |entry| entry.id.take())?;
    results(ids, settle(call, &queue, &all, ack_kind_of).await)
}
