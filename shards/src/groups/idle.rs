//! Takes a Kafka group off each topic that it has not used for `kafka_group_retention_ms`, so that
//! the topic stops keeping messages for it.
//!
//! A group uses a topic while a member subscribes to it, and whenever it commits there. The catalog
//! records when that ended; otherwise every restart and failover would begin the count again.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::{Catalog, Edit, Topic};
use crate::model::GroupId;
use crate::partition::deliver::Properties;
use crate::shard::Command;

/// The property that says since when, by the catalog's clock, the group has not used the topic.
const IDLE_SINCE: &str = "idle.since";
/// The property that says how far that clock was ahead of the leader's wall clock.
const CLOCK_AHEAD: &str = "idle.clock.ahead";
/// The property that says that the group may only have been cut off. See [`IdlePhase::Awaited`].
const IS_AWAITED: &str = "idle.is.awaited";
/// How long a group that has not left must be silent to count as idle: twice the longest session.
const PATIENCE_MS: u64 = 3_600_000;

/// The time by the catalog's clock, which passes from leader to leader.
#[derive(Clone, Copy, Debug)]
pub struct CatalogTime {
    pub now_ms: u64,
    /// How far that is ahead of this node's wall clock.
    pub ahead_ms: i64,
}

#[derive(Debug, Default)]
pub struct IdleClocks {
    uses: BTreeMap<GroupId, Use>,
    /// The groups that have left or come back since they were last reviewed, or whose turn it is.
    due: BTreeSet<GroupId>,
    /// The last group that has had its turn.
    turn: GroupId,
}

#[derive(Clone, Copy, Debug)]
struct Use {
    /// When the group last used the topic. `None` stands for after the last review.
    at_ms: Option<u64>,
    phase: IdlePhase,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum IdlePhase {
    /// Nothing is recorded for it, so that commits cost the catalog nothing.
    Active,
    /// It was active when an earlier leader stopped, and no leader has waited for it long enough
    /// since. This leader has waited since `from_ms`. The group is not removed yet, however old its
    /// `idle.since` is.
    Awaited { from_ms: u64 },
    /// Its last member has left, or it has been silent for long.
    Idle,
}

impl Use {
    /// Restores the state from a group's properties, on a new leader.
    fn load(properties: Option<&Properties>, time: CatalogTime) -> Self {
        let property = |name: &str| properties?.get(name);
        let awaited = IdlePhase::Awaited { from_ms: time.now_ms };
        let Some(since_ms) = property(IDLE_SINCE).and_then(|text| text.parse::<u64>().ok()) else {
            return Self { at_ms: None, phase: awaited };
        };
        // After a stop of all nodes the clock starts from the wall clock. An earlier step of the
        // wall clock would otherwise count as idle time.
        let ahead_ms = property(CLOCK_AHEAD).and_then(|text| text.parse::<i64>().ok()).unwrap_or(0);
        let step_ms = time.ahead_ms.saturating_sub(ahead_ms).max(0);
        Self {
            at_ms: Some(since_ms.saturating_add_signed(step_ms).min(time.now_ms)),
            phase: if property(IS_AWAITED).is_some() { awaited } else { IdlePhase::Idle },
        }
    }
}

impl IdleClocks {
    pub fn used(&mut self, group: GroupId) {
        let before = self.uses.insert(group, Use { at_ms: None, phase: IdlePhase::Active });
        self.due.extend(before.is_none_or(|last| last.phase == IdlePhase::Idle).then_some(group));
    }

    /// The group's last member has left it.
    pub fn left(&mut self, group: GroupId) {
        if let Some(last) = self.uses.get_mut(&group).filter(|last| last.phase == IdlePhase::Active)
        {
            last.phase = IdlePhase::Idle;
            self.due.insert(group);
        }
    }

    /// The next review goes by what the catalog has recorded, as a new leader's does.
    pub fn forget(&mut self, group: GroupId) {
        self.uses.remove(&group);
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Gives so many more groups their turn, and forgets those that are gone from among them.
    pub fn next_round(&mut self, catalog: &Catalog, count: usize) {
        let next = Vec::from_iter(catalog.groups_after(self.turn).take(count));
        let last = next.get(count - 1).copied();
        let passed = self.turn..=last.unwrap_or(GroupId(u64::MAX));
        self.uses.extract_if(passed, |group, _| catalog.group(*group).is_none()).for_each(drop);
        self.turn = last.unwrap_or_default();
        self.due.extend(next);
    }

    /// The next group to review.
    pub fn pop_due(&mut self) -> Option<GroupId> {
        self.due.pop_first()
    }

    /// The edit that is due for one of a topic's groups, if any is.
    pub fn review(
        &mut self,
        topic: &Topic,
        group: GroupId,
        retention_ms: u64,
        time: CatalogTime,
    ) -> Option<Edit> {
        let (id, recorded) = (topic.route.topic, topic.group_properties.get(&group));
        let last = self.uses.entry(group).or_insert_with(|| Use::load(recorded, time));
        let since_ms = *last.at_ms.get_or_insert(time.now_ms);
        let silent_from_ms = match last.phase {
            IdlePhase::Awaited { from_ms } => from_ms,
            IdlePhase::Active | IdlePhase::Idle => since_ms,
        };
        if time.now_ms.saturating_sub(silent_from_ms) > PATIENCE_MS.min(retention_ms / 2) {
            last.phase = IdlePhase::Idle;
        }
        if last.phase == IdlePhase::Idle && time.now_ms.saturating_sub(since_ms) >= retention_ms {
            return Some(Edit::Command(id, Command::DeleteGroup(group)));
        }
        let is_recorded = last.phase != IdlePhase::Active;
        let due = [
            (IDLE_SINCE, is_recorded.then(|| since_ms.to_string())),
            (CLOCK_AHEAD, (is_recorded && time.ahead_ms != 0).then(|| time.ahead_ms.to_string())),
            (IS_AWAITED, matches!(last.phase, IdlePhase::Awaited { .. }).then(String::new)),
        ];
        if due.iter().all(|(name, text)| recorded.and_then(|all| all.get(*name)) == text.as_ref()) {
            return None;
        }
        let mut properties = recorded.cloned().unwrap_or_default();
        for (name, text) in due {
            match text {
                Some(text) => properties.insert(name.to_owned(), text),
                None => properties.remove(name),
            };
        }
        Some(Edit::GroupProperties(id, group, properties))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Route, ShardId, TopicId};
    use crate::partition::deliver::Start;

    const DAY_MS: u64 = 86_400_000;
    const TOPIC: TopicId = TopicId(1);
    const GROUP: GroupId = GroupId(1);

    /// A catalog with one group, which was in use at time 0, and its leader.
    #[derive(Default)]
    struct Leader {
        catalog: Catalog,
        clocks: IdleClocks,
        ahead_ms: i64,
        writes: usize,
    }

    impl Leader {
        fn new() -> Self {
            let mut leader = Self::default();
            let route =
                Route { topic: TOPIC, wire_id: 1, name: "t".into(), shards: [ShardId(0)].into() };
            let (name, start) = ("g".to_owned(), Start::Earliest);
            let create = Command::CreateGroup { topic: TOPIC, group: GROUP, name, start };
            leader.catalog.edit(Edit::Create { route, epoch: 1 });
            leader.catalog.edit(Edit::Command(TOPIC, create));
            leader.clocks.used(GROUP);
            assert!(leader.keeps(0));
            leader
        }

        fn successor(self) -> Self {
            Self { catalog: self.catalog, ..Self::default() }
        }

        fn keeps(&mut self, now_ms: u64) -> bool {
            let (topic, time) =
                (&self.catalog.topics[&TOPIC], CatalogTime { now_ms, ahead_ms: self.ahead_ms });
            if let Some(edit) = self.clocks.review(topic, GROUP, 7 * DAY_MS, time) {
                self.catalog.edit(edit);
                self.writes += 1;
            }
            !self.catalog.topics[&TOPIC].groups.is_empty()
        }
    }

    #[test]
    fn commits_write_nothing_and_a_long_silence_is_written_once() {
        let mut leader = Leader::new();
        for now_ms in (0..=DAY_MS).step_by(600_000) {
            leader.clocks.used(GROUP);
            assert!(leader.keeps(now_ms) && leader.keeps(now_ms + 599_000));
        }
        assert!(leader.keeps(2 * DAY_MS) && leader.keeps(8 * DAY_MS - 1));
        assert_eq!(leader.writes, 1);
        assert!(!leader.successor().keeps(8 * DAY_MS));
    }

    #[test]
    fn a_group_that_was_cut_off_is_awaited_however_long_it_was_idle() {
        for comes_back in [false, true] {
            // The nodes stop one after another, so the last of them leads for a moment.
            let mut last = Leader::new().successor();
            assert!(last.keeps(1000));
            let mut next = last.successor();
            assert!(next.keeps(8 * DAY_MS) && next.keeps(8 * DAY_MS + PATIENCE_MS));
            if comes_back {
                next.clocks.used(GROUP);
            }
            assert_eq!(next.keeps(8 * DAY_MS + PATIENCE_MS + 1), comes_back);
        }
    }

    #[test]
    fn a_step_of_the_wall_clock_before_a_stop_is_not_idle_time() {
        let mut leader = Leader::new();
        leader.clocks.left(GROUP);
        assert!(leader.keeps(1000));
        leader.ahead_ms = -30 * DAY_MS as i64;
        assert!(leader.keeps(2000));
        let mut next = leader.successor();
        assert!(next.keeps(36 * DAY_MS));
        assert!(!next.successor().keeps(37 * DAY_MS));
    }
}
