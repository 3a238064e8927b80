//! Sends a retry to where its first try went, although an operator has changed the key hash since.
//!
//! Each partition knows only its own repeats. So for as long as they remember any, a message whose
//! key has moved is first looked for where the key was.

use std::collections::HashMap;

use mortarmq::protocol::KeyHash;
use mortarmq_shards::messages::{AdminAnswer, AdminRequest, Extras, Query, QueryAnswer};
use mortarmq_shards::model::{DedupId, Origin, PartitionId, Route};

use super::{KeyCache, Placed};

/// The cap on the producers and partitions that one connection remembers.
const REMEMBERED_MAX: usize = 4096;

/// What one connection has found out.
#[derive(Default)]
pub struct Retries {
    /// The highest seq that a producer had in a partition, by the version of the topic's keys. No
    /// seq above it can have had a try there, so those need no search.
    highest_seqs: HashMap<(u32, PartitionId, u64), Option<u64>>,
    /// The message that was last looked for, and the answers.
    search: Option<(Search, Vec<QueryAnswer>)>,
}

type Search = (u32, Origin, Option<DedupId>);

impl Retries {
    /// Where a message goes that the topic's hash has `placed`; or the request that will tell, whose
    /// answer goes to [`Retries::searched`].
    #[cold]
    pub fn place(
        &mut self,
        (cache, route): (&KeyCache, &Route),
        (key, placed): (&[u8], Placed),
        origin: Origin,
        extras: Extras,
    ) -> Result<Placed, Box<AdminRequest>> {
        let (former, version) = (cache.former_hashes(route), cache.get(route).version);
        let mut places = vec![placed];
        for hash in KeyHash::ALL.into_iter().filter(|hash| former.contains(*hash as usize)) {
            let partition = hash.partition(key, route.shards.len() as u16);
            places.extend((partition != placed.partition).then_some(Placed {
                partition,
                hash,
                ..placed
            }));
        }
        let stored = |place: &Placed| place.origin(origin, key, route);
        let name = |place: &Placed| {
            (version, route.topic.partition(place.partition), stored(place).producer)
        };
        let search = (version, origin, extras.id);
        if let Some((_, answers)) = self.search.take().filter(|(last, _)| *last == search) {
            if self.highest_seqs.len() >= REMEMBERED_MAX {
                self.highest_seqs.clear();
            }
            let (mut known, mut open) = (None, None);
            for (place, answer) in places.iter().zip(answers) {
                let QueryAnswer::Repeat { is_known, highest_seq } = answer else { continue };
                self.highest_seqs.insert(name(place), highest_seq);
                known = known.or(is_known.then_some(*place));
                // A partition refuses a seq that its producer's later ones have passed.
                open = open.or((highest_seq < Some(stored(place).seq)).then_some(*place));
            }
            return Ok(known.or(open).unwrap_or(placed));
        }
        let is_new_to = |place| {
            let highest_seq = self.highest_seqs.get(&name(place));
            origin.producer == 0
                || highest_seq.is_some_and(|highest| *highest < Some(stored(place).seq))
        };
        if places.len() == 1 || (extras.id.is_none() && places.iter().all(is_new_to)) {
            return Ok(placed);
        }
        self.search = Some((search, Vec::new()));
        let ask = |place| (name(place).1, Query::Repeat(stored(place), extras));
        Err(AdminRequest::Query(places.iter().map(ask).collect()).into())
    }

    /// `None` if the request was refused.
    pub fn searched(&mut self, answer: Option<AdminAnswer>) {
        match (&mut self.search, answer) {
            (Some((_, answers)), Some(AdminAnswer::QueryAnswers(given))) => *answers = given,
            _ => self.search = None,
        }
    }
}
