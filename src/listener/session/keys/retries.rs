//! Sends a retry to where its first try went, although an operator has changed the key hash since.
//!
//! A partition detects only duplicates of its own messages. So while the partitions may still
//! remember a first try, a message whose key has moved is first looked for in its former
//! partitions.

use std::collections::HashMap;

use mortarmq::protocol::KeyHash;
use mortarmq_shards::model::{DedupId, Origin, PartitionId, Route};
use mortarmq_shards::partition::publish::{Extras, Hashes, Keys};
use mortarmq_shards::partition::query::{Query, QueryAnswer};

use super::Placed;

/// The cap on the producers and partitions that one connection remembers.
const REMEMBERED_MAX: usize = 4096;

/// The results of one connection's searches.
#[derive(Default)]
pub struct Retries {
    /// The highest seq that a producer had in a partition, by the version of the topic's keys. No
    /// seq above it can have had a try there, so those need no search.
    highest_seqs: HashMap<(u32, PartitionId, u64), Option<u64>>,
    /// The message that was last looked for, and the answers.
    search: Option<(Sought, Vec<QueryAnswer>)>,
}

/// The version of the topic's keys, and what tells a message from others.
type Sought = (u32, Origin, Option<DedupId>);

pub struct Keyed<'a> {
    pub key: &'a [u8],
    pub origin: Origin,
    pub extras: Extras,
}

impl Retries {
    /// The partition for a message, where `placed` is the choice of the topic's current hash. If a
    /// search is needed first, returns its queries, whose answers go to [`Retries::searched`].
    #[cold]
    pub fn place(
        &mut self,
        route: &Route,
        keys: &mut Keys,
        Keyed { key, origin, extras }: Keyed<'_>,
        placed: Placed,
        unix_ms: u64,
    ) -> Result<Placed, Vec<(PartitionId, Query)>> {
        // The caller's copy forgets the earlier hashes once they expire, and then stops coming here.
        if keys.former_until_ms <= unix_ms {
            keys.former = Hashes::default();
        }
        let (former, version) = (keys.former, keys.version);
        let mut candidates = vec![placed];
        for hash in KeyHash::ALL.into_iter().filter(|hash| former.contains(*hash as usize)) {
            let partition = hash.partition(key, route.shards.len() as u16);
            if partition != placed.partition {
                candidates.push(Placed { partition, hash, ..placed });
            }
        }
        let stored = |candidate: &Placed| candidate.origin(origin, key, route);
        let name = |candidate: &Placed| {
            (version, route.topic.partition(candidate.partition), stored(candidate).producer)
        };
        let search = (version, origin, extras.id);
        if let Some((_, answers)) = self.search.take().filter(|(last, _)| *last == search) {
            if self.highest_seqs.len() >= REMEMBERED_MAX {
                self.highest_seqs.clear();
            }
            let (mut known, mut open) = (None, None);
            for (candidate, answer) in candidates.iter().zip(answers) {
                let QueryAnswer::Repeat { is_known, highest_seq } = answer else { continue };
                self.highest_seqs.insert(name(candidate), highest_seq);
                known = known.or(is_known.then_some(*candidate));
                // A partition refuses a seq that its producer's later ones have passed.
                open = open.or((highest_seq < Some(stored(candidate).seq)).then_some(*candidate));
            }
            return Ok(known.or(open).unwrap_or(placed));
        }
        let is_new_to = |candidate| {
            let highest_seq = self.highest_seqs.get(&name(candidate));
            origin.producer == 0
                || highest_seq.is_some_and(|highest| *highest < Some(stored(candidate).seq))
        };
        if candidates.len() == 1 || (extras.id.is_none() && candidates.iter().all(is_new_to)) {
            return Ok(placed);
        }
        self.search = Some((search, Vec::new()));
        let ask = |candidate| (name(candidate).1, Query::Repeat(stored(candidate), extras));
        Err(candidates.iter().map(ask).collect())
    }

    /// Takes the answer to a search, or `None` if the request was refused.
    pub fn searched(&mut self, answers: Option<Vec<QueryAnswer>>) {
        match (&mut self.search, answers) {
            (Some((_, answers)), Some(given)) => *answers = given,
            _ => self.search = None,
        }
    }
}
