//! Delivery to groups: leases, retries and dead letters.
//!
//! The `ack_state` is what is replicated of one group in one partition. The leader builds a `cursor`
//! from each, and `dispatch` gives the cursors their turns by the group's `rules`.

mod ack_state;
mod ack_states;
mod cursor;
mod dispatch;
pub mod letter;
mod messages;
mod rules;
mod stored_leases;
mod unread;

pub(crate) use self::ack_state::AckState;
pub(crate) use self::ack_states::AckStates;
pub(crate) use self::cursor::{Cursor, ReadResult};
pub(crate) use self::dispatch::Dispatcher;
pub use self::messages::{CreditGrant, Next, Notice, NoticeKind, Resume, Run};
pub use self::rules::{
    CommittedOffset, FailReason, GroupKind, GroupRules, Properties, RulesChange, Seek, Start,
    Tries, Window,
};
pub use self::stored_leases::LeaseChanges;
#[cfg(test)]
pub(crate) use self::stored_leases::{StoredHolder, StoredLease};
