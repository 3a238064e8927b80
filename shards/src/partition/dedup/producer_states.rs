//! What a partition remembers of Kafka's idempotent producers.

use mortarmq_storage::layout;

use crate::content::kafka::Producer;
use crate::model::RequestError;

/// A producer has at most this many batches in flight.
const BATCHES_MAX: usize = 5;

/// One producer's last batches in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProducerState {
    pub epoch: i16,
    pub written_ms: u64,
    /// Oldest first: the producer's number for the first record, the count, and the first sequence.
    pub batches: Vec<(i32, u32, u64)>,
}

layout! { struct ProducerState { epoch: i16, written_ms: u64, batches: Vec<(i32, u32, u64)> } }

impl ProducerState {
    /// The first sequence of the batch that this one repeats, or `None` if it comes next.
    pub fn check(&self, producer: Producer, count: u32) -> Result<Option<u64>, RequestError> {
        let expected = match self.batches.last() {
            _ if producer.epoch < self.epoch => return Err(RequestError::StaleEpoch),
            Some(&(number, count, _)) if producer.epoch == self.epoch => {
                number.wrapping_add_unsigned(count) & i32::MAX
            }
            _ => 0,
        };
        let same = |batch: &&(i32, u32, u64)| {
            (self.epoch, batch.0, batch.1) == (producer.epoch, producer.sequence, count)
        };
        match self.batches.iter().find(same) {
            Some(&(.., first)) => Ok(Some(first)),
            None if producer.sequence == expected => Ok(None),
            None => Err(RequestError::SeqGap),
        }
    }

    pub fn push(&mut self, producer: Producer, count: u32, first: u64) {
        if std::mem::replace(&mut self.epoch, producer.epoch) != producer.epoch {
            self.batches.clear();
        } else if self.batches.len() == BATCHES_MAX {
            self.batches.remove(0);
        }
        self.batches.reserve_exact(1);
        self.batches.push((producer.sequence, count, first));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_wrap_repeats_are_known_and_epochs_start_at_0() {
        let (mut state, at) =
            (ProducerState::default(), |epoch, sequence| Producer { id: 1, epoch, sequence });
        state.push(at(1, i32::MAX - 1), 3, 10);
        assert_eq!(state.check(at(1, 1), 1), Ok(None));
        assert_eq!(state.check(at(1, i32::MAX - 1), 3), Ok(Some(10)));
        assert_eq!(state.check(at(1, 2), 1), Err(RequestError::SeqGap));
        assert_eq!(state.check(at(0, 1), 1), Err(RequestError::StaleEpoch));
        assert_eq!(state.check(at(2, 1), 1), Err(RequestError::SeqGap));
        assert_eq!(state.check(at(2, 0), 1), Ok(None));
        (1..=5).for_each(|number| state.push(at(1, number), 1, 12 + number as u64));
        assert_eq!(state.check(at(1, 1), 1), Ok(Some(13)));
        assert_eq!(state.check(at(1, i32::MAX - 1), 3), Err(RequestError::SeqGap));
    }
}
