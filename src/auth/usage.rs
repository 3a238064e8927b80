//! Holds a token to its quotas on this node: its connections, and the rate of its publishes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::token::Token;

/// A token that has been quiet may send this much of its rate at once.
const BURST_NS: u64 = 1_000_000_000;
const NS_PER_MS: u64 = 1_000_000;

/// A connection's hold on its token. It counts against `max_connections` until it is dropped.
pub struct TokenHolder(Arc<Token>);

/// A publish's turn.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    pub due_ms: u64,
    cost_ns: u64,
}

impl TokenHolder {
    /// `None` if the token has all the connections that it may have.
    pub fn new(token: Arc<Token>) -> Option<Self> {
        let limit = token.max_connections.map_or(u64::MAX, |limit| limit.get().into());
        let one_more = |count| (count < limit).then_some(count + 1);
        token.usage.connections.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(Self(token))
    }

    pub fn token(&self) -> &Arc<Token> {
        &self.0
    }

    /// Replaces the token with its reloaded version.
    pub fn renew(&mut self, token: Arc<Token>) {
        assert!(Arc::ptr_eq(&token.usage, &self.0.usage), "a reload carries the usage over");
        self.0 = token;
    }

    /// Takes the next turn for a publish, if the token has a rate. The publish is paid for
    /// afterwards, so one of any size gets its turn.
    #[inline]
    pub fn reserve(&self, bytes: usize, now_ms: u64) -> Option<Reservation> {
        let cost_ns = bytes as u64 * 1_000_000_000 / self.0.publish_rate?;
        let start = |paid_ns: u64| paid_ns.max(now_ms * NS_PER_MS);
        let pay = |paid_ns| start(paid_ns).saturating_add(cost_ns);
        let paid_ns = self.0.usage.paid_until_ns.update(Relaxed, Relaxed, pay);
        Some(Reservation { due_ms: start(paid_ns).saturating_sub(BURST_NS) / NS_PER_MS, cost_ns })
    }

    /// Gives back a turn that was not used.
    pub fn refund(&self, Reservation { cost_ns, .. }: Reservation) {
        let refund = |paid_ns: u64| paid_ns.saturating_sub(cost_ns);
        self.0.usage.paid_until_ns.update(Relaxed, Relaxed, refund);
    }
}

impl Drop for TokenHolder {
    fn drop(&mut self) {
        self.0.usage.connections.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_connection_makes_room_for_another() {
        let token = Arc::new(Token { max_connections: 1.try_into().ok(), ..Token::default() });
        let first = TokenHolder::new(token.clone());
        assert!(first.is_some() && TokenHolder::new(token.clone()).is_none());
        drop(first);
        assert!(TokenHolder::new(token).is_some());
    }

    #[test]
    fn connections_share_the_rate_after_a_burst_of_one_second() {
        let token = Arc::new(Token { publish_rate: Some(1000), ..Token::default() });
        let [one, two] = [token.clone(), token].map(|token| TokenHolder::new(token).unwrap());
        let turns = [&one, &two, &one, &two, &one].map(|by| by.reserve(500, 10_000).unwrap());
        assert_eq!(turns.map(|turn| turn.due_ms), [9000, 9500, 10_000, 10_500, 11_000]);
        one.refund(turns[4]);
        assert_eq!(two.reserve(1, 10_000).unwrap().due_ms, 11_000);
    }
}
