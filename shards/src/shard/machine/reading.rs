//! Which read from the log comes next, what memory has of it, and who gets its result.

use mortarmq_storage::record::Batch;

use super::Shard;
use crate::content::kafka::record_batch;
use crate::partition::deliver::ReadResult;
use crate::partition::fetch::{FetchContext, Fetches};
use crate::partition::query::QueryReply;
use crate::partition::{Purpose, Read};
use crate::shard::Outgoing;

/// Scheduled messages move on while the next entry is smaller than this.
const SCHEDULED_BYTES: usize = 1 << 20;

impl Shard {
    /// The next read that it needs, with the batches for it if they are in memory. Its result goes
    /// to [`Shard::loaded`].
    pub fn poll_read(&mut self) -> Option<(Read, Vec<Batch>)> {
        loop {
            let read = self.sweeping.poll_read(&self.sweeps).or_else(|| self.next_read())?;
            if let Some(batches) = self.cached(read) {
                return Some((read, batches));
            }
        }
    }

    /// `None` if it waits for a sweep.
    fn cached(&mut self, read: Read) -> Option<Vec<Batch>> {
        let Self { state, dispatcher, sweeps, .. } = self;
        let Purpose::Cursor(key) = read.purpose else { return Some(Vec::new()) };
        // A cursor takes native batches from the tail by itself. Kafka's have to be converted.
        let (mut bytes, tail) = (0, dispatcher.cache.tail.onwards(key.partition, read.from));
        let recent = Vec::from_iter(tail.cloned().take_while(|batch| {
            let fits = bytes < read.max_bytes && record_batch(batch).is_some();
            bytes += batch.record().len();
            fits
        }));
        let is_sweepable = |&(id, from): &_| state.is_in_segments(id, from);
        if !recent.is_empty()
            || !self.leadership.is_serving()
            || !is_sweepable(&(key.partition, read.from))
        {
            return Some(recent);
        }
        let starts = || dispatcher.next_reads(key.group).filter(is_sweepable).collect();
        self.sweeping.serve((key.partition, read), sweeps, starts, self.now.ms())
    }

    pub(super) fn with_fetches(
        &mut self,
        act: impl FnOnce(&mut Fetches, &mut FetchContext<'_>, &mut Outgoing),
    ) {
        let Self { state, sweeps, ahead_us, .. } = self;
        let (tail, error) = (&self.dispatcher.cache.tail, self.leadership.commit_error());
        let mut context = FetchContext { state, tail, sweeps, error, ahead_us: *ahead_us };
        act(&mut self.fetches, &mut context, &mut self.out);
    }

    fn next_read(&mut self) -> Option<Read> {
        // What it reads goes into the next entry, so it waits while that is large.
        let has_room = self.proposal.bytes() < SCHEDULED_BYTES;
        let scheduled = has_room.then(|| self.scheduler.poll_read(&self.state, self.now)).flatten();
        while let Some((reply_to, result)) = self.scheduler.poll_ended() {
            self.answer_query(reply_to, result.map(QueryReply::OnCommit));
        }
        let urgent = scheduled.or_else(|| self.queries.poll_read());
        // Neither kind of consumer may starve the other.
        self.fetches_first ^= true;
        urgent.or_else(|| match self.fetches_first {
            true => self.fetches.poll_read().or_else(|| self.dispatcher.poll_read()),
            false => self.dispatcher.poll_read().or_else(|| self.fetches.poll_read()),
        })
    }

    pub fn loaded(&mut self, read: Read, result: ReadResult) {
        match read.purpose {
            Purpose::Cursor(key) => self.dispatcher.loaded(key, read.from, result),
            Purpose::Fetch(connection, at) => {
                self.fetches.loaded((connection, at), result, &self.state, &mut self.out)
            }
            Purpose::Drain(topic, bucket, step_downs) => {
                let proposal = self.may_move(topic).then_some(&mut self.proposal);
                let drain = (topic, bucket, step_downs);
                self.scheduler.drain(drain, result, &self.state, proposal, self.now);
            }
            Purpose::Search(reply_to, bucket) => {
                let topic = self.scheduler.topic_searched(reply_to);
                let may_move = topic.is_some_and(|topic| self.may_move(topic));
                let proposal = may_move.then_some(&mut self.proposal);
                self.scheduler.searched((reply_to, bucket), result, proposal);
            }
            Purpose::Query(reply_to, partition) => {
                let proposal = self.may_redrive(partition).map(|()| &mut self.proposal);
                let start = (partition, read.from);
                let reply = self.queries.loaded(reply_to, start, result, &self.state, proposal);
                self.answer_query(reply_to, reply);
            }
        }
    }
}
