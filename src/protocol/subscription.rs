//! The frames of a subscription's life: joining, pulling, credit, rebalancing and leaving.

use super::field::{FieldReader, Layout, len16, pack, put_fixed, put_str16, require};
use super::fixed::{Fixed, byte_enum, fixed_struct};
use super::limits::{ANY_PARTITION, MAX_NAME_BYTES};
use super::options::SubscribeOptions;

byte_enum! {
    /// Where a new group starts. An existing group keeps its position.
    Start {
        /// At the oldest retained message.
        Earliest = 0,
        /// At the next new message.
        Latest = 1,
    }
    else "the start is unknown; send 0 (earliest) or 1 (latest)"
}

/// SUB: joins a group, and creates it if need be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscribe<'a> {
    /// Decoding checks only its length. See [`validate_group`](super::validate_group).
    pub group: &'a [u8],
    /// From DECLARE.
    pub topic_id: u16,
    /// Where the group starts, if it is new.
    pub start: Start,
    /// The window in messages; 0 means the broker's default.
    pub credit_count: u16,
    /// The window in value bytes; 0 means 8 KiB for each message of the count.
    pub credit_bytes: u32,
    /// Flags.
    pub options: SubscribeOptions,
}

impl<'a> Subscribe<'a> {
    pub(super) fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let (group, topic_id) = (r.str16()?, r.u16()?);
        require(group.len() <= MAX_NAME_BYTES, "the group name is over 255 bytes; shorten it")?;
        require(r.u16()? == ANY_PARTITION, "the broker assigns partitions; send partition 0xFFFF")?;
        let start = Start::read(r)?;
        let (credit_count, credit_bytes) = (r.u16()?, r.u32()?);
        let [stream, shared] = r.flags()?;
        let options = SubscribeOptions { stream, shared };
        Ok(Self { group, topic_id, start, credit_count, credit_bytes, options })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_str16(out, self.group);
        put_fixed!(out, 13;
            self.topic_id, ANY_PARTITION, self.start as u8,
            self.credit_count, self.credit_bytes, pack([self.options.stream, self.options.shared]),
        );
    }
}

fixed_struct! {
    /// The result of SUB.
    Subscribed {
        /// Names the subscription on this connection.
        subscription_id: u16,
        /// Names the member in its group.
        member_id: u64,
        /// Rises when a member joins or leaves.
        membership_epoch: u32,
        /// Rises when partitions move.
        assignment_epoch: u32,
    }
}

/// PULL: asks for deliveries, which arrive before its OK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pull<'a> {
    /// From SUB. Only its `subscription_id` is checked.
    pub member: Subscribed,
    /// Big-endian epochs. The broker accepts any values.
    pub ownership_epochs: &'a [[u8; 8]],
    /// 0 means no limit but the window.
    pub max_msgs: u16,
    /// 0 means no limit but the window.
    pub max_bytes: u32,
    /// How long to wait when there is nothing to deliver.
    pub wait_ms: u16,
    /// The broker accepts any value.
    pub min_bytes: u32,
}

impl<'a> Pull<'a> {
    pub(super) fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let member = Subscribed::read(r)?;
        let epochs = usize::from(r.u16()?);
        Ok(Self {
            member,
            ownership_epochs: r.take(epochs * 8)?.as_chunks().0,
            max_msgs: r.u16()?,
            max_bytes: r.u32()?,
            wait_ms: r.u16()?,
            min_bytes: r.u32()?,
        })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        self.member.write(out);
        put_fixed!(out, 2; len16(self.ownership_epochs.len()));
        out.extend_from_slice(self.ownership_epochs.as_flattened());
        put_fixed!(out, 12; self.max_msgs, self.max_bytes, self.wait_ms, self.min_bytes);
    }
}

byte_enum! {
    /// What a HEARTBEAT says.
    MemberState {
        /// The member stays.
        Active = 0,
        /// The member leaves, and releases its deliveries.
        Leave = 1,
    }
    else "the state is unknown; send 0 (active) or 1 (leave)"
}

fixed_struct! {
    /// HEARTBEAT: stays in a group, or leaves it.
    Heartbeat {
        /// From SUB. Only its `subscription_id` is checked.
        member: Subscribed,
        /// Staying or leaving.
        state: MemberState,
    }
}

byte_enum! {
    /// Which way a partition moves.
    NoticeKind {
        /// To this member.
        Assign = 0,
        /// Away from this member.
        Revoke = 1,
    }
    else "the notice kind is unknown; send 0 (assign) or 1 (revoke)"
}

fixed_struct! {
    /// NOTICE: a partition changes owner.
    Notice {
        /// What CONTROL_ACK repeats.
        notice_id: u64,
        /// Which way the partition moves.
        kind: NoticeKind,
        /// The broker's number for the group.
        group_id: u16,
        /// Rises when a member joins or leaves.
        membership_epoch: u32,
        /// Rises when partitions move.
        assignment_epoch: u32,
        /// The epoch that begins, or ends.
        ownership_epoch: u64,
        /// The partition's topic.
        topic_id: u16,
        /// The partition that moves.
        partition: u16,
        /// The member that gains or loses it.
        member_id: u64,
    }
}

impl Notice {
    /// The CONTROL_ACK that answers this notice.
    pub fn answer(&self, result: ControlResult) -> ControlAck {
        ControlAck {
            notice_id: self.notice_id,
            kind: self.kind,
            group_id: self.group_id,
            membership_epoch: self.membership_epoch,
            assignment_epoch: self.assignment_epoch,
            ownership_epoch: self.ownership_epoch,
            result,
        }
    }
}

byte_enum! {
    /// How a member took a notice.
    ControlResult {
        /// It did as told.
        Ok = 0,
        /// It had seen a later notice.
        Stale = 1,
        /// It failed.
        Error = 2,
    }
    else "the result is unknown; send 0 (ok), 1 (stale) or 2 (error)"
}

fixed_struct! {
    /// CONTROL_ACK: answers a notice. For a revoke, it releases the partition's deliveries.
    ControlAck {
        /// From NOTICE.
        notice_id: u64,
        /// From NOTICE.
        kind: NoticeKind,
        /// From NOTICE.
        group_id: u16,
        /// From NOTICE.
        membership_epoch: u32,
        /// From NOTICE.
        assignment_epoch: u32,
        /// From NOTICE.
        ownership_epoch: u64,
        /// How the member took it.
        result: ControlResult,
    }
}

byte_enum! {
    /// How CREDIT changes the window.
    CreditMode {
        /// To these values, read as in SUB.
        Set = 0,
        /// By these values, saturating.
        Add = 1,
    }
    else "the mode is unknown; send 0 (set) or 1 (add)"
}

fixed_struct! {
    /// CREDIT: resizes a subscription's window.
    Credit {
        /// From SUB.
        subscription_id: u16,
        /// The broker accepts any value.
        membership_epoch: u32,
        /// The broker accepts any value.
        ownership_epoch: u64,
        /// Set or add.
        mode: CreditMode,
        /// Messages.
        count: u16,
        /// Value bytes.
        bytes: u32,
    }
}

fixed_struct! {
    /// The result of CREDIT: the window after the change.
    CreditWindow {
        /// Messages that may still be delivered.
        free_count: u16,
        /// Value bytes that may still be delivered.
        free_bytes: u32,
        /// Messages delivered, whose credit has not come back.
        in_flight_count: u16,
        /// The value bytes of those messages.
        in_flight_bytes: u32,
        /// Rises with each change of the window.
        credit_epoch: u64,
    }
}
