//! The bytes of the catalog's entries, of its state, and of a topic's limits.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use mortarmq_storage::layout;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::settings::{self, TopicLimits};
use super::state::{Catalog, CommandQueue, Edit, GroupKey, SharedMap, SharedSet, Topic};
use crate::cluster::Members;
use crate::groups::slots::CoordinatorSlots;
use crate::model::{GroupId, Route, ShardId, TopicId};
use crate::partition::deliver::Properties;
use crate::partition::publish::Keys;
use crate::replication::Configuration;
use crate::shard::Command;
use crate::stored::{decode_state, encode_state, old};

layout! { enum Edit {
    0 => Create { route: Route, epoch: u64 },
    1 => Command(topic: TopicId, command: Command),
    2 => Applied(serials: Vec<(ShardId, u64)>),
    5 => All(edits: Vec<Edit>),
    6 => Properties(topic: TopicId, properties: Properties),
    7 => Members(members: Members),
    8 => GroupProperties(topic: TopicId, group: GroupId, properties: Properties),
    9 => Owner(group: GroupKey, owner: Option<String>),
    10 => Timeline(shard: ShardId, timeline: u32),
    11 => Keys(topic: TopicId, keys: Keys),
    12 => StandAlone(dlq: TopicId, stands_alone: bool),
    13 => Slots(slots: CoordinatorSlots),
    64 => Configuration(configuration: Configuration),
} skip { Noop } old {
    3 => old::level_edit,
    4 => old::create_with_quota,
} }

layout! {
    struct Catalog {
        topics: SharedMap<TopicId, Topic>,
        names: SharedMap<Arc<str>, TopicId>,
        wire_ids: SharedMap<u16, TopicId>,
        last_dlq: (TopicId, u16),
        last_group: GroupId,
        owners: SharedMap<GroupKey, String>,
        queues: BTreeMap<ShardId, CommandQueue>,
        timelines: BTreeMap<ShardId, u32>,
        members: Option<Members>,
        configuration: Option<Configuration>,
        exclusive: SharedSet<TopicId>,
        slots: CoordinatorSlots,
    } skip { changed_at, group_index }
}

impl Catalog {
    pub(crate) fn encode(&self) -> Bytes {
        encode_state(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        decode_state(bytes, old::catalog_state).map(Self::indexed)
    }
}

/// Settings are stored by number, and only if they are set, so a new one changes no stored bytes.
impl Serialize for TopicLimits {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let set =
            settings::ALL.iter().filter_map(|setting| Some((setting.number, (setting.get)(self)?)));
        (Vec::from_iter(set), self.default_age, self.keeps_max_bytes, self.cleanup).serialize(out)
    }
}

impl<'de> Deserialize<'de> for TopicLimits {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (set, default_age, keeps_max_bytes, cleanup): (Vec<(u8, u64)>, _, _, _) =
            Deserialize::deserialize(input)?;
        let mut limits = Self { default_age, keeps_max_bytes, cleanup, ..Self::default() };
        for (number, value) in set {
            let unknown = || D::Error::custom("a topic setting is unknown");
            let setting = settings::ALL.get(usize::from(number)).ok_or_else(unknown)?;
            (setting.set)(&mut limits, Some(value));
        }
        Ok(limits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stored::decode;

    #[test]
    fn a_setting_of_a_later_release_is_not_skipped() {
        let with_number = |number| decode::<TopicLimits>(&[1, number, 9, 0, 0, 0]);
        assert_eq!(with_number(2).unwrap().max_bytes, Some(9));
        assert_eq!(with_number(settings::ALL.len() as u8), None);
    }
}
