//! Every member of the groups that a shard has partitions of, and how to reach it.

use fnv::FnvHashMap;

use crate::messages::{Subscriber, ToConnection};
use crate::model::{ConnectionId, GroupId, MemberId};
use crate::partition::deliver::cursor::Ended;
use crate::shard::Outgoing;

/// Once the broker reads a connection again, its ACKs get this long to arrive.
const UNREAD_GRACE_MS: u64 = 100;

#[derive(Debug)]
pub struct RosterEntry {
    pub connection: ConnectionId,
    pub group: GroupId,
    /// If so, it may hold leases, and its connection will say when it is gone.
    pub has_granted: bool,
    /// Its ACKs may be waiting unread until this time.
    unread_until_ms: u64,
}

impl RosterEntry {
    /// The broker has `stopped` reading its connection, or has resumed.
    pub fn set_unread(&mut self, stopped: bool, now_ms: u64) {
        self.unread_until_ms = if stopped { u64::MAX } else { now_ms + UNREAD_GRACE_MS };
    }

    pub fn is_unread(&self, now_ms: u64) -> bool {
        self.unread_until_ms > now_ms
    }
}

#[derive(Debug, Default)]
pub struct Roster(FnvHashMap<MemberId, RosterEntry>);

impl Roster {
    pub fn get(&self, member: MemberId) -> Option<&RosterEntry> {
        self.0.get(&member)
    }

    pub fn get_mut(&mut self, member: MemberId) -> Option<&mut RosterEntry> {
        self.0.get_mut(&member)
    }

    pub fn ids(&self, which: impl Fn(&RosterEntry) -> bool) -> Vec<MemberId> {
        self.0.iter().filter(|(_, listed)| which(listed)).map(|(member, _)| *member).collect()
    }

    pub fn add(&mut self, Subscriber { member, connection }: Subscriber, group: GroupId) {
        let listed = RosterEntry { connection, group, has_granted: false, unread_until_ms: 0 };
        self.0.entry(member).or_insert(listed);
    }

    pub fn remove(&mut self, member: MemberId) -> Option<RosterEntry> {
        self.0.remove(&member)
    }

    /// Sends a message to a member's connection, if it has one.
    pub fn send(&self, member: MemberId, message: ToConnection, out: &mut Outgoing) {
        if let Some(listed) = self.0.get(&member) {
            out.send(listed.connection, message);
        }
    }

    pub fn return_credit(&self, ended: impl IntoIterator<Item = Ended>, out: &mut Outgoing) {
        for Ended { holder: member, count, value_bytes } in ended {
            // One that has yet to resume is told what it has when it does.
            if let Some(listed) = self.get(member).filter(|listed| listed.has_granted) {
                let credit = ToConnection::Ended { member, shard: out.shard(), count, value_bytes };
                out.send(listed.connection, credit);
            }
        }
    }
}
