//! Messages that are not due yet. They wait in buckets, whose list is the `state`, and the leader's
//! `scheduler` moves them on in time.

mod envelope;
mod scheduler;
mod seqs;
mod state;

pub use self::envelope::Delayed;
pub use self::scheduler::Scheduler;
pub use self::seqs::ScheduledSeqs;
pub use self::state::{Bucket, Purge, Schedule, Slot};
