//! The memory budget for the connections of one executor.
//!
//! Once it is spent, each connection may still hold a little, so that small requests keep flowing.
//! Large ones go through *lanes*, each of which lets one connection at a time overdraw the budget.
//! Answers have one lane, so no slow reader can hold up a publish. Requests have two: a client that
//! turns out to be slow moves from the quick lane to the slow one.

use mortarmq_shards::model::ConnectionId;

/// The most that is read from a connection at once.
pub const READ_BYTES: usize = 256 << 10;
/// What a connection may hold even when the budget is spent.
pub const RESERVE_BYTES: usize = 16 << 10;
/// How often a connection that was denied memory asks again.
const RETRY_MS: u64 = 10;
/// How far the budget may be overdrawn by requests that have lost their lane. Beyond that, a
/// connection that loses one is closed.
const PARKED_BYTES: usize = 32 << 20;

/// How quickly a client has to send while another waits for its lane.
#[derive(Clone, Copy)]
struct Pace {
    bytes_per_ms: usize,
    /// How far it may fall behind.
    patience_ms: u64,
}

const QUICK: Pace = Pace { bytes_per_ms: 16 << 10, patience_ms: 100 };
const SLOW: Pace = Pace { bytes_per_ms: 1, patience_ms: 5000 };

#[derive(Default)]
pub struct Budget {
    limit_bytes: usize,
    /// The sum over all accounts.
    used_bytes: usize,
    answering: Option<ConnectionId>,
    /// The quick lane and the slow one.
    reading: [Option<Lane>; 2],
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
    bytes: usize,
    denied: bool,
    has_lane: bool,
    /// Whether its unfinished request has lost the quick lane.
    is_slow: bool,
    is_evicted: bool,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, ..Self::default() }
    }

    pub fn has_room(&self) -> bool {
        self.used_bytes < self.limit_bytes
    }

    /// Whether a connection may take the memory for one large answer.
    pub fn grant(&mut self, account: &mut Account) -> bool {
        let granted = self.has_room()
            || *self.answering.get_or_insert(account.connection) == account.connection;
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
        match self.has_room() {
            true => READ_BYTES,
            false if queued_bytes >= RESERVE_BYTES => 0,
            false if unparsed_bytes < RESERVE_BYTES => RESERVE_BYTES,
            false if self.enter_lane(account, unparsed_bytes, now_ms) => READ_BYTES,
            false => 0,
        }
    }

    fn enter_lane(&mut self, account: &mut Account, partial_bytes: usize, now_ms: u64) -> bool {
        let (at, holder) = (usize::from(account.is_slow), account.connection);
        let new = Lane { holder, partial_bytes, owed_bytes: 0, counted_ms: now_ms };
        let lane = self.reading[at].get_or_insert(new);
        account.has_lane = lane.holder == holder;
        if !account.has_lane && lane.partial_bytes >= RESERVE_BYTES {
            let waited_ms = now_ms.saturating_sub(std::mem::replace(&mut lane.counted_ms, now_ms));
            lane.owed_bytes +=
                waited_ms.min(2 * RETRY_MS) as usize * [QUICK, SLOW][at].bytes_per_ms;
        }
        account.denied |= !account.has_lane;
        account.has_lane
    }

    /// Records what a connection now holds. With little left, it gives up its lanes.
    pub fn charge(&mut self, account: &mut Account, holding: Holding) {
        assert!(account.bytes <= self.used_bytes, "the budget counts every account");
        let bytes = holding.input_bytes + holding.spare_bytes + holding.output_bytes;
        self.used_bytes = self.used_bytes - std::mem::replace(&mut account.bytes, bytes) + bytes;
        if holding.output_bytes < 2 * RESERVE_BYTES {
            self.answering.take_if(|holder| *holder == account.connection);
        }
        if account.has_lane {
            self.review_lane(account, holding);
        }
        account.is_slow &= account.has_lane || holding.partial_bytes >= RESERVE_BYTES;
    }

    fn review_lane(&mut self, account: &mut Account, holding: Holding) {
        let (at, Holding { partial_bytes, input_bytes, .. }) =
            (usize::from(account.is_slow), holding);
        let lane = self.reading[at].as_mut().expect("the account has it");
        let before = std::mem::replace(&mut lane.partial_bytes, partial_bytes);
        lane.owed_bytes = lane.owed_bytes.saturating_sub(partial_bytes.saturating_sub(before));
        let Pace { bytes_per_ms, patience_ms } = [QUICK, SLOW][at];
        let is_late = lane.owed_bytes > bytes_per_ms * patience_ms as usize;
        if is_late || input_bytes < RESERVE_BYTES {
            let is_crowded = self.used_bytes > self.limit_bytes + PARKED_BYTES;
            account.is_evicted |=
                is_late && partial_bytes > READ_BYTES && (is_crowded || account.is_slow);
            (self.reading[at], account.has_lane, account.is_slow) = (None, false, is_late);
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
        (self.denied || self.has_lane).then_some(now_ms + RETRY_MS)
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
        let mut budget = Budget::new(MIB);
        accounts.iter_mut().for_each(|account| budget.charge(account, partial(MIB)));
        (budget, accounts)
    }

    /// How long the second waits for a lane, while the first has sent so much by each time.
    fn wait_ms(
        (budget, [first, second]): &mut (Budget, [Account; 2]),
        sent: impl Fn(usize) -> usize,
    ) -> Option<u64> {
        assert_eq!(budget.read_limit(first, (0, sent(0)), 0), READ_BYTES);
        (0..10_000).step_by(10).find(|now_ms| {
            budget.charge(first, partial(sent(*now_ms as usize)));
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
    fn a_slow_reader_holds_up_other_large_answers_but_no_request() {
        let (mut budget, [mut first, mut second]) = spent();
        assert!(budget.grant(&mut first) && !budget.grant(&mut second));
        assert_eq!((first.retry_ms(5), second.retry_ms(5)), (None, Some(15)));
        assert_eq!(budget.read_limit(&mut second, (0, MIB), 0), READ_BYTES);
        budget.charge(&mut first, Holding::default());
        assert!(!budget.has_room() && budget.grant(&mut second));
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
