//! The ack states and counters against a model that remembers every message.

use std::collections::{BTreeMap, BTreeSet};

use quickcheck::{Gen, QuickCheck};

use super::record::{Command, ControlRecord};
use super::state::ShardState;
use crate::model::GroupId;
use crate::partition::deliver::Start;
use crate::partition::{Fate, Partition};

#[derive(Default)]
struct Model {
    last: u64,
    floor: u64,
    /// Each group's start, and what it has settled since.
    groups: BTreeMap<GroupId, (u64, BTreeSet<u64>)>,
    fates: BTreeMap<u64, Vec<Fate>>,
    /// Delivered, dropped, dead-lettered.
    counts: [u64; 3],
}

impl Model {
    fn settle(&mut self, group: GroupId, sequence: u64, fate: Fate) {
        if let Some((start, settled)) = self.groups.get_mut(&group)
            && sequence > *start
            && settled.insert(sequence)
        {
            self.fates.entry(sequence).or_default().push(fate);
        }
    }

    fn count_next(&mut self) {
        self.floor += 1;
        let fates = self.fates.remove(&self.floor).unwrap_or_default();
        let bucket = match () {
            () if fates.contains(&Fate::DeadLettered) => 2,
            () if fates.contains(&Fate::Dropped) => 1,
            () => 0,
        };
        self.counts[bucket] += 1;
    }

    /// Whether no group has settled a message, or is going to.
    fn is_unread(&self, sequence: u64) -> bool {
        !self.fates.contains_key(&sequence)
            && self.groups.values().all(|(start, _)| *start >= sequence)
    }

    fn unread(&self, through: u64) -> Vec<u64> {
        (self.floor + 1..=through).filter(|sequence| self.is_unread(*sequence)).collect()
    }

    fn drop_unread(&mut self, through: u64) {
        for sequence in self.unread(through) {
            self.fates.insert(sequence, vec![Fate::Dropped]);
        }
        while self.groups.is_empty() && self.floor < through {
            self.count_next();
        }
    }

    fn advance(&mut self) {
        let passed = |(start, settled): &(u64, BTreeSet<u64>), next| {
            (start + 1..=next).all(|at| settled.contains(&at))
        };
        while !self.groups.is_empty()
            && !self.is_unread(self.floor + 1)
            && self.groups.values().all(|g| passed(g, self.floor + 1))
        {
            self.count_next();
        }
    }
}

fn agrees_with_the_model(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut real, mut model) = (Partition::default(), Model::default());
    for _ in 0..400 {
        let group = GroupId(rng.u64(..3));
        let lowest =
            real.groups.get(&group).map_or(0, |ack_state| ack_state.floor.saturating_sub(2));
        let first = rng.u64(lowest..=model.last.min(lowest + 12)) + 1;
        let last = model.last.min(first + rng.u64(..4));
        match rng.u8(..40) {
            0..8 => {
                model.last += rng.u64(..4);
                real.reach(model.last);
            }
            8 | 9 if !model.groups.contains_key(&group) => {
                let start = if rng.bool() { Start::Earliest } else { Start::Latest };
                let after = if start == Start::Earliest { 0 } else { model.last };
                model.groups.insert(group, (after, BTreeSet::new()));
                real.add_group(group, start);
            }
            10 => {
                model.groups.remove(&group);
                real.remove_group(group);
            }
            11 => {
                for (group, sequence) in
                    (0..3).flat_map(|g| (1..=last).map(move |s| (GroupId(g), s)))
                {
                    model.settle(group, sequence, Fate::Dropped);
                }
                model.drop_unread(last);
                real.give_up(last);
            }
            12 if rng.bool() => {
                assert_eq!(real.purge_unread(|_| false), model.unread(model.last).len() as u64);
                model.drop_unread(model.last);
            }
            _ if first <= last => {
                let fate =
                    [Fate::Acked, Fate::Acked, Fate::DeadLettered, Fate::Dropped][rng.usize(..4)];
                (first..=last).for_each(|sequence| model.settle(group, sequence, fate));
                real.settle(group, first, last, fate);
                real.advance_floor();
            }
            _ => {}
        }
        model.advance();
        real = crate::stored::decode(&crate::stored::encode(&real)).unwrap();
        let counters = real.counters;
        assert_eq!((real.ack_floor, counters.produced), (model.floor, model.last));
        assert_eq!([counters.delivered, counters.dropped, counters.dlq], model.counts);
        assert_eq!(real.count_unread(|_| false), model.unread(model.last).len() as u64);
        for (group, (start, settled)) in &model.groups {
            let unsettled = real.groups[group].count_unsettled(0, model.last);
            assert_eq!(unsettled, model.last - start - settled.len() as u64);
        }
    }
}

#[test]
fn each_message_ends_in_the_right_bucket() {
    let mut check = QuickCheck::new().rng(Gen::from_size_and_seed(100, 1)).tests(300);
    check.quickcheck(agrees_with_the_model as fn(u64));
}

#[test]
fn a_start_in_a_log_of_an_earlier_format_still_drops_what_it_passes_over() {
    use crate::model::TopicId;

    let (topic, mut state) = (TopicId(1), ShardState::default());
    let start_late = |state: &mut ShardState, group: u64| {
        let partition = state.partitions.get_mut(&topic.partition(0)).unwrap();
        partition.reach(partition.last + 5);
        partition.remove_group(GroupId(group - 1));
        partition.add_group(GroupId(group), Start::Latest);
        (partition.counters.dropped, partition.ack_floor)
    };
    let create = Command::CreateTopic { topic, numbers: vec![0], total: 1 };
    state.apply(ControlRecord::Command(1, create), &mut Vec::new());
    assert_eq!(start_late(&mut state, 1), (5, 5));
    state.apply(ControlRecord::KeepUnread, &mut Vec::new());
    assert_eq!(start_late(&mut state, 2), (5, 5));
}
