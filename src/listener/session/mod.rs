//! What the session of any protocol is built from. Nothing here has a socket or a timer, so a
//! session can be tested in virtual time.

// What a protocol implements.
pub mod traits;

// Parts of one session.
pub mod buffers;
pub mod login;
pub mod port;
pub mod timeouts;

// Parts that the sessions of one executor share, through their `Context`.
pub mod budget;
pub mod catalog;
pub mod context;
pub mod destinations;
pub mod keys;
pub mod outbox;
pub mod random;

// Parts that all executors share.
pub mod shared;
pub mod table;
