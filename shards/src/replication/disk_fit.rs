//! Keeps a replica that is catching up within its node's disk.
//!
//! A leader takes no more than its followers have room for, but only while they are in sync. One that
//! is behind takes what fits, and then waits. It tells the leader how much it could hold, and gets a
//! snapshot once the leader has no more than that.
//!
//! A node that waits has filled its disk, and must not stop the shards in which it is still in sync.
//! So it leads none, and there too takes only what fits.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Poll;

use mortarmq_storage::record::batches;
use raft::eraftpb::Message;

use super::node::RaftNode;
use super::store::from_raft;
use crate::model::TICK_MS;

/// A replica is catching up once it has been more than so many entries behind for this long.
const CLOSE_ENTRIES: u64 = 4;
const BEHIND_MS: u64 = 1000;
/// After refusing a snapshot, it waits this long before it asks for entries again.
const RETRY_MS: u64 = 2000;
/// A wait is logged once it has lasted this long, and again at this interval.
const BRIEF_MS: u64 = 1000;
const REMIND_MS: u64 = 60_000;
/// How long the fetching of a snapshot waits for room before it is given up.
const FETCH_WAIT_TICKS: u64 = 2000 / TICK_MS;

/// How much more the replica may write. The tasks that fetch a snapshot share it.
#[derive(Default)]
pub(super) struct Allowance {
    bytes: Cell<u64>,
    /// What those tasks are writing, which the log does not count yet.
    writing_bytes: Cell<u64>,
    ticks: Cell<u64>,
    /// Whether one of them has given up for lack of room.
    has_run_out: Cell<bool>,
}

impl Allowance {
    fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    fn spend(&self, bytes: u64) {
        self.bytes.update(|left| left.saturating_sub(bytes));
    }

    /// Does a write of so many bytes once there is room, unless that takes too long.
    pub async fn write<T>(&self, bytes: u64, write: impl Future<Output = T>) -> Option<T> {
        let last_tick = self.ticks.get() + FETCH_WAIT_TICKS;
        let is_over = || self.bytes() > 0 || self.ticks.get() >= last_tick;
        std::future::poll_fn(|_| if is_over() { Poll::Ready(()) } else { Poll::Pending }).await;
        if self.bytes() == 0 {
            self.has_run_out.set(true);
            return None;
        }
        self.spend(bytes);
        self.writing_bytes.update(|all| all + bytes);
        let written = write.await;
        self.writing_bytes.update(|all| all - bytes);
        Some(written)
    }
}

pub(super) struct DiskFit {
    pub allowance: Rc<Allowance>,
    /// What its whole node may still store. It is negative beyond the watermark.
    headroom_bytes: i64,
    /// Whether any replica of its node waits. The leaders then no longer heed that node's room.
    pub node_lacks_room: bool,
    /// The size of the last snapshot that it began to fetch.
    admitted_bytes: u64,
    close_ms: Option<u64>,
    wait: Option<Wait>,
}

/// What did not fit.
#[derive(Clone, Copy)]
enum Refused {
    Entries { bytes: u64 },
    Snapshot { at_ms: u64 },
}

struct Wait {
    refused: Refused,
    /// The last time at which there was still no room.
    seen_ms: u64,
    log_ms: u64,
    is_logged: bool,
}

impl DiskFit {
    /// There is no limit until [`DiskFit::set_room`] gives one.
    pub fn new() -> Self {
        let allowance = Rc::new(Allowance { bytes: u64::MAX.into(), ..Allowance::default() });
        Self {
            allowance,
            headroom_bytes: i64::MAX,
            node_lacks_room: false,
            admitted_bytes: 0,
            close_ms: None,
            wait: None,
        }
    }

    /// `own_bytes` leaves out the entries that are not written yet, so it may be too high unless the
    /// log `is_quiet`.
    pub fn set_room(&mut self, own_bytes: u64, headroom_bytes: i64, is_quiet: bool) {
        let Allowance { bytes, writing_bytes, .. } = &*self.allowance;
        let own_bytes = own_bytes.saturating_sub(writing_bytes.get());
        bytes.update(|left| if is_quiet { own_bytes } else { own_bytes.min(left) });
        self.headroom_bytes = headroom_bytes;
    }

    /// How many bytes of messages it could hold, in place of those that it has.
    pub fn fitting_bytes(&self, node: &RaftNode) -> u64 {
        // Its files can take more than their messages. If so, only a smaller snapshot will do.
        let most =
            if self.allowance.has_run_out.get() { self.admitted_bytes / 4 * 3 } else { u64::MAX };
        node.log().held_bytes().min(most).saturating_add_signed(self.headroom_bytes)
    }

    /// Whether the leader is to send nothing.
    pub fn is_waiting(&self, now_ms: u64) -> bool {
        self.wait.as_ref().is_some_and(|wait| match wait.refused {
            Refused::Entries { bytes } => self.allowance.bytes() < bytes,
            Refused::Snapshot { at_ms } => now_ms < at_ms + RETRY_MS,
        })
    }

    /// Whether it has waited for long enough to say so.
    pub fn lacks_room(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_logged)
    }

    /// Whether it may take the entries of an append. Those without messages always fit.
    pub fn admits(&mut self, append: &Message, node: &RaftNode) -> bool {
        let now_ms = node.now.ms();
        // Raft rejects this one by itself.
        if append.index > node.last_index() {
            return true;
        }
        let is_at_head =
            append.index + append.entries.len() as u64 + CLOSE_ENTRIES >= append.commit;
        if is_at_head {
            self.close_ms = Some(now_ms);
        }
        let is_close = self.close_ms.is_some_and(|close_ms| now_ms <= close_ms + BEHIND_MS);
        if is_close && !self.node_lacks_room {
            self.wait = None;
            return true;
        }
        let payloads = || append.entries.iter().map(|entry| from_raft(entry.clone()).payload);
        let bytes = payloads().map(|payload| payload.len() as u64).sum();
        if self.allowance.bytes() < bytes && payloads().any(|it| batches(&it).next().is_some()) {
            self.begin_wait(Refused::Entries { bytes }, now_ms);
            return false;
        }
        self.wait.take_if(|_| is_at_head);
        self.allowance.spend(bytes);
        true
    }

    /// Whether it may fetch a snapshot that has so many bytes of messages.
    pub fn admits_snapshot(&mut self, bytes: u64, node: &RaftNode) -> bool {
        let fits = bytes <= self.fitting_bytes(node);
        if fits {
            self.admitted_bytes = bytes;
            self.allowance.has_run_out.set(false);
        } else {
            self.begin_wait(Refused::Snapshot { at_ms: node.now.ms() }, node.now.ms());
        }
        fits
    }

    /// It has all of a snapshot. No more entries may come, so nothing else would end the wait.
    pub fn end_wait(&mut self) {
        self.wait = None;
        self.allowance.has_run_out.set(false);
    }

    fn begin_wait(&mut self, refused: Refused, now_ms: u64) {
        let new = Wait { refused, seen_ms: now_ms, log_ms: now_ms + BRIEF_MS, is_logged: false };
        let wait = self.wait.get_or_insert(new);
        (wait.refused, wait.seen_ms) = (refused, now_ms);
    }

    /// Returns whether it has just logged that there is no room.
    pub fn tick(&mut self, node: &RaftNode) -> bool {
        self.allowance.ticks.update(|ticks| ticks + 1);
        let now_ms = node.now.ms();
        if !self.is_waiting(now_ms) || node.is_leader() {
            self.wait.take_if(|wait| now_ms > wait.seen_ms + RETRY_MS);
            return false;
        }
        let Some(wait) = &mut self.wait else { return false };
        wait.seen_ms = now_ms;
        let is_due = now_ms >= wait.log_ms;
        if is_due {
            (wait.log_ms, wait.is_logged) = (now_ms + REMIND_MS, true);
            tracing::warn!(
                log = node.path(),
                "this node has no room to catch up, and waits; free some of its disk, raise its \
                 disk_max_bytes, or consume or delete messages"
            );
        }
        is_due
    }
}
