//! Takes a Kafka group off each topic that it has not used for `kafka_group_retention_ms`, so that the
//! topic stops keeping messages for it.
//!
//! A group uses a topic while a member subscribes to it, and whenever it commits there. The catalog has
//! a note of when that ended, or a cluster that changes its leader often enough would never get there.

use std::collections::BTreeMap;

use crate::model::{GroupId, Now};
use crate::state::Command;
use crate::state::catalog::{Edit, Topic};

/// The note that says from which Unix time, in milliseconds, the group has not used the topic.
const IDLE_SINCE: &str = "idle.since";
/// A shorter pause is not worth a write to the catalog.
const NOTED_AFTER_MS: u64 = 60_000;
/// Whatever the note and the wall clock say, members get this long to find a new leader.
const GRACE_MS: u64 = 600_000;

#[derive(Debug, Default)]
pub struct IdleClocks {
    uses: BTreeMap<GroupId, Use>,
}

#[derive(Clone, Copy, Debug)]
struct Use {
    /// When the group last used the topic, or else when this leader first looked.
    at_ms: u64,
    /// Whether it has used it since the note was written.
    outdates_note: bool,
}

impl IdleClocks {
    pub fn used(&mut self, group: GroupId, now_ms: u64) {
        self.uses.insert(group, Use { at_ms: now_ms, outdates_note: true });
    }

    /// The edit that is due for one of a topic's groups, if any is.
    pub fn review(
        &mut self,
        topic: &Topic,
        group: GroupId,
        retention_ms: u64,
        now: Now,
    ) -> Option<Edit> {
        let last = self.uses.entry(group).or_insert(Use { at_ms: now.ms(), outdates_note: false });
        let (id, notes) = (topic.route.topic, topic.group_notes.get(&group));
        let idle_ms = now.ms() - last.at_ms;
        let noted = notes.and_then(|notes| notes.get(IDLE_SINCE)?.parse::<u64>().ok());
        let since_ms = noted.filter(|_| !last.outdates_note);
        let is_past_note =
            since_ms.is_some_and(|since_ms| now.unix_ms().saturating_sub(since_ms) >= retention_ms);
        if idle_ms >= retention_ms || (is_past_note && idle_ms >= GRACE_MS) {
            return Some(Edit::Command(id, Command::DeleteGroup(group)));
        }
        let paused_ms = (idle_ms >= NOTED_AFTER_MS).then(|| now.unix_ms().saturating_sub(idle_ms));
        let due = since_ms.or(paused_ms);
        last.outdates_note = false;
        (due != noted).then(|| {
            let mut notes = notes.cloned().unwrap_or_default();
            match due {
                Some(since_ms) => notes.insert(IDLE_SINCE.to_owned(), since_ms.to_string()),
                None => notes.remove(IDLE_SINCE),
            };
            Edit::GroupNotes(id, group, notes)
        })
    }

    pub fn retain(&mut self, exists: impl Fn(GroupId) -> bool) {
        self.uses.retain(|group, _| exists(*group));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Route, ShardId, Start, TopicId};
    use crate::state::catalog::Catalog;

    const DAY_MS: u64 = 86_400_000;
    const TOPIC: TopicId = TopicId(1);
    const GROUP: GroupId = GroupId(1);

    fn catalog() -> Catalog {
        let mut catalog = Catalog::default();
        let route =
            Route { topic: TOPIC, wire_id: 1, name: "t".into(), shards: [ShardId(0)].into() };
        let (name, start) = ("g".to_owned(), Start::Earliest);
        catalog.edit(Edit::Create { route, epoch: 1 });
        catalog.edit(Edit::Command(
            TOPIC,
            Command::CreateGroup { topic: TOPIC, group: GROUP, name, start },
        ));
        catalog
    }

    fn stays(clocks: &mut IdleClocks, catalog: &mut Catalog, now_ms: u64) -> bool {
        let now = Now { uptime_us: now_ms * 1000, unix_us: now_ms * 1000 };
        if let Some(edit) = clocks.review(&catalog.topics[&TOPIC], GROUP, 7 * DAY_MS, now) {
            catalog.edit(edit);
        }
        !catalog.topics[&TOPIC].groups.is_empty()
    }

    #[test]
    fn a_new_leader_goes_on_counting_once_members_have_had_time_to_find_it() {
        for comes_back in [false, true] {
            let (mut catalog, mut first, mut second) =
                (catalog(), IdleClocks::default(), IdleClocks::default());
            first.used(GROUP, 0);
            assert!(stays(&mut first, &mut catalog, DAY_MS));
            assert!(stays(&mut second, &mut catalog, 8 * DAY_MS));
            if comes_back {
                second.used(GROUP, 8 * DAY_MS);
            }
            assert_eq!(stays(&mut second, &mut catalog, 8 * DAY_MS + GRACE_MS), comes_back);
        }
    }
}
