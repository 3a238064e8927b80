//! What the session of any protocol is built from. Nothing here has a socket or a timer, so a
//! session can be tested in virtual time.

// What a protocol implements.
mod traits;

// Parts of one session.
mod buffers;
mod login;
mod port;
mod timeouts;

// Parts that the sessions of one executor share, through their `Context`.
mod budget;
mod catalog;
mod context;
mod destinations;
pub mod keys;
mod outbox;
mod random;

// Parts that all executors share.
mod shared;
mod table;

pub use self::budget::{Account, Holding, RESERVE_BYTES};
pub use self::buffers::{ReadBuffer, SCRATCH_BYTES, WriteBuffer};
pub use self::context::Context;
pub use self::destinations::Destination;
pub use self::login::{Login, Withdrawn, hold};
pub use self::outbox::{ListingRequest, Outbound, Outbox};
pub use self::port::{Port, for_each_shard, until};
pub use self::shared::Shared;
pub use self::table::ConnectionTable;
pub use self::timeouts::{Activity, IDLE_MS, LINGER, LOGIN_MS, Timeout, Timeouts};
pub use self::traits::{Framing, Session, Transport};
