//! Any bytes get HTTP or nothing, a call that is refused stores nothing, and there is never a
//! panic.

#![no_main]

const CALLS: &str = "SendMessage SendMessageBatch ReceiveMessage DeleteMessage DeleteMessageBatch \
    ChangeMessageVisibility ChangeMessageVisibilityBatch CreateQueue DeleteQueue PurgeQueue \
    GetQueueAttributes SetQueueAttributes GetQueueUrl ListQueues ListDeadLetterSourceQueues TagQueue \
    UntagQueue ListQueueTags StartMessageMoveTask CancelMessageMoveTask ListMessageMoveTasks";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [call, rest @ ..] = input else { return };
    let call = CALLS.split(' ').nth(usize::from(call % 32));
    let head = call.map(|call| {
        format!(
            "POST / HTTP/1.1\r\nx-amz-target: AmazonSQS.{call}\r\ncontent-length: {}\r\n\r\n",
            rest.len()
        )
    });
    let (response, stored) =
        mortarmq::listener::exchange_sqs(&[head.unwrap_or_default().as_bytes(), rest].concat());
    assert!(response.is_empty() || response.starts_with(b"HTTP/1."));
    assert!(call.is_none() || stored == 0 || response.starts_with(b"HTTP/1.1 200"));
});
