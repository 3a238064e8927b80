//! Stretches of the log that are read whole, a little ahead of those who catch up on many partitions.
//!
//! A sweep *carries* a partition if it will come to the batch that a reader wants next. That reader
//! waits for the sweep, so that its partitions stay abreast. Any other reads for itself.

mod window;

use std::collections::BTreeMap;

use mortarmq_storage::record::StreamId;
use mortarmq_storage::{Log, Result, Sweep, Swept};

pub use self::window::Want;
use self::window::{STEPS, Window};
use crate::model::PartitionId;

const STEP_MAX_BYTES: u64 = 2 << 20;
/// A step is small enough for so many sweeps to fit the budget.
const FITTING: u64 = 3;
/// A sweep is dropped after so many seconds without use. After one that was in vain, none begins
/// for as long.
const IDLE_TICKS: u8 = 2;

pub type SweepId = u64;

/// Disk work for the shard's driver. Its result goes to [`Sweeps::finish`].
pub enum SweepWork {
    /// With the size of a step.
    Plan(Vec<(StreamId, u64)>, usize),
    Step(Sweep),
}

pub enum SweepResult {
    Planned(Sweep, Vec<(StreamId, u64)>),
    Stepped(Sweep, Swept),
}

impl SweepWork {
    /// `None` if the sweep would not pay, or has ended.
    pub async fn run(self, log: Log) -> Result<Option<SweepResult>> {
        Ok(match self {
            Self::Plan(wanted, step_bytes) => (log.plan_sweep(wanted, step_bytes).await?)
                .map(|(sweep, carried)| SweepResult::Planned(sweep, carried)),
            Self::Step(mut sweep) => sweep.step().await?.map(|it| SweepResult::Stepped(sweep, it)),
        })
    }
}

#[derive(Default)]
pub struct Sweeps {
    all: BTreeMap<SweepId, Running>,
    last_id: SweepId,
    budget_bytes: u64,
    resting_ticks: u8,
}

#[derive(Default)]
struct Running {
    window: Window,
    /// What it can do next. It has none while that is under way, or once it has ended.
    work: Option<SweepWork>,
    has_ended: bool,
    /// What its window is expected to take.
    reserved_bytes: u64,
    idle_ticks: u8,
}

impl Running {
    fn carries(&self, want: &Want) -> bool {
        !self.has_ended && self.window.next.get(&want.partition) == Some(&want.from)
    }

    fn serve(&mut self, wants: &mut [Want], room: usize) -> usize {
        let left = self.window.serve(wants, room);
        if left < room {
            self.idle_ticks = 0;
        }
        left
    }
}

impl Sweeps {
    pub fn bytes(&self) -> u64 {
        self.all.values().map(|sweep| sweep.window.bytes().max(sweep.reserved_bytes)).sum()
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.budget_bytes = bytes;
        while self.bytes() > bytes {
            self.all.pop_last();
        }
    }

    /// Gives a fetch what is in memory, up to about `room` bytes.
    pub fn serve_fetch(&mut self, wants: &mut [Want], room: usize) {
        self.all.values_mut().fold(room, |room, sweep| sweep.serve(wants, room));
    }

    /// The same for a cursor, whom the sweep then waits for.
    pub fn serve_cursor(&mut self, want: &mut Want) {
        for sweep in self.all.values_mut() {
            if sweep.serve(std::slice::from_mut(want), usize::MAX) < usize::MAX {
                sweep.window.cursors.insert(want.partition, want.from);
            }
        }
    }

    /// Whether a later fetch will be given this, if the present one was not.
    pub fn will_serve(&self, want: &Want) -> bool {
        self.all.values().any(|sweep| sweep.carries(want) || sweep.window.holds(want))
    }

    /// Has a sweep that carries one of these go on, for a reader who has found nothing in it.
    pub fn urge(&mut self, wants: &[Want]) -> Option<SweepId> {
        let (id, sweep) =
            self.all.iter_mut().find(|(_, sweep)| wants.iter().any(|want| sweep.carries(want)))?;
        (sweep.window.ahead, sweep.idle_ticks) = (0, 0);
        Some(*id)
    }

    /// Has a sweep planned from these sequences, if there is room for one. It will wait for each of
    /// them if they `are_cursors`.
    pub fn begin(&mut self, starts: Vec<(PartitionId, u64)>, are_cursors: bool) -> Option<SweepId> {
        let step_bytes = (self.budget_bytes / FITTING / STEPS).clamp(1, STEP_MAX_BYTES);
        let mut sweep = Running { reserved_bytes: STEPS * step_bytes, ..Running::default() };
        if self.resting_ticks > 0 || self.bytes() + sweep.reserved_bytes > self.budget_bytes {
            return None;
        }
        let wanted = starts.iter().map(|(id, from)| (id.stream(), *from)).collect();
        sweep.work = Some(SweepWork::Plan(wanted, step_bytes as usize));
        sweep.window.cursors.extend(starts.into_iter().filter(|_| are_cursors));
        self.last_id += 1;
        self.all.insert(self.last_id, sweep);
        Some(self.last_id)
    }

    /// Whether a reader who waits for this sweep has to wait longer.
    pub fn is_busy(&self, id: SweepId) -> bool {
        self.all.get(&id).is_some_and(|sweep| sweep.window.ahead == 0 && !sweep.has_ended)
    }

    pub fn poll_work(&mut self, now_ms: u64) -> Option<(SweepId, SweepWork)> {
        self.all.iter_mut().find_map(|(id, Running { work, window, .. })| {
            Some((*id, work.take_if(|_| window.has_room(now_ms))?))
        })
    }

    pub fn finish(&mut self, id: SweepId, result: Option<SweepResult>, now_ms: u64) {
        let Some(Running { window, work, has_ended, .. }) = self.all.get_mut(&id) else { return };
        match result {
            Some(SweepResult::Planned(sweep, carried)) => {
                window.next.extend(carried.into_iter().map(|(id, from)| (PartitionId(id.0), from)));
                *work = Some(SweepWork::Step(sweep));
            }
            Some(SweepResult::Stepped(sweep, swept)) => match window.push(swept, now_ms) {
                true => *work = Some(SweepWork::Step(sweep)),
                false => (*has_ended, self.resting_ticks) = (true, IDLE_TICKS),
            },
            None if window.bytes() == 0 => _ = self.all.remove(&id),
            None => *has_ended = true,
        }
    }

    /// Once a second.
    pub fn tick(&mut self) {
        self.resting_ticks = self.resting_ticks.saturating_sub(1);
        self.all.retain(|_, sweep| {
            sweep.idle_ticks += 1;
            sweep.idle_ticks <= IDLE_TICKS
        });
    }

    pub fn clear(&mut self) {
        self.all.clear();
    }
}
