//! Takes the scheduler's searches through their buckets, one read at a time.

use super::search::Search;
use super::{READ_BYTES, Scheduler};
use crate::content::message::Messages;
use crate::messages::ReplyTo;
use crate::model::{BucketId, RequestError, ShardId, TopicId};
use crate::partition::cache::{Purpose, Read};
use crate::partition::deliver::ReadResult;
use crate::partition::publish::Proposal;
use crate::partition::query::{Query, QueryAnswer};
use crate::partition::schedule::envelope::Delayed;
use crate::shard::{ControlRecord, ShardState};

const SEARCHES_MAX: usize = 1024;
/// How many of them read at once.
const READERS_MAX: usize = 2;

impl Scheduler {
    /// Begins to answer a query. The shard's clock is `ahead_us` past the wall clock.
    pub fn search(
        &mut self,
        reply_to: ReplyTo,
        topic: TopicId,
        query: Query,
        shard: ShardId,
        ahead_us: i64,
    ) {
        if self.searches.len() >= SEARCHES_MAX {
            return self.ended.push((reply_to, Err(RequestError::Busy)));
        }
        let search = Search::new(topic, query, self.wheels.get(&topic), shard, ahead_us / 1000);
        self.searches.insert(reply_to, search);
    }

    /// The result of a search that has ended. It holds once all that is staged is committed.
    pub fn poll_ended(&mut self) -> Option<(ReplyTo, Result<QueryAnswer, RequestError>)> {
        self.ended.pop()
    }

    pub(super) fn poll_search(&mut self, state: &ShardState) -> Option<Read> {
        let askers: Vec<_> = self.searches.keys().copied().take(READERS_MAX).collect();
        let mut has_ended = false;
        for reply_to in askers {
            if let Some(read) = self.next_read(reply_to, state) {
                return Some(read);
            } else if self.searches[&reply_to].rests.is_empty() {
                let search = self.searches.remove(&reply_to).expect("it was just there");
                self.ended.push((reply_to, Ok(search.answer())));
                has_ended = true;
            }
        }
        if has_ended { self.poll_search(state) } else { None }
    }

    fn next_read(&mut self, reply_to: ReplyTo, state: &ShardState) -> Option<Read> {
        let search = self.searches.get_mut(&reply_to).filter(|search| !search.is_reading)?;
        while let Some((&(start_ms, id), &rest)) = search.rests.first_key_value() {
            let wheel = self.wheels.get(&search.topic).filter(|_| search.needs(rest.slot));
            let bucket = wheel.and_then(|wheel| wheel.bucket(id, rest.slot));
            let (mut from, mut is_known) = (Some(rest.next), false);
            loop {
                from = from.and_then(|from| bucket?.next_from(from));
                let Some((at, key)) = from.zip(search.key.as_ref()) else { break };
                let candidate;
                (candidate, is_known) = self.fingerprints.next_candidate(id, at, key);
                if from.replace(candidate) == Some(candidate) {
                    break;
                }
            }
            let Some(from) = from.filter(|from| *from <= rest.last) else {
                search.rests.pop_first();
                continue;
            };
            search.rests.entry((start_ms, id)).and_modify(|rest| rest.next = from);
            // Only what is committed can be read, and the commit brings it here again.
            search.is_reading = state.last_in(id.stream()) >= Some(from);
            let max_bytes = if is_known { 1 } else { 2 * READ_BYTES };
            let (stream, purpose) = (id.stream(), Purpose::Search(reply_to, id));
            return search.is_reading.then_some(Read { stream, from, max_bytes, purpose });
        }
        None
    }

    /// The topic of a search that is under way.
    pub fn topic_searched(&self, reply_to: ReplyTo) -> Option<TopicId> {
        self.searches.get(&reply_to).map(|search| search.topic)
    }

    /// Takes what was read for a search. Without a proposal, one that cancels reads it again.
    pub fn searched(
        &mut self,
        (reply_to, id): (ReplyTo, BucketId),
        result: ReadResult,
        proposal: Option<&mut Proposal>,
    ) {
        let Some(search) = self.searches.get_mut(&reply_to) else { return };
        search.is_reading = false;
        let batches = match result {
            Ok(batches) => batches,
            Err(error) => {
                self.searches.remove(&reply_to);
                return self.ended.push((reply_to, Err(error)));
            }
        };
        let Some((&rest_key, &rest)) = search.rests.first_key_value() else { return };
        let (topic, mut cancelled, mut next) = (search.topic, Vec::new(), rest.next);
        let wheel = self.wheels.get(&topic).filter(|_| proposal.is_some() || !search.cancels());
        let Some(bucket) = wheel.and_then(|wheel| wheel.bucket(id, rest.slot)) else { return };
        for message in batches.iter().flat_map(Messages::of) {
            next = next.max(message.sequence + 1);
            let Some(envelope) = Delayed::of(&message) else { continue };
            if search.key.is_some() {
                self.fingerprints.learn(id, bucket, message.sequence, envelope.open().key);
            }
            if bucket.has(message.sequence)
                && search.meet((id, rest.slot), message.sequence, &envelope)
            {
                cancelled.push(message.sequence);
            }
        }
        search.rests.entry(rest_key).and_modify(|rest| rest.next = next);
        if let Some(proposal) = proposal.filter(|_| !cancelled.is_empty()) {
            proposal.record([ControlRecord::Cancelled(id, cancelled.clone())]);
            self.change(topic, rest.slot, |bucket| bucket.cancel(cancelled));
        }
    }
}
