//! The steps of one sweep that are in memory.

use std::collections::VecDeque;
use std::ops::Range;

use fnv::FnvHashMap;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Sweep, Swept};

use crate::model::PartitionId;
use crate::partition::cache::tail::consecutive;

/// How many steps are kept after the last that was used, and how many up to that.
const AHEAD_STEPS: usize = 4;
const BEHIND_STEPS: usize = 4;
/// How many a sweep has in memory at most.
pub const STEPS: u64 = (AHEAD_STEPS + BEHIND_STEPS + Sweep::STEPS_IN_FLIGHT) as u64;
/// The cursors that still need the oldest step hold the others up for this long at most.
const PATIENCE_MS: u64 = 50;

/// What a reader wants of one partition, and what it has been given.
pub struct Want {
    pub partition: PartitionId,
    pub from: u64,
    pub max_bytes: usize,
    pub batches: Vec<Batch>,
}

impl Want {
    pub fn new(partition: PartitionId, from: u64, max_bytes: usize) -> Self {
        Self { partition, from, max_bytes, batches: Vec::new() }
    }
}

#[derive(Default)]
pub struct Window {
    steps: VecDeque<Step>,
    /// How many of those lie after the last that was used.
    pub ahead: usize,
    /// The sequence at which the sweep will go on in each partition.
    pub next: FnvHashMap<PartitionId, u64>,
    /// Where the cursors that keep up with it go on. A fetch needs none, as it takes step by step.
    pub cursors: FnvHashMap<PartitionId, u64>,
    /// The partitions that some cursor needs of the oldest step, if that is next to go.
    awaited: Vec<PartitionId>,
    awaited_until_ms: u64,
}

#[derive(Default)]
struct Step {
    /// By partition.
    batches: Vec<Batch>,
    /// Where each partition's are among those, and their last sequence.
    places: FnvHashMap<PartitionId, (Range<usize>, u64)>,
    bytes: u64,
    /// How many batches readers have taken, and their size.
    taken: (u64, u64),
}

impl Step {
    fn new(Swept { mut batches, bytes }: Swept) -> Self {
        batches.sort_by_cached_key(|batch| batch.header.stream);
        let (mut places, mut start) = (FnvHashMap::default(), 0);
        for own in batches.chunk_by(|a, b| a.header.stream == b.header.stream) {
            let (last, end) = (own[own.len() - 1].header, start + own.len());
            let place = (std::mem::replace(&mut start, end)..end, last.last());
            places.insert(PartitionId(last.stream.0), place);
        }
        let bytes = bytes + (2 * batches.len() * size_of::<Batch>()) as u64;
        Self { batches, places, bytes, taken: (0, 0) }
    }

    /// Consecutive batches, from the one that holds `sequence`.
    #[inline]
    fn onwards(
        &self,
        partition: PartitionId,
        sequence: u64,
    ) -> impl Iterator<Item = &Batch> + use<'_> {
        let place = self.places.get(&partition).filter(|(_, last)| *last >= sequence);
        let own = place.map_or(&[][..], |(range, _)| &self.batches[range.clone()]);
        let rest = &own[own.partition_point(|batch| batch.header.last() < sequence)..];
        consecutive(rest.iter(), sequence)
    }

    /// Whether it has this sequence of a partition, or a later one.
    fn reaches(&self, partition: PartitionId, sequence: u64) -> bool {
        self.places.get(&partition).is_some_and(|(_, last)| *last >= sequence)
    }
}

impl Window {
    pub fn bytes(&self) -> u64 {
        self.steps.iter().map(|step| step.bytes).sum()
    }

    pub fn holds(&self, want: &Want) -> bool {
        self.steps.iter().rev().any(|step| step.onwards(want.partition, want.from).next().is_some())
    }

    /// Adds to what a reader has been given, oldest step first. Returns what is left of `room`.
    pub fn serve(&mut self, wants: &mut [Want], mut room: usize) -> usize {
        let count = self.steps.len();
        for (at, step) in self.steps.iter_mut().enumerate() {
            let (mut taken, mut is_cut) = (step.taken, false);
            for want in wants.iter_mut() {
                for batch in step.onwards(want.partition, want.from) {
                    if want.max_bytes == 0 || room == 0 {
                        is_cut = true;
                        break;
                    }
                    let bytes = batch.record().len();
                    (want.from, room) = (batch.header.last() + 1, room.saturating_sub(bytes));
                    want.max_bytes = want.max_bytes.saturating_sub(bytes);
                    want.batches.push(batch.clone());
                    taken = (taken.0 + 1, taken.1 + bytes as u64);
                }
            }
            if std::mem::replace(&mut step.taken, taken) != taken {
                self.ahead = self.ahead.min(count - at - 1);
            }
            if is_cut {
                break;
            }
        }
        room
    }

    /// Whether to read another step.
    pub fn has_room(&mut self, now_ms: u64) -> bool {
        let Self { steps, cursors, awaited, .. } = self;
        while awaited.pop_if(|id| !steps[0].reaches(*id, cursors[id])).is_some() {}
        self.ahead < AHEAD_STEPS && (awaited.is_empty() || now_ms >= self.awaited_until_ms)
    }

    /// Adds a step. Returns whether those that readers have passed were worth reading.
    pub fn push(&mut self, swept: Swept, now_ms: u64) -> bool {
        let step = Step::new(swept);
        for (id, (_, last)) in &step.places {
            let next = self.next.entry(*id).or_default();
            *next = (last + 1).max(*next);
        }
        self.steps.push_back(step);
        self.ahead += 1;
        let pays = self.steps.len() <= AHEAD_STEPS + BEHIND_STEPS || self.drop_oldest();
        if self.steps.len() == AHEAD_STEPS + BEHIND_STEPS {
            let oldest = self.steps[0].places.keys().copied();
            self.awaited = oldest.filter(|id| self.cursors.contains_key(id)).collect();
            self.awaited_until_ms = now_ms + PATIENCE_MS;
        }
        pays
    }

    fn drop_oldest(&mut self) -> bool {
        let sum = |part: fn(&Step) -> u64| self.steps.range(..BEHIND_STEPS).map(part).sum::<u64>();
        // Going on is cheaper than to plan again, so half the use is enough.
        let pays = Sweep::pays(sum(|it| it.taken.0), sum(|it| it.taken.1), sum(|it| it.bytes) / 2);
        let oldest = self.steps.pop_front().unwrap_or_default();
        for id in self.awaited.drain(..) {
            if oldest.reaches(id, self.cursors[&id]) {
                self.cursors.remove(&id);
            }
        }
        pays
    }
}
