//! The catalog, together with the Raft group that replicates it.

use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::record::PayloadWriter;
use mortarmq_storage::{Entry, Log, Range, Result};

use crate::model::{Configuration, Keys, Now, TopicId};
use crate::replica::{Machine, Replica, ReplicaOptions};
use crate::state::catalog::{Catalog, Edit};
use crate::stored::{Control, Decoded, decode_entry, unknown_record};

/// One edit is under way at a time, since each is checked against the state before it.
pub struct CatalogLog {
    replica: Replica,
    catalog: Catalog,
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
}

impl CatalogLog {
    pub async fn open(disk: Rc<dyn Disk>, options: ReplicaOptions) -> Result<Self> {
        let mut catalog = Catalog::default();
        let replica = Replica::open(disk, options, &mut catalog).await?;
        Ok(Self {
            replica,
            catalog,
            term: None,
            proposed: 0,
            rest_until_ms: None,
            is_held: false,
            confirmed_at: 0,
        })
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The keys that have changed since the last call, if any have.
    pub fn take_changed_keys(&mut self) -> Option<Arc<[(TopicId, u16, Keys)]>> {
        let Catalog { changed_keys, topics, .. } = &mut self.catalog;
        (!changed_keys.is_empty()).then(|| {
            let changed = changed_keys.drain(..).filter_map(|id| topics.get(&id));
            changed.map(|topic| (topic.route.topic, topic.route.wire_id, topic.keys)).collect()
        })
    }

    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    pub fn replica_mut(&mut self) -> &mut Replica {
        &mut self.replica
    }

    /// Applies what is committed.
    pub fn poll(&mut self, context: &mut Context<'_>, now: Now) -> Result<()> {
        self.rest_until_ms.take_if(|until_ms| *until_ms <= now.ms());
        self.replica.poll(context, now, &mut self.catalog)
    }

    /// Says whether it has started or ceased to lead since the last call. If so, an edit that was
    /// under way may never commit.
    pub fn leadership_changed(&mut self) -> bool {
        let term = self.replica.leading();
        let changed = std::mem::replace(&mut self.term, term) != term;
        if changed {
            self.proposed = 0;
        }
        changed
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
        super::requests::ages::log_ended_default_limits(&self.catalog, edits);
        super::requests::keys::log_split_keys(&self.catalog, edits);
        let mut payload = PayloadWriter::default();
        for edit in edits {
            payload.control(|out| edit.append(out));
        }
        self.proposed = self.replica.propose(payload.finish());
        self.proposed
    }

    /// The topics that were deleted since the last call.
    pub fn take_deleted(&mut self) -> Vec<TopicId> {
        std::mem::take(&mut self.catalog.deleted)
    }
}

impl Machine for Catalog {
    fn apply(&mut self, entry: &Entry, log: &Log, _: bool) -> Result<()> {
        for record in decode_entry(entry, log) {
            match record? {
                Decoded::Control(edit) => self.edit(edit),
                Decoded::Batch(_) => return Err(unknown_record(entry, log)),
            }
        }
        Ok(())
    }

    fn save(&self) -> Bytes {
        self.encode()
    }

    fn restore(&mut self, state: &[u8]) -> Option<()> {
        let before = std::mem::replace(self, Self::decode(state)?);
        let outdated = before.topics.iter().filter(|(id, old)| {
            let new = self.topics.get(id);
            new.is_none_or(|new| (&new.route, new.stands_alone) != (&old.route, old.stands_alone))
        });
        self.deleted = before.deleted.into_iter().chain(outdated.map(|(id, _)| *id)).collect();
        self.changed_keys = self.topics.keys().copied().collect();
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
