//! What has to change for the catalog and the shards to agree.
//!
//! Messages win: a topic that only shards know of is listed again, under a made-up name.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::state::{Catalog, Edit, Group};
use crate::messages::Inventory;
use crate::model::names::DLQ_SUFFIX;
use crate::model::{GroupId, Route, ShardId, TopicId};
use crate::partition::deliver::Start;
use crate::shard::Command;

/// How many topics and groups the lost entries may have made, beyond those that left a trace.
const MARGIN: u64 = 1024;

/// Edits, and the catalog that they lead to.
struct CatalogDraft {
    catalog: Catalog,
    edits: Vec<Edit>,
    epoch: u64,
}

impl CatalogDraft {
    fn edit(&mut self, edit: Edit) {
        self.catalog.edit(edit.clone());
        self.edits.push(edit);
    }

    /// Lists a topic, under the id for clients that comes after `skip` others.
    fn create(&mut self, topic: TopicId, name: &str, shards: Vec<ShardId>, skip: u64) {
        let wire_id = self.catalog.free_wire_ids().take(skip as usize + 1).last();
        let Some(wire_id) = wire_id.map(|id| id + u16::from(topic.is_dlq())) else { return };
        let route = Route { topic, wire_id, name: name.into(), shards: shards.into() };
        self.edit(Edit::Create { route, epoch: self.epoch });
        if topic.is_dlq() {
            self.edit(Edit::StandAlone(topic, true));
        }
    }

    /// Uses up ids and serials by making a topic and deleting it.
    fn skip(
        &mut self,
        (topic, group): (TopicId, GroupId),
        wire_ids: u64,
        serials: u64,
        shards: &[ShardId],
    ) {
        self.create(topic, "$skipped", shards.to_vec(), wire_ids);
        let (name, start) = (String::new(), Start::Latest);
        self.edit(Edit::Command(topic, Command::CreateGroup { topic, group, name, start }));
        (0..serials).for_each(|_| self.edit(Edit::Command(topic, Command::Salvage(topic))));
        self.edit(Edit::Command(topic, Command::DeleteTopic(topic)));
    }
}

/// What brings the catalog up to the shards. The commands that these edits leave are marked as
/// applied, since the shards are ahead of them.
pub fn catalog_edits(
    catalog: &Catalog,
    shards: &BTreeMap<ShardId, Inventory>,
    must_skip: bool,
    epoch: u64,
) -> Vec<Edit> {
    let last_serial =
        |catalog: &Catalog, shard| catalog.queues.get(shard).map_or(0, |queue| queue.last_serial);
    let leads = shards
        .iter()
        .map(|(id, inventory)| inventory.serial.saturating_sub(last_serial(catalog, id)));
    let topics = shards
        .values()
        .flat_map(|inventory| inventory.topics.keys().chain(inventory.strays.keys()));
    let unlisted: BTreeSet<_> = topics.filter(|id| !catalog.topics.contains_key(id)).collect();
    // A dead-letter topic is listed along with its source, if it has one.
    let orphans: BTreeSet<_> = (unlisted.iter().copied())
        .filter(|id| !id.is_dlq() || !unlisted.contains(&id.declared()))
        .collect();
    let lost: u64 = leads.clone().sum();
    if !must_skip && lost == 0 && orphans.is_empty() {
        return Vec::new();
    }
    let all: Vec<_> = shards.keys().copied().collect();
    let last_topic = orphans.iter().map(|id| id.dlq().0).fold(catalog.last_dlq.0.0, u64::max);
    let groups = || shards.values().flat_map(|inventory| &inventory.groups);
    let last_group = groups().map(|(id, _)| id.0).fold(catalog.last_group.0, u64::max);
    let unused =
        (TopicId(last_topic + 2 * (lost + MARGIN) + 1), GroupId(last_group + lost + MARGIN));

    let mut draft = CatalogDraft { catalog: catalog.clone(), edits: Vec::new(), epoch };
    draft.skip(unused, lost + MARGIN, leads.max().unwrap_or(0), &all);
    for &topic in orphans {
        let parts = || {
            shards.iter().filter_map(|(id, inventory)| {
                Some((*id, inventory.topics.get(&topic).or(inventory.strays.get(&topic))?))
            })
        };
        // A shard that has the rest of the topic would never be told to make the other partitions.
        let lacking = shards.iter().find(|(_, inventory)| !inventory.topics.contains_key(&topic));
        let lacking = lacking.map_or(all[0], |(id, _)| *id);
        let mut partition_shards =
            vec![lacking; parts().map(|(_, part)| part.total.into()).max().unwrap_or(1)];
        for (shard, part) in parts() {
            part.numbers.iter().for_each(|number| partition_shards[usize::from(*number)] = shard);
        }
        let suffix = if topic.is_dlq() { DLQ_SUFFIX } else { "" };
        let mut names =
            (0..).map(|more| format!("_salvaged.{}{}{suffix}", topic.0, "_".repeat(more)));
        let name = names.find(|name| catalog.named(name).is_err()).unwrap_or_default();
        tracing::error!(topic = name, "the catalog lost this topic's name; its messages are kept");
        draft.create(topic, &name, partition_shards, 0);
        for id in [topic, topic.dlq()] {
            let known = shards.values().find_map(|inventory| inventory.topics.get(&id));
            draft.edit(Edit::limits(id, known.map(|known| known.limits).unwrap_or_default()));
        }
    }
    for (&group, known) in groups() {
        let (topic, name) = (known.topic, known.name.clone());
        let start = Start::after_loss(&name);
        if draft.catalog.topics.get(&topic).is_some_and(|listed| !listed.groups.contains_key(&name))
        {
            draft.edit(Edit::Command(topic, Command::CreateGroup { topic, group, name, start }));
            draft.edit(Edit::Command(topic, Command::ConfigureGroup(group, known.rules)));
        }
    }
    // Creating the old topics and groups again has set the catalog's last ids back to theirs, so
    // skip ahead once more.
    draft.skip(unused, 0, 0, &all);
    let applied = all.iter().map(|shard| (*shard, last_serial(&draft.catalog, shard))).collect();
    draft.edit(Edit::Applied(applied));
    draft.edits
}

/// What brings a shard up to the catalog.
pub fn shard_commands(catalog: &Catalog, shard: ShardId, has: &Inventory) -> Vec<Command> {
    let mut commands = Vec::new();
    let mut listed = BTreeSet::new();
    let hosted = catalog.topics.iter().filter(|(_, topic)| topic.route.shards.contains(&shard));
    for (&topic, wanted) in hosted {
        let known = has.topics.get(&topic);
        let numbers: Vec<_> = wanted.route.numbers_on(shard).collect();
        let total = wanted.route.shards.len() as u16;
        let comes_with_source = || {
            let source = catalog.topics.get(&topic.declared());
            source.is_some_and(|source| source.route.shards == wanted.route.shards)
        };
        if known.is_none() && !topic.is_dlq() {
            commands.push(Command::CreateTopic { topic, numbers, total });
        } else if topic.is_dlq() && known.map_or(!comes_with_source(), |known| known.total < total)
        {
            commands.push(Command::ExtendDlq { topic, numbers, total });
        }
        if known.map(|known| known.limits).unwrap_or_default() != wanted.limits {
            commands.push(Command::ConfigureTopic(topic, wanted.limits));
        }
        for (name, &Group { id: group, rules }) in &wanted.groups {
            let known = known.and(has.groups.get(&group));
            if known.is_none() {
                let (name, start) = (name.clone(), Start::after_loss(name));
                commands.push(Command::CreateGroup { topic, group, name, start });
            }
            if known.map(|known| known.rules).unwrap_or_default() != rules {
                commands.push(Command::ConfigureGroup(group, rules));
            }
            listed.insert(group);
        }
    }
    let unlisted = has.groups.keys().filter(|id| !listed.contains(id));
    commands.extend(unlisted.copied().map(Command::DeleteGroup));
    commands
}
