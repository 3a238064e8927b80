//! MSG, the frame that delivers a message.

use super::field::{FieldReader, Layout, len16, len32, pack, put_fixed, put_str16, unpack};
use super::headers::Headers;
use super::op::Op;
use super::options::MsgOptions;
use super::settle::DeliveryRef;

/// MSG: one delivery of a message to a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Msg<'a> {
    /// What an ACK or NACK of this delivery must repeat.
    pub delivery: DeliveryRef,
    /// The attempts spent on the message, plus one.
    pub attempt: u16,
    /// As published.
    pub producer_id: u64,
    /// As published.
    pub producer_seq: u64,
    /// As published.
    pub key: &'a [u8],
    /// As published.
    pub value: &'a [u8],
    /// Tails. Those that this version does not know are skipped.
    pub options: MsgOptions<'a>,
}

impl<'a> Msg<'a> {
    #[inline(always)]
    pub(super) fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let (subscription_id, topic_id, partition) = (r.u16()?, r.u16()?, r.u16()?);
        let (sequence, delivery_id, attempt) = (r.u64()?, r.u64()?, r.u16()?);
        let (ownership_epoch, producer_id, producer_seq) = (r.u64()?, r.u64()?, r.u64()?);
        let flags = r.u16()?;
        let (key, value) = (r.str16()?, r.bytes32()?);
        let [has_headers, has_timestamp] = unpack(flags);
        let options = MsgOptions {
            headers: if has_headers { Headers::read(r)? } else { Headers::EMPTY },
            appended_unix_us: if has_timestamp { Some(r.u64()?) } else { None },
        };
        // Tails come in the order of their bits, so a newer broker's are all at the end.
        if flags >> 2 != 0 {
            r.rest();
        }
        let delivery = DeliveryRef {
            subscription_id,
            topic_id,
            partition,
            sequence,
            delivery_id,
            ownership_epoch,
        };
        Ok(Self { delivery, attempt, producer_id, producer_seq, key, value, options })
    }

    /// The size of the whole frame, length prefix included.
    #[inline]
    pub fn wire_bytes(&self) -> usize {
        let headers = self.options.headers.as_bytes();
        let headers_tail = if headers.is_empty() { 0 } else { 2 + headers.len() };
        let timestamp_tail = if self.options.appended_unix_us.is_some() { 8 } else { 0 };
        61 + self.key.len() + self.value.len() + headers_tail + timestamp_tail
    }

    /// Appends the whole frame.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let Self { delivery: d, options, .. } = self;
        put_fixed!(out, 57;
            len32(self.wire_bytes() - 4), Op::Msg as u8,
            d.subscription_id, d.topic_id, d.partition, d.sequence, d.delivery_id,
            self.attempt, d.ownership_epoch, self.producer_id, self.producer_seq,
            pack([!options.headers.is_empty(), options.appended_unix_us.is_some()]),
            len16(self.key.len()),
        );
        out.extend_from_slice(self.key);
        put_fixed!(out, 4; len32(self.value.len()));
        out.extend_from_slice(self.value);
        if !self.options.headers.is_empty() {
            put_str16(out, self.options.headers.as_bytes());
        }
        if let Some(appended_unix_us) = self.options.appended_unix_us {
            put_fixed!(out, 8; appended_unix_us);
        }
    }
}
