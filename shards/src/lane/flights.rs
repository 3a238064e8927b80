//! The deliveries that a lane has in flight, in the order of their ids.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug)]
pub struct Flight {
    pub id: u64,
    /// 0 once it has ended.
    pub sequence: u64,
    pub deadline_ms: u64,
    pub appended_us: u64,
    pub value_bytes: u32,
}

/// Ended flights stay as tombstones until they reach the front or outnumber the rest.
#[derive(Debug, Default)]
pub struct Flights {
    all: VecDeque<Flight>,
    live: usize,
    pub value_bytes: u64,
    /// No lease ends before this.
    pub earliest_ms: u64,
    /// The count and value bytes of those that ended since the member was last told.
    pub ended: (u32, u64),
}

impl Flights {
    pub fn len(&self) -> usize {
        self.live
    }

    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    #[inline]
    pub fn push(&mut self, flight: Flight) {
        if self.live == 0 || flight.deadline_ms < self.earliest_ms {
            self.earliest_ms = flight.deadline_ms;
        }
        self.live += 1;
        self.value_bytes += u64::from(flight.value_bytes);
        self.all.push_back(flight);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flight> {
        self.all.iter().filter(|flight| flight.sequence != 0)
    }

    /// The place of the live flight with this id and sequence.
    #[inline]
    pub fn find(&self, id: u64, sequence: u64) -> Option<usize> {
        let at = match self.all.front()? {
            front if front.id == id => 0,
            _ => self.all.binary_search_by_key(&id, |flight| flight.id).ok()?,
        };
        (self.all[at].sequence == sequence && sequence != 0).then_some(at)
    }

    /// The place of whichever flight carries this message.
    pub fn carrying(&self, sequence: u64) -> Option<usize> {
        self.all.iter().rposition(|flight| flight.sequence == sequence)
    }

    #[inline]
    pub fn end(&mut self, at: usize) -> Flight {
        let flight = self.all[at];
        self.all[at].sequence = 0;
        self.count_ended(&flight);
        while self.all.pop_front_if(|front| front.sequence == 0).is_some() {}
        if self.all.len() > 2 * self.live + 64 {
            self.all.retain(|flight| flight.sequence != 0);
        }
        flight
    }

    /// Ends the oldest flight, if its id is below `id`.
    #[inline]
    pub fn end_before(&mut self, id: u64) -> Option<Flight> {
        (self.all.front()?.id < id).then(|| self.end(0))
    }

    /// Ends the flights that `ends` picks, and returns them in order.
    pub fn end_if(&mut self, mut ends: impl FnMut(&Flight) -> bool) -> Vec<Flight> {
        let mut ended = Vec::new();
        self.all.retain(|flight| {
            if flight.sequence != 0 && ends(flight) {
                ended.push(*flight);
                return false;
            }
            flight.sequence != 0
        });
        ended.iter().for_each(|flight| self.count_ended(flight));
        self.earliest_ms = self.iter().map(|flight| flight.deadline_ms).min().unwrap_or(0);
        self.all.shrink_to(2 * self.all.len());
        ended
    }

    pub fn renew(&mut self, at: usize, deadline_ms: u64) {
        self.all[at].deadline_ms = deadline_ms;
        self.earliest_ms = self.earliest_ms.min(deadline_ms);
    }

    pub fn renew_before(&mut self, id: u64, deadline_ms: u64) {
        let earlier = self.all.partition_point(|flight| flight.id < id);
        (0..earlier).for_each(|at| self.renew(at, deadline_ms));
    }

    #[inline]
    fn count_ended(&mut self, flight: &Flight) {
        let bytes = u64::from(flight.value_bytes);
        (self.live, self.value_bytes) = (self.live - 1, self.value_bytes - bytes);
        self.ended = (self.ended.0 + 1, self.ended.1 + bytes);
    }
}
