//! One executor's part of `memory_max_bytes`, and who may take how much of it.
//!
//! Whoever holds memory has a [`Claim`] on the pool, which says what it holds and answers how much
//! it may. There are two kinds of use:
//!
//! - A *firm* one cannot give its memory back. It may grow into whatever the other firm ones leave,
//!   and each of those keeps a margin to grow by.
//! - A *cache* has what no firm use needs, and gives it back when one does. A cache may take all of
//!   that while it is alone. When several want more, each is entitled to an even share.
//!
//! Every use is also assured of a small part, whatever the others hold.

use std::cell::Cell;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use strum::{EnumCount, IntoStaticStr, VariantArray};

/// `/stats` shows the uses by these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Use {
    /// From their first byte until they are answered.
    Requests,
    /// Answers and deliveries, and the work on them.
    Answers,
    /// Topics, partitions and groups. The catalog limits their number.
    Definitions,
    /// As if each one's window were as short as it can be.
    Producers,
    DedupIds,
    /// The metadata of Kafka's committed offsets.
    Offsets,
    /// The members of Kafka's groups.
    Members,
    Compaction,
    /// States on their way into a checkpoint, a backup or another replica.
    Snapshots,
    /// The first of the caches: the newest batches.
    Tail,
    ReadAhead,
    /// Messages that wait behind a key.
    Held,
    /// Entries that are not applied, or that a follower still needs.
    Entries,
    /// The older parts of producers' windows.
    Windows,
    /// The keys of scheduled messages.
    ScheduledKeys,
}

const CACHES: usize = Use::COUNT - Use::Tail as usize;
/// These firm uses soon end, and can wait. The others would have to refuse, so they go first.
const BRIEF: [Use; 4] = [Use::Requests, Use::Answers, Use::Compaction, Use::Snapshots];

impl Use {
    fn is_cache(self) -> bool {
        self as usize >= Self::Tail as usize
    }

    /// The part of a pool that it is assured of. For a firm use that is also its margin.
    fn assured_bytes(self, pool_bytes: u64) -> u64 {
        match self {
            Self::Definitions | Self::Snapshots => 0,
            Self::Requests | Self::Answers => pool_bytes / 16,
            _ if self.is_cache() => pool_bytes / 64,
            _ => pool_bytes / 32,
        }
    }

    /// The most that it may have in one pool. What goes into checkpoints has a ceiling, because a
    /// shard does nothing else while it encodes one. Requests and answers are copied on their way.
    fn ceiling_bytes(self, Pool { node_bytes, bytes, .. }: &Pool) -> u64 {
        match self {
            Self::Requests => bytes / 3,
            Self::Answers => bytes / 2,
            Self::Producers | Self::DedupIds | Self::Offsets | Self::Windows => node_bytes / 8,
            Self::Members | Self::Compaction => node_bytes / 4,
            _ => *node_bytes,
        }
    }
}

/// What some claims hold together.
#[derive(Debug, Default)]
struct Sum {
    bytes: Cell<u64>,
    /// How many of them hold any.
    holders: Cell<u64>,
}

impl Sum {
    fn replace(&self, before: u64, after: u64) {
        self.bytes.update(|bytes| bytes + after - before);
        self.holders.update(|count| count + u64::from(after > 0) - u64::from(before > 0));
    }

    /// What the one of them that holds `own_bytes` leaves of `bytes` if the others stay as they are.
    fn rest(&self, bytes: u64, own_bytes: u64) -> u64 {
        (bytes + own_bytes).saturating_sub(self.bytes.get())
    }

    fn even_share(&self, bytes: u64, own_bytes: u64) -> u64 {
        bytes / (self.holders.get() + u64::from(own_bytes == 0))
    }

    fn fair_share(&self, bytes: u64, own_bytes: u64) -> u64 {
        self.rest(bytes, own_bytes).max(self.even_share(bytes, own_bytes))
    }
}

#[derive(Debug, Default)]
pub struct Pool {
    node_bytes: u64,
    bytes: u64,
    /// What is left once every firm use has its margin.
    shared_bytes: u64,
    uses: [Sum; Use::COUNT],
    /// These two add up `uses`.
    firm: Sum,
    caches: Sum,
}

/// The size of a pool, and what each [`Use`] holds of it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PoolReport {
    pub bytes: u64,
    used_bytes: [u64; Use::COUNT],
}

impl PoolReport {
    pub fn uses(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Use::VARIANTS.iter().map(<&str>::from).zip(self.used_bytes)
    }
}

impl Pool {
    /// The pool of one of so many `executors`, which share `node_bytes`.
    pub fn new(node_bytes: u64, executors: u16) -> Rc<Self> {
        let bytes = node_bytes / u64::from(executors);
        let firm = Use::VARIANTS.iter().filter(|kind| !kind.is_cache());
        let shared_bytes = bytes - firm.map(|kind| kind.assured_bytes(bytes)).sum::<u64>();
        Rc::new(Self { node_bytes, bytes, shared_bytes, ..Self::default() })
    }

    pub fn claim(self: &Rc<Self>, kind: Use) -> Claim {
        Claim { pool: self.clone(), kind, bytes: 0 }
    }

    pub fn report(&self) -> PoolReport {
        let used_bytes = self.uses.each_ref().map(|sum| sum.bytes.get());
        PoolReport { bytes: self.bytes, used_bytes }
    }

    /// How much all the claims of one use may hold together.
    fn allowance(&self, kind: Use) -> u64 {
        let (own_bytes, assured) =
            (self.uses[kind as usize].bytes.get(), kind.assured_bytes(self.bytes));
        let bytes = if kind.is_cache() {
            self.caches.fair_share(self.firm.rest(self.shared_bytes, 0), own_bytes)
        } else {
            let for_caches = CACHES as u64 * Use::Tail.assured_bytes(self.bytes);
            let firm_bytes = self.shared_bytes + assured - for_caches;
            let due = self.firm.rest(firm_bytes, own_bytes);
            match BRIEF.contains(&kind) {
                // It has to wait for the caches to give back what is due to it.
                true => due.min(self.firm.rest(self.caches.rest(self.bytes, 0), own_bytes)),
                false => {
                    let brief = BRIEF.iter().map(|kind| self.uses[*kind as usize].bytes.get());
                    self.firm.rest(firm_bytes + brief.sum::<u64>(), own_bytes)
                }
            }
        };
        bytes.max(assured).min(kind.ceiling_bytes(self))
    }
}

/// What one holder has of a pool. It is given back when this is dropped.
#[derive(Debug)]
pub struct Claim {
    pool: Rc<Pool>,
    kind: Use,
    bytes: u64,
}

impl Claim {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Records what the holder has now.
    #[inline]
    pub fn set(&mut self, bytes: u64) {
        let Pool { uses, firm, caches, .. } = &*self.pool;
        let (sum, all) =
            (&uses[self.kind as usize], if self.kind.is_cache() { caches } else { firm });
        let before = sum.bytes.get();
        sum.replace(std::mem::replace(&mut self.bytes, bytes), bytes);
        all.replace(before, sum.bytes.get());
    }

    /// How much the holder may have in all. A cache that has more must give it back.
    pub fn allowance(&self) -> u64 {
        let (sum, bytes) = (&self.pool.uses[self.kind as usize], self.pool.allowance(self.kind));
        if self.kind.is_cache() {
            return sum.fair_share(bytes, self.bytes);
        }
        let assured = sum.even_share(self.kind.assured_bytes(self.pool.bytes), self.bytes);
        sum.rest(bytes, self.bytes).max(assured)
    }

    /// Records what the holder has, and returns its [`Claim::allowance`].
    pub fn renew(&mut self, bytes: u64) -> u64 {
        self.set(bytes);
        self.allowance()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes all that it may, and returns how much that is.
    fn fill(claim: &mut Claim) -> u64 {
        claim.set(claim.allowance());
        claim.bytes()
    }

    #[test]
    fn a_cache_takes_what_is_idle_and_gives_it_back_first() {
        let pool = Pool::new(6400, 1);
        let [mut tail, mut answers] = [Use::Tail, Use::Answers].map(|kind| pool.claim(kind));
        assert_eq!((fill(&mut tail), fill(&mut answers)), (4600, 1800));
        assert_eq!((fill(&mut tail), fill(&mut answers), fill(&mut tail)), (2800, 3200, 1400));
        drop(answers);
        assert_eq!(tail.allowance(), 4600);
    }

    #[test]
    fn caches_that_all_want_more_end_with_even_shares() {
        let pool = Pool::new(6400, 1);
        let mut claims = [Use::Tail, Use::Tail, Use::Held].map(|kind| pool.claim(kind));
        for _ in 0..2 {
            claims.iter_mut().for_each(|claim| _ = fill(claim));
        }
        assert_eq!(claims.each_ref().map(Claim::bytes), [1150, 1150, 2300]);
    }

    #[test]
    fn no_use_can_starve_another() {
        let pool = Pool::new(6400, 1);
        let mut definitions = pool.claim(Use::Definitions);
        definitions.set(9000);
        let kinds = [Use::Answers, Use::DedupIds, Use::Tail];
        assert_eq!(kinds.map(|kind| pool.claim(kind).allowance()), [400, 200, 100]);
    }

    #[test]
    fn slow_readers_have_no_dedup_id_refused() {
        let pool = Pool::new(6400, 1);
        let mut answers = pool.claim(Use::Answers);
        answers.set(9000);
        assert_eq!(pool.claim(Use::DedupIds).allowance(), 800);
    }

    #[test]
    fn one_shard_of_many_may_remember_all_that_the_node_promises() {
        let pool = Pool::new(6400, 2);
        let mut claims = Vec::from_iter((0..18).map(|_| pool.claim(Use::DedupIds)));
        assert_eq!((fill(&mut claims[0]), fill(&mut claims[1])), (800, 50));
    }
}
