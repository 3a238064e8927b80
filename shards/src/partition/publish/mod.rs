//! Publishing. `intake` takes a connection's requests in order, `proposal` gathers them into the next
//! log entry, and `quota` knows when a topic is full. A `fence` keeps a producer's later messages
//! behind one that was refused, and `keys` is what decides a key's partition.

mod fence;
mod intake;
mod keys;
mod messages;
mod proposal;
mod quota;

pub use self::fence::Fence;
pub(crate) use self::fence::FenceTable;
pub(crate) use self::intake::{Intake, PublishTarget, Recall, Waiter, first_outcome};
pub use self::keys::{Hashes, KeyEvent, Keys, Misplaced, Side};
pub use self::messages::{AckKind, Disposition, Extras, Op, Outcome, Publish, Requests};
pub(crate) use self::proposal::Proposal;
pub(crate) use self::quota::{Quotas, Refinement};
