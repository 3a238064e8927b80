//! PUB, and the result that answers it.

use super::code::Fault;
use super::field::{
    FieldReader, Layout, len16, len32, pack, put_fixed, put_str16, require, unpack,
};
use super::headers::Headers;
use super::limits::{MAX_DEDUP_ID_BYTES, MAX_HEADERS_BYTES, MAX_KEY_BYTES, MAX_VALUE_BYTES};
use super::op::Op;
use super::options::{PublishOptions, PublishedOptions};
use super::routing::KeyHash;

/// Where the two bits of the key hash lie in the flags of a PUB's result.
const KEY_HASH_SHIFT: u8 = 3;

/// PUB: appends a message to a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    /// From DECLARE.
    pub topic_id: u16,
    /// A partition, or [`ANY_PARTITION`](super::ANY_PARTITION).
    pub partition: u16,
    /// Names an idempotent producer; 0 turns deduplication off.
    pub producer_id: u64,
    /// Rises with each of the producer's messages; 0 without a producer id.
    pub producer_seq: u64,
    /// Messages with the same key share a partition. May be empty.
    pub key: &'a [u8],
    /// The message's body.
    pub value: &'a [u8],
    /// Flags and tails.
    pub options: PublishOptions<'a>,
}

impl<'a> Publish<'a> {
    /// Decodes the payload of a frame already known to be a PUB.
    ///
    /// # Errors
    ///
    /// A layout fault.
    #[inline(always)]
    pub fn decode(payload: &'a [u8]) -> Result<Self, Fault> {
        // Passed by name, the function would be called through a shim that is not inlined.
        #[allow(clippy::redundant_closure)]
        let read = FieldReader::whole(
            payload,
            #[inline(always)]
            |r| Self::read(r),
        );
        read.map_err(|text| Fault::layout(Op::Publish, text))
    }

    #[inline(always)]
    pub(super) fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let (topic_id, partition) = (r.u16()?, r.u16()?);
        let (producer_id, producer_seq) = (r.u64()?, r.u64()?);
        let [has_headers, has_delay, has_id] = r.flags()?;
        let (key, value) = (r.str16()?, r.bytes32()?);
        let headers = if has_headers { Headers::read(r)? } else { Headers::EMPTY };
        let delay_ms = if has_delay { r.u64()? } else { 0 };
        let dedup_id = if has_id { r.str16()? } else { &[] };
        require(!has_id || !dedup_id.is_empty(), "the dedup id is empty; give 1 to 128 bytes")?;
        let options = PublishOptions { headers, delay_ms, dedup_id };
        let publish = Self { topic_id, partition, producer_id, producer_seq, key, value, options };
        publish.check_caps()?;
        Ok(publish)
    }

    #[inline(always)]
    pub(crate) fn check_caps(&self) -> Result<(), &'static str> {
        let headers_bytes = self.options.headers.as_bytes().len();
        require(self.key.len() <= MAX_KEY_BYTES, "the key is over 255 bytes; shorten or hash it")?;
        require(
            self.options.dedup_id.len() <= MAX_DEDUP_ID_BYTES,
            "the dedup id is over 128 bytes; shorten or hash it",
        )?;
        require(
            headers_bytes <= MAX_HEADERS_BYTES,
            "the headers are over 32 KiB; move some to the value",
        )?;
        require(
            self.value.len() + headers_bytes <= MAX_VALUE_BYTES,
            "the value and headers are over 16,776,192 bytes; split the message",
        )
    }

    /// What chooses its partition: its key, or else its dedup id.
    #[inline]
    pub fn routing_key(&self) -> &'a [u8] {
        if self.key.is_empty() { self.options.dedup_id } else { self.key }
    }

    /// The size of the whole frame, length prefix included.
    #[inline]
    pub fn wire_bytes(&self) -> usize {
        let PublishOptions { headers, delay_ms, dedup_id } = self.options;
        let sized = |tail: &[u8]| if tail.is_empty() { 0 } else { 2 + tail.len() };
        let tails = sized(headers.as_bytes()) + 8 * usize::from(delay_ms > 0) + sized(dedup_id);
        33 + self.key.len() + self.value.len() + tails
    }

    /// Appends the whole frame.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let PublishOptions { headers, delay_ms, dedup_id } = self.options;
        put_fixed!(out, 29;
            len32(self.wire_bytes() - 4), Op::Publish as u8,
            self.topic_id, self.partition, self.producer_id, self.producer_seq,
            pack([!headers.is_empty(), delay_ms > 0, !dedup_id.is_empty()]), len16(self.key.len()),
        );
        out.extend_from_slice(self.key);
        put_fixed!(out, 4; len32(self.value.len()));
        out.extend_from_slice(self.value);
        if !headers.is_empty() {
            put_str16(out, headers.as_bytes());
        }
        if delay_ms > 0 {
            put_fixed!(out, 8; delay_ms);
        }
        if !dedup_id.is_empty() {
            put_str16(out, dedup_id);
        }
    }
}

/// The result of PUB: the message is on stable storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published {
    /// The message's position in its partition, from 1.
    pub sequence: u64,
    /// Always [`DURABILITY_QUORUM`](super::DURABILITY_QUORUM).
    pub durability: u8,
    /// Rises with each change of leader.
    pub leader_epoch: u64,
    /// The partition's highest committed sequence.
    pub commit_seq: u64,
    /// Flags. Bits that this version does not know are ignored.
    pub options: PublishedOptions,
}

impl Published {
    #[inline(always)]
    pub(super) fn read(r: &mut FieldReader<'_>) -> Layout<Self> {
        let (sequence, durability) = (r.u64()?, r.u8()?);
        let (leader_epoch, commit_seq) = (r.u64()?, r.u64()?);
        let flags = r.u8()?;
        let [deduplicated, follower_lag, scheduled] = unpack(flags.into());
        let key_hash = KeyHash::ALL[usize::from(flags >> KEY_HASH_SHIFT & 3)];
        let options = PublishedOptions { deduplicated, follower_lag, scheduled, key_hash };
        Ok(Self { sequence, durability, leader_epoch, commit_seq, options })
    }

    /// Appends the whole OK frame.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let PublishedOptions { deduplicated, follower_lag, scheduled, key_hash } = self.options;
        put_fixed!(out, 36;
            32u32, Op::Ok as u8, Op::Publish as u8, 26u32,
            self.sequence, self.durability, self.leader_epoch, self.commit_seq,
            pack([deduplicated, follower_lag, scheduled]) as u8 | (key_hash as u8) << KEY_HASH_SHIFT,
        );
    }
}
