//! The ack states of a partition's groups, which can be very many. It keeps them in the orders that
//! the partition's floor needs, so that an ACK or a commit costs the same however many there are.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut, Index, RangeBounds};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::ack_state::AckState;
use crate::model::GroupId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AckStates {
    all: BTreeMap<GroupId, Box<AckState>>,
    orders: Orders,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Orders {
    floors: BTreeSet<(u64, GroupId)>,
    /// Dead-letter subscriptions come last.
    starts: BTreeSet<((bool, u64), GroupId)>,
    metadata_bytes: u64,
}

/// Where one ack state is in those.
#[derive(Clone, Copy)]
struct Place {
    floor: u64,
    start: (bool, u64),
    metadata_bytes: u64,
}

impl Place {
    fn of(known: &AckState) -> Self {
        let metadata_bytes = known.committed_offset.as_ref().map_or(0, |it| it.metadata.len());
        let start = (known.is_dlq_subscription, known.start);
        Self { floor: known.floor, start, metadata_bytes: metadata_bytes as u64 }
    }
}

impl Orders {
    fn shift(&mut self, group: GroupId, from: Option<Place>, to: Option<Place>) {
        fn shift<K: Ord>(order: &mut BTreeSet<K>, [from, to]: [Option<K>; 2]) {
            if from != to {
                from.map(|key| order.remove(&key));
                order.extend(to);
            }
        }
        shift(&mut self.floors, [from, to].map(|place| Some((place?.floor, group))));
        shift(&mut self.starts, [from, to].map(|place| Some((place?.start, group))));
        let [before, after] = [from, to].map(|place| place.map_or(0, |it| it.metadata_bytes));
        self.metadata_bytes = self.metadata_bytes + after - before;
    }
}

/// An ack state that is being changed. It takes its new place when this is dropped.
pub struct AckStateMut<'a> {
    group: GroupId,
    ack_state: &'a mut AckState,
    before: Place,
    orders: &'a mut Orders,
}

impl Deref for AckStateMut<'_> {
    type Target = AckState;

    fn deref(&self) -> &AckState {
        self.ack_state
    }
}

impl DerefMut for AckStateMut<'_> {
    fn deref_mut(&mut self) -> &mut AckState {
        self.ack_state
    }
}

impl Drop for AckStateMut<'_> {
    fn drop(&mut self) {
        self.orders.shift(self.group, Some(self.before), Some(Place::of(self.ack_state)));
    }
}

impl AckStates {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn contains_key(&self, group: &GroupId) -> bool {
        self.all.contains_key(group)
    }

    pub fn get(&self, group: &GroupId) -> Option<&AckState> {
        self.all.get(group).map(Box::as_ref)
    }

    pub fn range(
        &self,
        groups: impl RangeBounds<GroupId>,
    ) -> impl Iterator<Item = (&GroupId, &AckState)> {
        self.all.range(groups).map(|(group, ack_state)| (group, &**ack_state))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&GroupId, &AckState)> {
        self.range(..)
    }

    pub fn keys(&self) -> impl Iterator<Item = &GroupId> {
        self.all.keys()
    }

    pub fn values(&self) -> impl Iterator<Item = &AckState> {
        self.all.values().map(Box::as_ref)
    }

    pub fn lowest_floor(&self) -> Option<u64> {
        self.orders.floors.first().map(|(floor, _)| *floor)
    }

    /// Those that are not dead-letter subscriptions, the earliest start first.
    pub fn readers(&self) -> impl Iterator<Item = &AckState> {
        let readers = self.orders.starts.range(..((true, 0), GroupId(0)));
        readers.map(|(_, group)| &self[group])
    }

    /// The others, in the same order.
    pub fn dlq_subscriptions(&self) -> impl Iterator<Item = (GroupId, &AckState)> {
        let subscriptions = self.orders.starts.range(((true, 0), GroupId(0))..);
        subscriptions.map(|(_, group)| (*group, &self[group]))
    }

    pub fn earliest_start(&self) -> Option<u64> {
        let subscription = self.dlq_subscriptions().next().map(|(_, ack_state)| ack_state);
        self.readers().next().into_iter().chain(subscription).map(|it| it.start).min()
    }

    /// The size of the metadata of all committed offsets.
    pub fn metadata_bytes(&self) -> u64 {
        self.orders.metadata_bytes
    }

    pub fn get_mut(&mut self, group: &GroupId) -> Option<AckStateMut<'_>> {
        let ack_state = self.all.get_mut(group)?;
        let before = Place::of(ack_state);
        Some(AckStateMut { group: *group, ack_state, before, orders: &mut self.orders })
    }

    pub fn change_all(&mut self, mut change: impl FnMut(GroupId, &mut AckState)) {
        for (&group, ack_state) in &mut self.all {
            let before = Place::of(ack_state);
            change(group, ack_state);
            self.orders.shift(group, Some(before), Some(Place::of(ack_state)));
        }
    }

    pub fn insert(&mut self, group: GroupId, ack_state: AckState) {
        let place = Place::of(&ack_state);
        let replaced = self.all.insert(group, ack_state.into());
        self.orders.shift(group, replaced.as_deref().map(Place::of), Some(place));
    }

    pub fn remove(&mut self, group: &GroupId) -> Option<Box<AckState>> {
        let removed = self.all.remove(group);
        self.orders.shift(*group, removed.as_deref().map(Place::of), None);
        removed
    }
}

impl Index<&GroupId> for AckStates {
    type Output = AckState;

    fn index(&self, group: &GroupId) -> &AckState {
        &self.all[group]
    }
}

impl FromIterator<(GroupId, AckState)> for AckStates {
    fn from_iter<T: IntoIterator<Item = (GroupId, AckState)>>(all: T) -> Self {
        let mut states = Self::default();
        all.into_iter().for_each(|(group, ack_state)| states.insert(group, ack_state));
        states
    }
}

impl Serialize for AckStates {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.all.serialize(out)
    }
}

impl<'de> Deserialize<'de> for AckStates {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let all = BTreeMap::<GroupId, Box<AckState>>::deserialize(input)?;
        Ok(all.into_iter().map(|(group, ack_state)| (group, *ack_state)).collect())
    }
}
