//! Lets a dead-letter topic come before its *source*, the topic whose dead letters it takes, and
//! outlive it.
//!
//! A dead letter is written in the same entry that settles its message. So a dead-letter topic has
//! at least its source's partitions, on the same shards, and a later source is placed to match.

use super::state::{Catalog, Topic};
use crate::model::{PartitionId, Route, TopicId};
use crate::partition::deliver::Start;
use crate::shard::{Change, Command, CursorKey, ShardState, ShardTopic};

impl Catalog {
    /// The topic whose dead letters a dead-letter topic takes.
    pub fn source_of(&self, dlq: TopicId) -> Option<&Topic> {
        let later =
            || self.topics.range(TopicId::LATER_SOURCES..).find(|(id, _)| id.dlq() == dlq.dlq());
        self.topics.get(&dlq.declared()).or_else(|| Some(later()?.1))
    }

    /// Creates a dead-letter topic with no source, or gives one the partitions of `wanted` that it
    /// lacks.
    pub(crate) fn extend_dlq(&mut self, wanted: Route, epoch: u64) {
        let id = wanted.topic;
        let before = self.topics.get(&id).map_or([].into(), |dlq| dlq.route.shards.clone());
        let Some(added @ [_, ..]) = wanted.shards.get(before.len()..) else { return };
        self.count_partitions(added);
        if before.is_empty() {
            self.last_dlq = (id, wanted.wire_id);
            self.list(wanted.clone(), epoch);
        }
        // Its groups are counted by their partitions.
        let groups = self.topics[&id].groups.clone();
        groups.keys().for_each(|name| _ = self.take_group(id, name));
        self.update(id, |dlq| dlq.route.shards = before.iter().chain(added).copied().collect());
        groups.iter().for_each(|(name, group)| self.put_group(id, name, *group));
        let dlq = &self.topics[&id];
        let mut settings = vec![Command::ConfigureTopic(id, dlq.limits)];
        for (name, group) in &dlq.groups {
            let (start, name) = (Start::after_loss(name), name.clone());
            settings.push(Command::CreateGroup { topic: id, group: group.id, name, start });
            settings.push(Command::ConfigureGroup(group.id, group.rules));
        }
        let route = dlq.route.clone();
        for shard in route.distinct_shards() {
            let (numbers, total) = (route.numbers_on(shard).collect(), route.shards.len() as u16);
            self.enqueue(shard, Command::ExtendDlq { topic: id, numbers, total });
            for command in settings.iter().filter(|_| !before.contains(&shard)) {
                self.enqueue(shard, command.clone());
            }
        }
    }
}

impl ShardState {
    /// The source partition of a dead-letter partition. It need not exist.
    pub fn source_of(&self, dlq: PartitionId) -> PartitionId {
        let first = dlq.topic().declared();
        let mut sources =
            self.topics.range(first..=first).chain(self.topics.range(TopicId::LATER_SOURCES..));
        let source = sources.find(|(id, _)| id.dlq() == dlq.topic().dlq());
        source.map_or(first, |(id, _)| *id).partition(dlq.number())
    }

    pub(crate) fn extend_dlq(
        &mut self,
        id: TopicId,
        (numbers, total): (Vec<u16>, u16),
        changes: &mut Vec<Change>,
    ) {
        for partition in numbers.iter().map(|number| id.partition(*number)) {
            let known = self.partitions.entry(partition).or_default();
            for (&group, described) in self.groups.iter().filter(|(_, group)| group.topic == id) {
                if !known.groups.contains_key(&group) {
                    known.add_group(group, Start::after_loss(&described.name));
                    changes.push(Change::AckState(CursorKey { partition, group }));
                }
            }
        }
        let limits = self.topics.get(&id).map(|known| known.limits).unwrap_or_default();
        self.topics.insert(id, ShardTopic { numbers, total, limits });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::state::Edit;
    use crate::model::ShardId;
    use crate::shard::ControlRecord;

    const SHARDS: u16 = 3;

    /// Creates `t` or `t.dlq` with so many partitions, or deletes it if it is there.
    fn toggle(catalog: &mut Catalog, is_dlq: bool, partitions: u16) {
        let name = if is_dlq { "t.dlq" } else { "t" };
        let known = catalog.named(name).ok().filter(|topic| topic.stands_alone);
        let edit = match known.map(|topic| topic.route.topic) {
            Some(id) if is_dlq && catalog.source_of(id).is_some() => Edit::StandAlone(id, false),
            Some(id) => Edit::Command(id, Command::DeleteTopic(id)),
            None => {
                let route = catalog.place(name, partitions, SHARDS).unwrap();
                let alone = Edit::StandAlone(route.topic, true);
                Edit::All(vec![Edit::Create { route, epoch: 1 }, alone])
            }
        };
        catalog.edit(edit);
    }

    fn has_what_is_listed(catalog: &Catalog, shard: ShardId) -> bool {
        let mut state = ShardState::default();
        let queue = catalog.queues.get(&shard).cloned().unwrap_or_default();
        for (serial, command) in queue.pending {
            state.apply(ControlRecord::Command(serial, command), &mut Vec::new());
        }
        let routes = catalog.topics.values().map(|topic| &topic.route);
        let listed: Vec<_> = routes
            .flat_map(|route| route.numbers_on(shard).map(|number| route.topic.partition(number)))
            .collect();
        listed.len() == state.partitions.len()
            && queue.partitions == listed.iter().filter(|id| id.topic().is_dlq()).count()
            && listed.iter().all(|id| {
                state.partitions_of(id.topic()).contains(id)
                    && (id.topic().is_dlq() || state.source_of(id.dlq()) == *id)
                    && state.partitions.contains_key(&id.dlq())
            })
    }

    quickcheck::quickcheck! {
        fn each_partition_lies_with_its_dead_letters_in_any_order_of_creation(steps: Vec<(bool, u8)>) -> bool {
            let mut catalog = Catalog::default();
            steps.into_iter().take(12).all(|(is_dlq, partitions)| {
                toggle(&mut catalog, is_dlq, u16::from(partitions % 7) + 1);
                (0..SHARDS).all(|shard| has_what_is_listed(&catalog, ShardId(shard)))
            })
        }
    }
}
