//! The glommio tasks that accept clients, and move bytes, messages and time in and out of their
//! sessions. They are the same for every protocol.

mod accept;
mod alarms;
mod connection;
mod errand;
mod executor;
mod mailbox;
mod sockets;

pub use self::accept::{AcceptLoops, Protocol};
pub use self::connection::linger;
pub use self::errand::run_errand;
pub use self::executor::Executor;
