//! How the connections of one executor share its memory for requests, and that for answers.
//!
//! Once either is spent, each connection may still hold a little, so that small requests keep
//! flowing. Large ones go through *lanes*, each of which lets one connection at a time overdraw.
//! A client that turns out to be slow moves from a quick lane to the slow one. Requests of a usual
//! size have a quick lane of their own.

use std::rc::Rc;

use mortarmq_shards::memory::{Claim, Pool, Use};
use mortarmq_shards::model::ConnectionId;

/// The most that is read from a connection at once.
pub const READ_BYTES: usize = 256 << 10;
/// What a connection may hold even when the budget is spent.
pub const RESERVE_BYTES: usize = 16 << 10;
/// How often a connection that was denied memory asks again.
const RETRY_MS: u64 = 10;
/// How far each direction may be overdrawn by those that have lost their lane. Beyond that, a slow
/// sender is closed, and a slow reader keeps its lane.
const PARKED_BYTES: u64 = 16 << 20;
/// A connection that holds a large answer for longer is a slow reader, until it is quicker with one.
const QUICK_ANSWER_MS: u64 = 250;

/// How quickly a client has to send while another waits for its lane.
#[derive(Clone, Copy)]
struct Pace {
    bytes_per_ms: usize,
    /// How far it may fall behind.
    patience_ms: u64,
}

const QUICK: Pace = Pace { bytes_per_ms: 16 << 10, patience_ms: 100 };
const SLOW: Pace = Pace { bytes_per_ms: 1, patience_ms: 5000 };
/// The lanes for large requests, for slow ones, and for those of a usual size.
const PACES: [Pace; 3] = [QUICK, SLOW, QUICK];
const USUAL_BYTES: usize = 2 << 20;

pub struct Budget {
    /// The sums over all accounts.
    requests: Claim,
    answers: Claim,
    /// The quick lane and the slow one.
    answering: [Option<ConnectionId>; 2],
    /// In the order of [`PACES`].
    reading: [Option<Lane>; 3],
}

struct Lane {
    holder: ConnectionId,
    /// How much of an unfinished request the holder has.
    partial_bytes: usize,
    /// The bytes by which it is behind its pace. They are counted while another waits, and in small
    /// steps, so that a pause of the executor is not held against the client.
    owed_bytes: usize,
    counted_ms: u64,
}

/// What a connection holds.
#[derive(Clone, Copy, Default)]
pub struct Holding {
    /// Requests, from their first byte until they are answered.
    pub input_bytes: usize,
    /// The part of those that waits for more bytes from the client.
    pub partial_bytes: usize,
    /// Room in its input buffer, which is charged but keeps no lane.
    pub spare_bytes: usize,
    /// Answers and deliveries, and the work on them.
    pub output_bytes: usize,
}

/// One connection's part of the budget.
#[derive(Default)]
pub struct Account {
    connection: ConnectionId,
    request_bytes: usize,
    answer_bytes: usize,
    /// Since when it holds a large answer.
    answering_ms: Option<u64>,
    reads_slowly: bool,
    /// Whether that took a lane.
    has_overdrawn: bool,
    denied: bool,
    /// The lane for requests that it has.
    lane: Option<usize>,
    /// The size of the request that it is reading, as far as that is known.
    pub announced_bytes: Option<usize>,
    /// Whether its unfinished request has lost the quick lane.
    is_slow: bool,
    is_evicted: bool,
}

fn is_crowded(claim: &Claim) -> bool {
    claim.bytes() > claim.allowance() + PARKED_BYTES
}

impl Budget {
    pub fn new(pool: &Rc<Pool>) -> Self {
        let (requests, answers) = (pool.claim(Use::Requests), pool.claim(Use::Answers));
        Self { requests, answers, answering: [None; 2], reading: Default::default() }
    }

    /// Whether there is room for more answers.
    pub fn has_room(&self) -> bool {
        self.answers.bytes() < self.answers.allowance()
    }

    /// Whether half of that room is taken. The rest is for quick readers, and for smaller answers.
    pub fn is_tight(&self) -> bool {
        self.answers.bytes() >= self.answers.allowance() / 2
    }

    /// Whether a connection may take the memory for one large answer.
    pub fn grant(&mut self, account: &mut Account) -> bool {
        let Account { connection, reads_slowly, .. } = *account;
        let has_room = if reads_slowly { !self.is_tight() } else { self.has_room() };
        let granted = has_room
            || *self.answering[usize::from(reads_slowly)].get_or_insert(connection) == connection;
        account.has_overdrawn |= granted && !has_room;
        account.denied |= !granted;
        granted
    }

    /// How much a connection may read, given the size of its unanswered requests and unsent output
    /// (`queued_bytes`) and of the input that it has not yet parsed.
    pub fn read_limit(
        &mut self,
        account: &mut Account,
        (queued_bytes, unparsed_bytes): (usize, usize),
        now_ms: u64,
    ) -> usize {
        // Small answers need no grant, so they are limited by reading no more requests.
        let is_backed_up = account.answer_bytes >= RESERVE_BYTES && !self.has_room();
        match self.requests.bytes() < self.requests.allowance() && !is_backed_up {
            true => READ_BYTES,
            false if queued_bytes >= RESERVE_BYTES => 0,
            false if unparsed_bytes < RESERVE_BYTES => RESERVE_BYTES,
            false if self.enter_lane(account, unparsed_bytes, now_ms) => READ_BYTES,
            false => 0,
        }
    }

    fn enter_lane(&mut self, account: &mut Account, partial_bytes: usize, now_ms: u64) -> bool {
        let is_usual = account.announced_bytes.is_some_and(|bytes| bytes <= USUAL_BYTES);
        let wanted = if account.is_slow { 1 } else { 2 * usize::from(is_usual) };
        let (at, holder) = (account.lane.unwrap_or(wanted), account.connection);
        let new = Lane { holder, partial_bytes, owed_bytes: 0, counted_ms: now_ms };
        let lane = self.reading[at].get_or_insert(new);
        account.lane = (lane.holder == holder).then_some(at);
        if account.lane.is_none() && lane.partial_bytes >= RESERVE_BYTES {
            let waited_ms = now_ms.saturating_sub(std::mem::replace(&mut lane.counted_ms, now_ms));
            lane.owed_bytes += waited_ms.min(2 * RETRY_MS) as usize * PACES[at].bytes_per_ms;
        }
        account.denied |= account.lane.is_none();
        account.lane.is_some()
    }

    /// Records what a connection now holds. With little left, it gives up its lanes.
    pub fn charge(&mut self, account: &mut Account, holding: Holding, now_ms: u64) {
        let replace = |claim: &mut Claim, own: &mut usize, bytes: usize| {
            claim.set(claim.bytes() + bytes as u64 - std::mem::replace(own, bytes) as u64)
        };
        let request_bytes = holding.input_bytes + holding.spare_bytes;
        replace(&mut self.requests, &mut account.request_bytes, request_bytes);
        replace(&mut self.answers, &mut account.answer_bytes, holding.output_bytes);
        self.review_answer(account, now_ms);
        if let Some(at) = account.lane {
            self.review_lane(at, account, holding);
        }
        account.is_slow &= account.lane.is_some() || holding.partial_bytes >= RESERVE_BYTES;
    }

    fn review_answer(&mut self, account: &mut Account, now_ms: u64) {
        let is_late = |since_ms: u64| now_ms > since_ms + QUICK_ANSWER_MS;
        let lanes = if account.answer_bytes < 2 * RESERVE_BYTES {
            account.reads_slowly =
                account.answering_ms.take().map_or(account.reads_slowly, is_late);
            account.has_overdrawn = false;
            &mut self.answering[..]
        } else if is_late(*account.answering_ms.get_or_insert(now_ms)) && !is_crowded(&self.answers)
        {
            &mut self.answering[..1]
        } else {
            return;
        };
        for lane in lanes {
            lane.take_if(|holder| *holder == account.connection);
        }
    }

    fn review_lane(&mut self, at: usize, account: &mut Account, holding: Holding) {
        let Holding { partial_bytes, input_bytes, .. } = holding;
        let lane = self.reading[at].as_mut().expect("the account has it");
        let before = std::mem::replace(&mut lane.partial_bytes, partial_bytes);
        lane.owed_bytes = lane.owed_bytes.saturating_sub(partial_bytes.saturating_sub(before));
        let Pace { bytes_per_ms, patience_ms } = PACES[at];
        let is_late = lane.owed_bytes > bytes_per_ms * patience_ms as usize;
        if is_late || input_bytes < RESERVE_BYTES {
            account.is_evicted |= is_late
                && partial_bytes > READ_BYTES
                && (is_crowded(&self.requests) || account.is_slow);
            if account.is_evicted {
                tracing::warn!(
                    "closing a connection whose large request is too slow while others wait for \
                     memory; raise memory_max_bytes"
                );
            }
            (self.reading[at], account.lane, account.is_slow) = (None, None, is_late);
        }
    }
}

impl Account {
    pub fn new(connection: ConnectionId) -> Self {
        Self { connection, ..Self::default() }
    }

    /// When to look at the budget again. Nothing wakes a connection when memory is freed, or when
    /// another wants its lane.
    pub fn retry_ms(&self, now_ms: u64) -> Option<u64> {
        // While the budget is crowded, a lane outlasts that time.
        let late_ms = self.answering_ms.filter(|_| self.has_overdrawn).map(|since_ms| {
            Some(since_ms).filter(|ms| ms + QUICK_ANSWER_MS >= now_ms).unwrap_or(now_ms)
                + QUICK_ANSWER_MS
                + 1
        });
        (self.denied || self.lane.is_some()).then_some(now_ms + RETRY_MS).or(late_ms)
    }

    pub fn forget_denial(&mut self) {
        self.denied = false;
    }

    /// Whether the connection has to be closed, because its client holds memory that others need.
    pub fn is_evicted(&self) -> bool {
        self.is_evicted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn partial(bytes: usize) -> Holding {
        Holding { input_bytes: bytes, partial_bytes: bytes, ..Holding::default() }
    }

    /// A budget that two unfinished requests have spent.
    fn spent() -> (Budget, [Account; 2]) {
        let mut accounts = [0, 1].map(|key| Account::new(ConnectionId::new(0, key)));
        let mut budget = Budget::new(&Pool::new(3 << 20, 1));
        accounts.iter_mut().for_each(|account| budget.charge(account, partial(MIB), 0));
        (budget, accounts)
    }

    /// How long the second waits for a lane, while the first has sent so much by each time.
    fn wait_ms(
        (budget, [first, second]): &mut (Budget, [Account; 2]),
        sent: impl Fn(usize) -> usize,
    ) -> Option<u64> {
        assert_eq!(budget.read_limit(first, (0, sent(0)), 0), READ_BYTES);
        (0..10_000).step_by(10).find(|now_ms| {
            budget.charge(first, partial(sent(*now_ms as usize)), *now_ms);
            budget.read_limit(second, (0, MIB), *now_ms) > 0
        })
    }

    #[test]
    fn small_requests_flow_when_the_budget_is_spent() {
        let (mut budget, [mut account, _]) = spent();
        assert_eq!(budget.read_limit(&mut account, (0, 0), 0), RESERVE_BYTES);
        assert_eq!(budget.read_limit(&mut account, (RESERVE_BYTES, 0), 0), 0);
    }

    #[test]
    fn a_slow_reader_holds_up_no_request_and_other_answers_only_briefly() {
        let (mut budget, [mut first, mut second]) = spent();
        let answer = |output_bytes| Holding { output_bytes, ..Holding::default() };
        budget.charge(&mut first, answer(2 * MIB), 0);
        assert!(budget.grant(&mut first) && !budget.grant(&mut second));
        assert_eq!((first.retry_ms(5), second.retry_ms(5)), (Some(251), Some(15)));
        assert_eq!(budget.read_limit(&mut second, (0, MIB), 0), READ_BYTES);
        budget.charge(&mut first, answer(2 * MIB), 251);
        assert!(!budget.has_room() && budget.grant(&mut second));

        // From then on it has only half of the room, and a lane of its own.
        budget.charge(&mut first, answer(0), 300);
        budget.charge(&mut second, answer(MIB), 300);
        budget.answering[1] = Some(ConnectionId::new(0, 9));
        assert!(budget.has_room() && !budget.grant(&mut first));
    }

    #[test]
    fn a_quick_sender_keeps_its_lane_and_a_slow_one_moves_over() {
        assert_eq!(wait_ms(&mut spent(), |ms| MIB + ms * 20_000), None);
        let mut all = spent();
        assert_eq!(wait_ms(&mut all, |ms| MIB + ms * 32), Some(120));
        let (budget, [first, _]) = &mut all;
        assert!(!first.is_evicted() && budget.read_limit(first, (0, MIB), 120) > 0);
    }

    #[test]
    fn a_request_of_a_usual_size_waits_for_no_large_one() {
        let mut all = spent();
        all.1[1].announced_bytes = Some(MIB + 1);
        assert_eq!(wait_ms(&mut all, |ms| MIB + ms * 20_000), Some(0));
    }

    #[test]
    fn a_sender_is_closed_if_it_stalls_in_the_slow_lane_or_too_much_is_parked() {
        let evicts = |is_slow, sent: fn(usize) -> usize| {
            let mut all = spent();
            all.1.iter_mut().for_each(|account| account.is_slow = is_slow);
            wait_ms(&mut all, sent);
            all.1[0].is_evicted()
        };
        assert!(!evicts(true, |ms| MIB + ms * 32) && evicts(true, |_| MIB));
        assert!(!evicts(false, |_| MIB) && evicts(false, |_| 40 * MIB));
    }
}
