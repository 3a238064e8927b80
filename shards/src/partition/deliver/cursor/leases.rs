//! The deliveries that a cursor has in flight, in the order of their ids.

use std::collections::VecDeque;

use crate::model::MemberId;

/// Deliveries that have ended, whose credit goes back to their holder.
#[derive(Clone, Copy, Debug)]
pub struct Ended {
    pub holder: MemberId,
    pub count: u32,
    pub value_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub id: u64,
    /// 0 once it has ended.
    pub sequence: u64,
    pub deadline_ms: u64,
    pub appended_us: u64,
    pub value_bytes: u32,
}

/// Ended leases stay as tombstones until they reach the front or outnumber the rest.
#[derive(Debug, Default)]
pub struct LeaseList {
    all: VecDeque<Lease>,
    live: usize,
    value_bytes: u64,
    /// No lease ends before this.
    earliest_ms: u64,
    /// The count and value bytes of those that ended since the member was last told.
    ended: (u32, u64),
}

impl LeaseList {
    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    /// How many there are, and the bytes of their values.
    pub fn totals(&self) -> (u64, u64) {
        (self.live as u64, self.value_bytes)
    }

    /// A time before which no lease ends, if there is any.
    pub fn earliest_ms(&self) -> Option<u64> {
        (self.live > 0).then_some(self.earliest_ms)
    }

    /// Those that ended since the last call, if any did.
    pub fn take_ended(&mut self, holder: MemberId) -> Option<Ended> {
        let (count, value_bytes) = std::mem::take(&mut self.ended);
        (count > 0).then_some(Ended { holder, count, value_bytes })
    }

    #[inline]
    pub fn push(&mut self, lease: Lease) {
        assert!(self.all.back().is_none_or(|last| last.id < lease.id), "delivery ids rise");
        if self.live == 0 || lease.deadline_ms < self.earliest_ms {
            self.earliest_ms = lease.deadline_ms;
        }
        self.live += 1;
        self.value_bytes += u64::from(lease.value_bytes);
        self.all.push_back(lease);
    }

    /// The index of the live lease with this id and sequence.
    #[inline]
    pub fn find(&self, id: u64, sequence: u64) -> Option<usize> {
        let at = match self.all.front()? {
            front if front.id == id => 0,
            _ => self.all.binary_search_by_key(&id, |lease| lease.id).ok()?,
        };
        (self.all[at].sequence == sequence && sequence != 0).then_some(at)
    }

    /// Whichever lease carries this message, with its index.
    pub fn carrying(&self, sequence: u64) -> Option<(usize, &Lease)> {
        self.all.iter().enumerate().rfind(|(_, lease)| lease.sequence == sequence)
    }

    #[inline]
    pub fn end(&mut self, at: usize) -> Lease {
        let lease = self.all[at];
        assert_ne!(lease.sequence, 0, "a lease ends once");
        self.all[at].sequence = 0;
        self.count_ended(&lease);
        while self.all.pop_front_if(|front| front.sequence == 0).is_some() {}
        if self.all.len() > 2 * self.live + 64 {
            self.all.retain(|lease| lease.sequence != 0);
        }
        lease
    }

    /// Ends the oldest lease, if its id is below `id`.
    #[inline]
    pub fn end_before(&mut self, id: u64) -> Option<Lease> {
        (self.all.front()?.id < id).then(|| self.end(0))
    }

    /// Ends the leases that `ends` picks, and returns them in order.
    pub fn end_if(&mut self, mut ends: impl FnMut(&Lease) -> bool) -> Vec<Lease> {
        let mut ended = Vec::new();
        self.all.retain(|lease| {
            if lease.sequence != 0 && ends(lease) {
                ended.push(*lease);
                return false;
            }
            lease.sequence != 0
        });
        ended.iter().for_each(|lease| self.count_ended(lease));
        self.earliest_ms = self.all.iter().map(|lease| lease.deadline_ms).min().unwrap_or(0);
        self.all.shrink_to(2 * self.all.len());
        ended
    }

    /// Those whose ids are above `id`.
    pub fn after(&self, id: u64) -> impl Iterator<Item = &Lease> {
        let later = self.all.range(self.all.partition_point(|lease| lease.id <= id)..);
        later.filter(|lease| lease.sequence != 0)
    }

    pub fn renew(&mut self, at: usize, deadline_ms: u64) -> Lease {
        self.all[at].deadline_ms = deadline_ms;
        self.earliest_ms = self.earliest_ms.min(deadline_ms);
        self.all[at]
    }

    pub fn renew_before(&mut self, id: u64, deadline_ms: u64) {
        let earlier = self.all.partition_point(|lease| lease.id < id);
        (0..earlier).for_each(|at| _ = self.renew(at, deadline_ms));
    }

    #[inline]
    fn count_ended(&mut self, lease: &Lease) {
        let bytes = u64::from(lease.value_bytes);
        (self.live, self.value_bytes) = (self.live - 1, self.value_bytes - bytes);
        self.ended = (self.ended.0 + 1, self.ended.1 + bytes);
    }
}
