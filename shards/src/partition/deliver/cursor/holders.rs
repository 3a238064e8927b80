//! A cursor's leases, by who holds them.
//!
//! A holder is only an id. It need not be a member that the shard knows, nor have a connection.

use std::collections::BTreeMap;

use super::leases::{Ended, Lease, LeaseList};
use crate::model::MemberId;

#[derive(Debug, Default)]
pub struct Holders {
    /// The one that acted last, kept out of the map to save a lookup for each message.
    latest: (MemberId, LeaseList),
    /// None of these is empty.
    others: BTreeMap<MemberId, LeaseList>,
    /// No lease of the others ends before this.
    earliest_ms: u64,
    ended: Vec<Ended>,
}

impl Holders {
    /// The leases of a holder, which [`Holders::selected`] returns from now on.
    #[inline]
    pub fn select(&mut self, holder: MemberId) -> &mut LeaseList {
        if self.latest.0 != holder {
            self.switch(holder);
        }
        self.selected()
    }

    #[inline]
    pub fn selected(&mut self) -> &mut LeaseList {
        &mut self.latest.1
    }

    fn switch(&mut self, holder: MemberId) {
        self.ended.extend(self.latest.1.take_ended(self.latest.0));
        let leases = match self.others.remove(&holder) {
            Some(leases) => leases,
            None if self.latest.1.is_empty() => return self.latest.0 = holder,
            None => LeaseList::default(),
        };
        let (before, leases) = std::mem::replace(&mut self.latest, (holder, leases));
        if let Some(earliest_ms) = leases.earliest_ms() {
            let others_ms = if self.others.is_empty() { u64::MAX } else { self.earliest_ms };
            self.earliest_ms = others_ms.min(earliest_ms);
            self.others.insert(before, leases);
        }
    }

    /// The deliveries that have ended since the last call.
    pub fn drain_ended(&mut self) -> impl Iterator<Item = Ended> {
        self.ended.extend(self.latest.1.take_ended(self.latest.0));
        self.ended.drain(..)
    }

    pub fn is_empty(&self) -> bool {
        self.latest.1.is_empty() && self.others.is_empty()
    }

    /// The holders that have leases.
    pub fn iter(&self) -> impl Iterator<Item = (MemberId, &LeaseList)> {
        let latest = (!self.latest.1.is_empty()).then_some((self.latest.0, &self.latest.1));
        self.others.iter().map(|(holder, leases)| (*holder, leases)).chain(latest)
    }

    /// Each holder, with how many leases it has and the bytes of their values.
    pub fn totals(&self) -> impl Iterator<Item = (MemberId, u64, u64)> {
        self.iter().map(|(holder, leases)| (holder, leases.totals().0, leases.totals().1))
    }

    /// A time before which no lease ends, if there is any.
    pub fn earliest_ms(&self) -> Option<u64> {
        let others = (!self.others.is_empty()).then_some(self.earliest_ms);
        others.into_iter().chain(self.latest.1.earliest_ms()).min()
    }

    /// Whichever lease carries this message, with its holder and its index.
    pub fn carrying(&self, sequence: u64) -> Option<(MemberId, usize, &Lease)> {
        self.iter().find_map(|(holder, leases)| {
            leases.carrying(sequence).map(|(at, lease)| (holder, at, lease))
        })
    }

    /// Ends the leases that `ends` picks, and returns them with their holders.
    pub fn end_if(&mut self, mut ends: impl FnMut(&Lease) -> bool) -> Vec<(MemberId, Lease)> {
        let latest = self.latest.0;
        let mut all: Vec<_> =
            self.selected().end_if(&mut ends).into_iter().map(|lease| (latest, lease)).collect();
        self.others.retain(|&holder, leases| {
            all.extend(leases.end_if(&mut ends).into_iter().map(|lease| (holder, lease)));
            self.ended.extend(leases.take_ended(holder));
            !leases.is_empty()
        });
        self.earliest_ms =
            self.others.values().filter_map(LeaseList::earliest_ms).min().unwrap_or(0);
        all
    }
}
