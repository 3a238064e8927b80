//! The catalog, together with the Raft group that replicates it.

use std::rc::Rc;
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::record::{PayloadWriter, Record};
use mortarmq_storage::{Entry, Log, Range, Result};

use super::feed::{CatalogFeed, SnapshotFacts};
use super::leases::CatalogLeases;
use super::snapshot::CatalogSnapshot;
use super::state::{Catalog, Edit};
use crate::cluster::CatalogStatus;
use crate::model::Now;
use crate::replication::{
    Configuration, Following, Machine, Packet, PeerMessage, Replica, ReplicaOptions, STALLED_MS,
};
use crate::stored::{decode_entry, unknown_record};

/// One edit is under way at a time, since each is checked against the state before it.
pub struct CatalogLog {
    pub replica: Replica,
    catalog: Catalog,
    feed: CatalogFeed,
    leases: CatalogLeases,
    /// The term in which it believes that it leads.
    term: Option<u64>,
    /// The index of the last edit that it proposed in that term.
    proposed: u64,
    /// It takes no edit before this time.
    rest_until_ms: Option<u64>,
    /// It takes no edit while a backup's snapshot is being taken.
    is_held: bool,
    /// The index of the entry whose commit proves that it still led after the snapshot.
    confirmed_at: u64,
    /// The number of salvages for which ids have already been skipped.
    salvages: u64,
}

impl CatalogLog {
    pub async fn open(disk: Rc<dyn Disk>, options: ReplicaOptions) -> Result<Self> {
        let mut catalog = Catalog::default();
        let mut replica = Replica::open(disk, options, &mut catalog).await?;
        // A change is answered only once the followers have applied it.
        replica.set_announcing(true);
        Ok(Self {
            replica,
            catalog,
            feed: CatalogFeed::default(),
            leases: CatalogLeases::default(),
            term: None,
            proposed: 0,
            rest_until_ms: None,
            is_held: false,
            confirmed_at: 0,
            salvages: 0,
        })
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn status(&self) -> CatalogStatus {
        let replica = &self.replica;
        CatalogStatus {
            term: replica.term(),
            leader_id: replica.leader(),
            leading: replica.leading().is_some(),
            took_over: replica.took_over(),
            current: replica.is_current(),
            rejoining: replica.is_rejoining(),
            lagging: replica.has_laggard(),
            stalled: replica.stalled_ms() >= STALLED_MS,
            alone: replica.is_alone(),
            withheld: self.feed.is_withheld,
            applied: replica.applied(),
            disk_bytes: replica.log().disk_bytes(),
        }
    }

    /// Applies what is committed.
    pub fn poll(&mut self, context: &mut Context<'_>, now: Now) -> Result<()> {
        self.rest_until_ms.take_if(|until_ms| *until_ms <= now.ms());
        self.replica.poll(context, now, &mut self.catalog)?;
        self.catalog.changed_at = self.changed_at();
        self.leases.set_term(self.replica.leading(), now.ms());
        Ok(())
    }

    pub fn tick(&mut self, now: Now) {
        self.replica.tick(now);
        if self.feed.tick(now.ms()) {
            self.report(now);
        }
    }

    pub fn receive(&mut self, from: u64, packet: Packet, now: Now) {
        match packet.message {
            PeerMessage::Following(following) => self.on_following(from, following, now),
            PeerMessage::Lease { term, sent_ms, lease } => self.feed.on_lease(term, sent_ms, lease),
            _ => self.replica.receive(from, packet, now),
        }
    }

    /// The snapshot to hand to the executors, if there is a new one.
    pub fn poll_snapshot(&mut self, mut node: SnapshotFacts) -> Option<CatalogSnapshot> {
        // A node that has lost its log starts only once there is a leader, which may be never. So it
        // gives up on one as any other node does, or its requests would wait for ever.
        node.has_started |= self.replica.is_rejoining() && !self.replica.is_alone();
        self.feed.poll((&mut self.catalog, self.replica.applied()), self.replica.is_alone(), node)
    }

    /// Every executor has the snapshot with this index.
    pub fn on_installed(&mut self, index: u64, now: Now) {
        if self.feed.on_installed(index) {
            self.report(now);
        }
    }

    /// The index of the last change that a request can see.
    pub fn changed_at(&self) -> u64 {
        self.catalog.changed_at.min(self.replica.applied())
    }

    /// Whether no node can serve a request from a snapshot older than this entry any more.
    pub fn is_seen_everywhere(&self, index: u64, now_ms: u64) -> bool {
        let has_seen = |id| self.leases.has_installed(id, index);
        has_seen(self.replica.node_id())
            && self.replica.peers().all(|id| has_seen(id) || self.leases.has_run_out(id, now_ms))
    }

    /// Gives back this node's lease. Its connections must have ended.
    pub fn stop(&mut self) {
        let stopped = Following { installed: u64::MAX, ..Following::default() };
        self.tell_peers(&PeerMessage::Following(stopped));
        self.replica.stop();
    }

    fn report(&mut self, now: Now) {
        let following = self.feed.following(self.replica.term(), self.replica.applied(), now.ms());
        self.tell_peers(&PeerMessage::Following(following));
        self.on_following(self.replica.node_id(), following, now);
    }

    pub fn tell_peers(&mut self, message: &PeerMessage) {
        let packets = self.replica.peers().map(|peer| (peer, message.clone().into()));
        self.replica.outbox.extend(packets);
    }

    fn on_following(&mut self, from: u64, following: Following, now: Now) {
        let voters: Vec<_> = self.replica.peers().filter(|id| self.replica.is_voter(*id)).collect();
        let sent_ms = now.ms();
        let answer = self.leases.hear(from, following, self.changed_at(), &voters, sent_ms);
        let Some((term, lease)) = answer else { return };
        if from == self.replica.node_id() {
            self.feed.on_lease(term, sent_ms, lease);
        } else {
            self.replica.outbox.push((from, PeerMessage::Lease { term, sent_ms, lease }.into()));
        }
    }

    /// Forgets the edit that was under way, and any hold, if it has started or ceased to lead.
    pub fn follow_leadership(&mut self) {
        let term = self.replica.leading();
        if std::mem::replace(&mut self.term, term) != term {
            (self.proposed, self.is_held) = (0, false);
        }
    }

    /// Takes how many salvages the catalog and the shards have had, and says whether any is new.
    pub fn count_salvages(&mut self, salvages: u64) -> bool {
        std::mem::replace(&mut self.salvages, salvages) < salvages
    }

    /// Whether it leads, and has applied all that it proposed.
    pub fn is_idle(&self) -> bool {
        self.replica.leading().is_some()
            && self.replica.takes_proposals()
            && self.replica.applied() >= self.proposed
    }

    pub fn takes_edits(&self) -> bool {
        self.is_idle() && self.rest_until_ms.is_none() && !self.is_held
    }

    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
    }

    /// Commits an entry that changes nothing. It must be idle.
    pub fn confirm(&mut self) {
        self.confirmed_at = self.replica.propose(Bytes::new());
    }

    pub fn is_confirmed(&self) -> bool {
        self.replica.applied() >= self.confirmed_at
    }

    pub fn rest_until(&mut self, time_ms: u64) {
        self.rest_until_ms = Some(time_ms);
    }

    /// When it takes edits again, after [`Self::rest_until`].
    pub fn due_ms(&self) -> Option<u64> {
        self.rest_until_ms
    }

    /// Appends one entry, and returns its index.
    pub fn propose(&mut self, edits: &[Edit]) -> u64 {
        assert!(self.takes_edits(), "an edit rests on the state just before it");
        crate::controller::log_ended_default_limits(&self.catalog, edits);
        crate::controller::log_split_keys(&self.catalog, edits);
        let mut payload = PayloadWriter::default();
        for edit in edits {
            payload.control(edit);
        }
        self.proposed = self.replica.propose(payload.finish());
        self.proposed
    }
}

impl Machine for Catalog {
    fn apply(&mut self, entry: &Entry, log: &Log, _: bool) -> Result<()> {
        for record in decode_entry(entry, log) {
            let Record::Control(edit) = record? else { return Err(unknown_record(entry, log)) };
            if !matches!(edit, Edit::Applied(_) | Edit::Members(_) | Edit::Configuration(_)) {
                self.changed_at = entry.index;
            }
            self.edit(edit);
        }
        Ok(())
    }

    fn save(&self) -> Bytes {
        self.encode()
    }

    fn restore(&mut self, state: &[u8]) -> Option<()> {
        // Any of its entries may have been the last change. `poll` finds the last one's index.
        *self = Self { changed_at: u64::MAX, ..Self::decode(state)? };
        Some(())
    }

    fn configuration(&self) -> Option<&Configuration> {
        self.configuration.as_ref()
    }

    fn misses(&self, _: &Range) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use mortarmq_storage::disk::SimDisk;
    use mortarmq_storage::{Error, OnDamage, Options};

    use super::*;

    #[test]
    fn an_entry_with_an_unknown_record_stops_its_log() {
        let on_damage = OnDamage::Refuse;
        let options =
            Options { segment_bytes: 1 << 16, salt: 1, on_damage, open_files: 2, read_only: false };
        let opening = Log::open(Rc::new(SimDisk::new(0)), options);
        let (log, _) = futures_lite::future::block_on(opening).unwrap();
        // An unknown kind of record, and then an unknown edit.
        for payload in [&[9, 0, 0, 0, 0][..], &[1, 1, 0, 0, 0, 99]] {
            let entry = Entry { index: 1, term: 1, payload: Bytes::from(payload) };
            let applied = Catalog::default().apply(&entry, &log, false);
            assert!(matches!(applied, Err(Error::Unknown { .. })));
        }
    }
}
