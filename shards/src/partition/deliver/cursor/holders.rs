//! A cursor's leases, by who holds them.
//!
//! A holder is only an id. It need not be a member that the shard knows, nor have a connection.

use std::collections::BTreeMap;

use super::leases::{Lease, Leases};
use crate::model::MemberId;

/// Deliveries that have ended, whose credit goes back to their holder.
#[derive(Clone, Copy, Debug)]
pub struct Ended {
    pub holder: MemberId,
    pub count: u32,
    pub value_bytes: u64,
}

#[derive(Debug, Default)]
pub struct Holders {
    /// The one that acted last, kept out of the map to save a lookup for each message.
    latest: (MemberId, Leases),
    /// None of these is empty.
    others: BTreeMap<MemberId, Leases>,
    /// No lease of the others ends before this.
    earliest_ms: u64,
    ended: Vec<Ended>,
}

impl Holders {
    /// Selects the holder whose leases [`Holders::selected`] returns.
    #[inline]
    pub fn select(&mut self, holder: MemberId) {
        if self.latest.0 != holder {
            self.switch(holder);
        }
    }

    #[inline]
    pub fn selected(&mut self) -> &mut Leases {
        &mut self.latest.1
    }

    fn switch(&mut self, holder: MemberId) {
        self.note_ended();
        let leases = match self.others.remove(&holder) {
            Some(leases) => leases,
            None if self.latest.1.is_empty() => return self.latest.0 = holder,
            None => Leases::default(),
        };
        let (before, leases) = std::mem::replace(&mut self.latest, (holder, leases));
        if let Some(earliest_ms) = leases.earliest_ms() {
            self.earliest_ms = if self.others.is_empty() {
                earliest_ms
            } else {
                self.earliest_ms.min(earliest_ms)
            };
            self.others.insert(before, leases);
        }
    }

    fn note_ended(&mut self) {
        let (holder, (count, value_bytes)) = (self.latest.0, self.latest.1.take_ended());
        self.ended.extend((count > 0).then_some(Ended { holder, count, value_bytes }));
    }

    /// The deliveries that have ended since the last call.
    pub fn drain_ended(&mut self) -> impl Iterator<Item = Ended> {
        self.note_ended();
        self.ended.drain(..)
    }

    pub fn is_empty(&self) -> bool {
        self.latest.1.is_empty() && self.others.is_empty()
    }

    /// The holders that have leases.
    pub fn iter(&self) -> impl Iterator<Item = (MemberId, &Leases)> {
        let latest = (!self.latest.1.is_empty()).then_some((self.latest.0, &self.latest.1));
        self.others.iter().map(|(holder, leases)| (*holder, leases)).chain(latest)
    }

    /// A time before which no lease ends, if there is any.
    pub fn earliest_ms(&self) -> Option<u64> {
        let others = (!self.others.is_empty()).then_some(self.earliest_ms);
        others.into_iter().chain(self.latest.1.earliest_ms()).min()
    }

    /// Ends whichever lease carries this message, and says whether one did.
    pub fn end_carrying(&mut self, sequence: u64) -> bool {
        let found =
            self.iter().find_map(|(holder, leases)| Some((holder, leases.carrying(sequence)?)));
        let Some((holder, at)) = found else { return false };
        self.select(holder);
        self.selected().end(at);
        true
    }

    /// Ends the leases that `ends` picks, and returns them with their holders.
    pub fn end_if(&mut self, mut ends: impl FnMut(&Lease) -> bool) -> Vec<(MemberId, Lease)> {
        let latest = self.latest.0;
        let mut all: Vec<_> =
            self.selected().end_if(&mut ends).into_iter().map(|lease| (latest, lease)).collect();
        self.others.retain(|&holder, leases| {
            all.extend(leases.end_if(&mut ends).into_iter().map(|lease| (holder, lease)));
            let (count, value_bytes) = leases.take_ended();
            self.ended.extend((count > 0).then_some(Ended { holder, count, value_bytes }));
            !leases.is_empty()
        });
        self.earliest_ms = self.others.values().filter_map(Leases::earliest_ms).min().unwrap_or(0);
        all
    }
}
