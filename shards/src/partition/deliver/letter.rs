//! A dead letter's content: the failed message, with headers that say how it failed.

use super::ack_state::AckState;
use crate::content::message::{Content, Message, each_header, put_header};

/// The headers that a dead letter gains, in order.
pub const DEAD_LETTER_HEADERS: [&str; 5] =
    ["mq-group", "mq-sequence", "mq-attempts", "mq-reason", "mq-failed-unix-ms"];

/// The header that follows them, if the consumer said why it failed.
const DETAIL: &str = "mq-detail";
/// A detail is truncated so that the dead letter's value and own headers stay within what may be
/// published.
const CONTENT_MAX_BYTES: usize = (16 << 20) - 1024;

/// The stored content of the dead letter for a message. The shard's clock is `ahead_us` past the
/// wall clock.
pub(crate) fn letter(
    message: &Message<'_>,
    group: &str,
    ack_state: &AckState,
    ahead_us: i64,
) -> Vec<u8> {
    let tries = ack_state.tries(message.sequence);
    let detail = ack_state.details.get(&message.sequence).map_or(&[][..], |detail| detail);
    let values = [
        group.to_owned(),
        message.sequence.to_string(),
        tries.attempts.to_string(),
        tries.dead_letter.map_or("", <&str>::from).to_owned(),
        tries.at_ms.saturating_add_signed(-ahead_us / 1000).to_string(),
    ];
    let mut headers = message.content.headers.to_vec();
    let room = CONTENT_MAX_BYTES.saturating_sub(headers.len() + message.content.value.len());
    let detail =
        Some((DETAIL, &detail[..detail.len().min(room)])).filter(|header| !header.1.is_empty());
    for (name, value) in
        DEAD_LETTER_HEADERS.into_iter().zip(values.iter().map(String::as_bytes)).chain(detail)
    {
        put_header(&mut headers, name.as_bytes(), value);
    }
    let mut content = Vec::new();
    Content { headers: &headers, ..message.content }.encode(&mut content);
    content
}

/// A dead letter as it was published, and the name of the group that failed it.
pub fn original<'a>(letter: &Content<'a>) -> (Content<'a>, &'a [u8]) {
    let mut headers: Vec<_> = each_header(letter.headers).collect();
    headers.pop_if(|(name, _)| *name == DETAIL.as_bytes());
    let (own, added) = headers.split_at(headers.len().saturating_sub(DEAD_LETTER_HEADERS.len()));
    // An application's own dead letter has other headers at these positions.
    if !added.iter().map(|(name, _)| *name).eq(DEAD_LETTER_HEADERS.map(str::as_bytes)) {
        return (*letter, &[]);
    }
    let own_bytes = own.iter().copied().map(stored_bytes).sum();
    let (_, group) = added[0];
    (Content { headers: &letter.headers[..own_bytes], ..*letter }, group)
}

/// The headers that the broker gave a dead letter, without the detail, which can quote the message.
pub fn labels<'a>(letter: &Content<'a>) -> &'a [u8] {
    let added = &letter.headers[original(letter).0.headers.len()..];
    &added[..each_header(added).take(DEAD_LETTER_HEADERS.len()).map(stored_bytes).sum()]
}

fn stored_bytes((name, value): (&[u8], &[u8])) -> usize {
    3 + name.len() + value.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_applications_own_letter_has_no_group_whatever_its_headers() {
        for count in 0..8 {
            let headers = b"\x01a\0\x01b".repeat(count);
            let letter = Content::new(b"k", &headers, b"v");
            assert_eq!((original(&letter), labels(&letter)), ((letter, &b""[..]), &b""[..]));
        }
    }

    #[test]
    fn a_redrive_removes_only_the_headers_that_the_broker_added() {
        let content = Content::new(b"k", b"\x08mq-group\0\x04mine", b"v");
        let message = Message { sequence: 1, origin: Default::default(), content };
        for detail in [&b""[..], b"why"] {
            let ack_state = AckState { details: [(1, detail.into())].into(), ..Default::default() };
            let stored = letter(&message, "billing", &ack_state, 0);
            let read = Content::take(&mut &stored[..]).unwrap();
            assert_eq!(original(&read), (content, &b"billing"[..]));
        }
    }
}
