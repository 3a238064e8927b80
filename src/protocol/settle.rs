//! The frames that end a delivery: ACK and NACK.

use bytes::BufMut;

use super::field::{FieldReader, Layout, pack, put_fixed, put_str16, require};
use super::fixed::{Fixed, byte_enum};
use super::limits::MAX_DETAIL_BYTES;
use super::op::Op;
use super::options::{AckOptions, NackOptions};

/// The flag of ACK whose tail is `earlier`.
const SPAN: u16 = 1 << 8;

/// Names one delivery of one message. MSG brings it; ACK and NACK repeat it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeliveryRef {
    /// From SUB.
    pub subscription_id: u16,
    /// The message's topic.
    pub topic_id: u16,
    /// The message's partition.
    pub partition: u16,
    /// The message's position in its partition.
    pub sequence: u64,
    /// Rises with each delivery in the partition, and never repeats.
    pub delivery_id: u64,
    /// Changes whenever the partition changes owner.
    pub ownership_epoch: u64,
}

impl DeliveryRef {
    #[inline(always)]
    fn read(r: &mut FieldReader<'_>) -> Layout<Self> {
        Ok(Self {
            subscription_id: r.u16()?,
            topic_id: r.u16()?,
            partition: r.u16()?,
            sequence: r.u64()?,
            delivery_id: r.u64()?,
            ownership_epoch: r.u64()?,
        })
    }

    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) {
        put_fixed!(out, 30;
            self.subscription_id, self.topic_id, self.partition,
            self.sequence, self.delivery_id, self.ownership_epoch,
        );
    }
}

/// ACK: settles a delivery, or renews its lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    /// From MSG.
    pub delivery: DeliveryRef,
    /// Flags and tails.
    pub options: AckOptions,
}

impl Ack {
    #[inline(always)]
    pub(super) fn read(r: &mut FieldReader<'_>) -> Layout<Self> {
        let delivery = DeliveryRef::read(r)?;
        let options = match r.u16()? {
            flags @ 0..4 => AckOptions::NONE.progress(flags & 1 != 0).cumulative(flags & 2 != 0),
            SPAN => AckOptions::NONE.earlier(r.u8()?),
            _ => return Err("the flags are unknown; set bits 0 and 1, or else bit 8 alone"),
        };
        Ok(Self { delivery, options })
    }

    /// Appends the whole frame.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let AckOptions { progress, cumulative, earlier } = self.options;
        put_fixed!(out, 5; 33 + u32::from(earlier > 0), Op::Ack as u8);
        self.delivery.write(out);
        put_fixed!(out, 2; pack([progress, cumulative]) | if earlier > 0 { SPAN } else { 0 });
        out.extend((earlier > 0).then_some(earlier));
    }
}

byte_enum! {
    /// Why a consumer gives a delivery back.
    NackReason {
        /// Another attempt may succeed.
        Retry = 0,
        /// No attempt will succeed: dead-letter the message now.
        Terminal = 1,
        /// The message cannot be understood: dead-letter it now.
        Poison = 2,
    }
    else "the reason is unknown; send 0 (retry), 1 (terminal) or 2 (poison)"
}

/// NACK: gives a delivery back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nack {
    /// From MSG.
    pub delivery: DeliveryRef,
    /// Decides between a retry and a dead letter.
    pub reason: NackReason,
    /// Flags and tails.
    pub options: NackOptions,
}

impl Nack {
    pub(super) fn read<'a>(r: &mut FieldReader<'a>) -> Layout<(Self, Option<&'a [u8]>)> {
        let delivery = DeliveryRef::read(r)?;
        let reason = NackReason::read(r)?;
        let [has_delay, release, has_detail] = r.flags()?;
        let delay_ms = if has_delay { Some(r.u32()?) } else { None };
        let detail = has_detail.then(|| r.str16()).transpose()?;
        require(
            detail.is_none_or(|text| text.len() <= MAX_DETAIL_BYTES),
            "the detail is over 1 KiB; cut it",
        )?;
        Ok((Self { delivery, reason, options: NackOptions { delay_ms, release } }, detail))
    }

    pub(super) fn write(&self, detail: Option<&[u8]>, out: &mut Vec<u8>) {
        let NackOptions { delay_ms, release } = self.options;
        self.delivery.write(out);
        put_fixed!(out, 3; self.reason as u8, pack([delay_ms.is_some(), release, detail.is_some()]));
        if let Some(delay_ms) = delay_ms {
            out.put_u32(delay_ms);
        }
        if let Some(text) = detail {
            put_str16(out, text);
        }
    }
}
