//! Answers a retry that is older than what its producer's window keeps in memory, by searching the
//! partition's messages. The connection's later answers wait behind it.

use std::collections::VecDeque;

use mortarmq_storage::{Log, Result};

use super::waiters::Executed;
use crate::content::message::Messages;
use crate::model::{ConnectionId, Origin, PartitionId, RequestError};
use crate::partition::dedup::{DedupWindow, Lookup};
use crate::partition::publish::fence::FenceTable;
use crate::partition::publish::messages::{Outcome, Publish};
use crate::shard::ShardState;

/// A search goes back this many messages at first, and then twice as many each time.
const FIRST_STRETCH: u64 = 256;
const STRETCH_MAX: u64 = 1 << 16;
const READ_BYTES: usize = 1 << 20;

/// A search for one seq, which finds all later ones of that producer on its way.
#[derive(Debug)]
pub struct Recall {
    partition: PartitionId,
    origin: Origin,
    /// The messages up to here have left the disk, or some of them have.
    trimmed: u64,
    /// `None` if the producer is forgotten.
    window: Option<DedupWindow>,
    /// The producer's window of scheduled messages, which a search of the partition cannot find.
    scheduled: Option<DedupWindow>,
    /// A read failed, so what it did not find may be found later.
    pub failed: bool,
}

impl Recall {
    /// Lengthens the window until it reaches the seq, or the disk has no more of it.
    pub async fn search(&mut self, log: &Log) -> Result<()> {
        let Some(window) = &mut self.window else { return Ok(()) };
        let Some((rest_from, mut before)) = window.on_disk() else { return Ok(()) };
        let (lowest, mut stretch) = (rest_from.max(self.trimmed + 1), FIRST_STRETCH);
        while before > lowest && window.lookup(self.origin.seq) == Lookup::OnDisk {
            let from = before.saturating_sub(stretch).max(lowest);
            let (mut next, mut older) = (from, Vec::new());
            while next < before {
                let batches = log.read(self.partition.stream(), next, READ_BYTES).await?;
                if batches.first().is_none_or(|first| first.header.first > next) {
                    // They were trimmed meanwhile.
                    return Ok(());
                }
                let produced = batches.iter().flat_map(Messages::of).filter(|message| {
                    message.origin.producer == self.origin.producer
                        && (next..before).contains(&message.sequence)
                });
                older.extend(produced.map(|message| (message.origin.seq, message.sequence)));
                next = batches[batches.len() - 1].header.last() + 1;
            }
            *window = window.with_older(&older, from == rest_from);
            (before, stretch) = (from, STRETCH_MAX.min(2 * stretch));
        }
        Ok(())
    }

    /// The same search, failed and with nothing found.
    pub fn discarded(self) -> Self {
        Self { window: None, failed: true, ..self }
    }

    /// The sequence of a publish, or 0 if this search says nothing of it.
    fn answer(&self, publish: &Publish) -> Result<u64, RequestError> {
        let Origin { producer, seq } = publish.origin;
        let is_covered = (publish.partition, producer) == (self.partition, self.origin.producer)
            && seq >= self.origin.seq;
        let may_be_scheduled = || {
            let window = self.scheduled.as_ref().filter(|window| window.highest() >= Some(seq));
            window.is_some_and(|window| window.lookup(seq) == Lookup::Expired)
        };
        match &self.window {
            Some(window) if !is_covered || window.highest() < Some(seq) => Ok(0),
            Some(window) => match window.lookup(seq) {
                Lookup::OnDisk if self.failed => Err(RequestError::Busy),
                Lookup::OnDisk => Err(RequestError::SeqExpired),
                Lookup::Gap if may_be_scheduled() => Err(RequestError::SeqExpired),
                known => stored_at(known),
            },
            None if is_covered && self.failed => Err(RequestError::Busy),
            None if is_covered => Err(RequestError::SeqExpired),
            None => Ok(0),
        }
    }
}

#[derive(Debug, Default)]
pub struct Recalls {
    /// The connections take turns. The first answer of each waits for a search.
    parked: VecDeque<(ConnectionId, VecDeque<Executed>)>,
    searching: bool,
    /// How many searches have begun.
    pub count: u64,
}

/// Whether it is a repeat whose sequence is not known yet.
fn is_open(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Stored { sequence: 0, .. })
}

impl Recalls {
    /// Gives the answer back if it can be sent now.
    #[inline]
    pub fn admit(&mut self, answer: Executed) -> Option<Executed> {
        let connection = answer.reply_to.connection;
        match self.parked.iter_mut().find(|(parked, _)| *parked == connection) {
            Some((_, answers)) => answers.push_back(answer),
            None if answer.repeats && answer.outcomes.iter().any(is_open) => {
                self.parked.push_back((connection, [answer].into()));
            }
            None => return Some(answer),
        }
        None
    }

    pub fn poll(&mut self, state: &ShardState) -> Option<Recall> {
        let answer = self.parked.front().filter(|_| !self.searching)?.1.front()?;
        let &Publish { partition, origin, .. } =
            answer.ops[answer.outcomes.iter().position(is_open)?].publish()?;
        self.parked.rotate_left(1);
        (self.searching, self.count) = (true, self.count + 1);
        let known = state.partitions.get(&partition);
        let window = known.and_then(|known| known.producers.get(origin.producer));
        let window = window.filter(|window| window.highest() >= Some(origin.seq)).cloned();
        let trimmed = known.map_or(0, |known| known.trimmed).max(state.layers.of(partition).last());
        let scheduled = known.and_then(|known| known.scheduling.get(origin.producer)).cloned();
        Some(Recall { partition, origin, trimmed, window, scheduled, failed: false })
    }

    /// Returns the answers that can be sent now, in order, and fences the publishes to send again.
    pub fn finish(&mut self, recall: Recall, fences: &mut FenceTable) -> Vec<Executed> {
        self.searching = false;
        let mut ready = Vec::new();
        for (connection, answers) in &mut self.parked {
            for answer in answers.iter_mut().filter(|answer| answer.repeats) {
                for (op, outcome) in answer.ops.iter().zip(&mut answer.outcomes) {
                    let Some(publish) = op.publish() else { continue };
                    let Outcome::Stored { sequence: open @ 0, .. } = outcome else { continue };
                    match recall.answer(publish) {
                        Ok(sequence) => *open = sequence,
                        Err(error) => {
                            error.is_fencing().then(|| fences.raise(*connection, publish.name()));
                            *outcome = Outcome::Refused(error);
                        }
                    }
                }
            }
            let is_whole = |answer: &mut Executed| !answer.outcomes.iter().any(is_open);
            ready.extend(std::iter::from_fn(|| answers.pop_front_if(is_whole)));
        }
        self.parked.retain(|(_, answers)| !answers.is_empty());
        ready
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.parked.iter().map(|(connection, _)| *connection)
    }

    pub fn close(&mut self, gone: ConnectionId) {
        self.parked.retain(|(connection, _)| *connection != gone);
    }
}

/// 0 stands for a sequence that is not known yet.
pub fn stored_at(lookup: Lookup) -> Result<u64, RequestError> {
    match lookup {
        Lookup::Stored(sequence) => Ok(sequence),
        Lookup::OnDisk => Ok(0),
        Lookup::Gap => Err(RequestError::SeqGap),
        Lookup::Expired => Err(RequestError::SeqExpired),
    }
}
