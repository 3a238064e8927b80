//! Delivery to groups: leases, retries and dead letters.
//!
//! The `ack_state` is what is replicated of one group in one partition. The leader builds a `cursor`
//! from each, and `dispatch` gives the cursors their turns by the group's `rules`.

mod ack_state;
mod cursor;
mod dispatch;
pub mod letter;
mod messages;
mod rules;
mod unread;

pub(crate) use self::ack_state::AckState;
pub(crate) use self::cursor::{Cursor, ReadResult};
pub(crate) use self::dispatch::Dispatcher;
pub use self::messages::{CreditGrant, Next, Notice, NoticeKind, Run};
pub use self::rules::{
    CommittedOffset, FailReason, GroupKind, GroupRules, Properties, RulesChange, Seek, Start,
    Tries, Window,
};
