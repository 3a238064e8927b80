//! The memory budget for the connections of one executor.
//!
//! Once it is spent, each connection may still hold a little, so that small requests keep flowing.
//! One connection at a time may also overdraw it, so that large frames cannot deadlock.

use mortarmq_shards::model::ConnectionId;

/// The most that is read from a connection at once.
pub const READ_BYTES: usize = 256 << 10;
/// What a connection may hold even when the budget is spent.
pub const RESERVE_BYTES: usize = 16 << 10;
/// How often a connection that was denied memory asks again.
const RETRY_MS: u64 = 10;

pub struct Budget {
    limit_bytes: usize,
    /// The sum over all accounts.
    used_bytes: usize,
    overdrawn_by: Option<ConnectionId>,
}

/// One connection's part of the budget.
#[derive(Default)]
pub struct Account {
    connection: ConnectionId,
    bytes: usize,
    denied: bool,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, used_bytes: 0, overdrawn_by: None }
    }

    pub fn has_room(&self) -> bool {
        self.used_bytes < self.limit_bytes
    }

    /// Whether a connection may take the memory for one large frame.
    pub fn grant(&mut self, account: &mut Account) -> bool {
        let granted = self.has_room()
            || *self.overdrawn_by.get_or_insert(account.connection) == account.connection;
        account.denied |= !granted;
        granted
    }

    /// How much a connection may read, given the size of its unanswered requests and unsent output
    /// (`queued_bytes`) and of the input that it has not yet parsed.
    pub fn read_limit(
        &mut self,
        account: &mut Account,
        queued_bytes: usize,
        unparsed_bytes: usize,
    ) -> usize {
        match self.has_room() {
            true => READ_BYTES,
            false if queued_bytes >= RESERVE_BYTES => 0,
            false if unparsed_bytes < RESERVE_BYTES => RESERVE_BYTES,
            false if self.grant(account) => READ_BYTES,
            false => 0,
        }
    }

    /// Records that a connection now holds this much in all. With little left, its overdraft ends.
    pub fn charge(&mut self, account: &mut Account, bytes: usize) {
        assert!(account.bytes <= self.used_bytes, "the budget counts every account");
        self.used_bytes = self.used_bytes - std::mem::replace(&mut account.bytes, bytes) + bytes;
        if bytes < 2 * RESERVE_BYTES {
            self.overdrawn_by.take_if(|holder| *holder == account.connection);
        }
    }
}

impl Account {
    pub fn new(connection: ConnectionId) -> Self {
        Self { connection, bytes: 0, denied: false }
    }

    /// When to ask again, if memory was denied. Nothing wakes a connection when memory is freed.
    pub fn retry_ms(&self, now_ms: u64) -> Option<u64> {
        self.denied.then_some(now_ms + RETRY_MS)
    }

    pub fn forget_denial(&mut self) {
        self.denied = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spent() -> (Budget, [Account; 2]) {
        let mut accounts = [0, 1].map(|key| Account::new(ConnectionId::new(0, key)));
        let mut budget = Budget::new(1 << 20);
        accounts.iter_mut().for_each(|account| budget.charge(account, 1 << 20));
        (budget, accounts)
    }

    #[test]
    fn small_requests_flow_when_the_budget_is_spent() {
        let (mut budget, [mut account, _]) = spent();
        assert_eq!(budget.read_limit(&mut account, 0, 0), RESERVE_BYTES);
        assert_eq!(budget.read_limit(&mut account, RESERVE_BYTES, 0), 0);
    }

    #[test]
    fn one_connection_at_a_time_may_overdraw() {
        let (mut budget, [mut first, mut second]) = spent();
        assert_eq!(budget.read_limit(&mut first, 0, RESERVE_BYTES), READ_BYTES);
        assert_eq!(budget.read_limit(&mut second, 0, RESERVE_BYTES), 0);
        assert_eq!((first.retry_ms(5), second.retry_ms(5)), (None, Some(15)));
        budget.charge(&mut first, 0);
        assert!(!budget.has_room() && budget.grant(&mut second));
        budget.charge(&mut second, 0);
        assert_eq!((budget.used_bytes, budget.overdrawn_by), (0, None));
    }
}
