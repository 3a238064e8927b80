//! Lends the subscriptions' credit to the shards, for streams and for the PULL that is being held.

use mortarmq::protocol::{ErrorCode, Op, Pull, Reply};

use super::desk::Desk;
use super::session::{Barrier, Session};
use super::subscription::{Demand, LOAN_BYTES, Pause};

/// How long a PULL waits for messages that are being read from disk.
const LOAD_WAIT_MS: u64 = 2000;

/// A PULL that is being held.
pub struct Pulling {
    subscription: u16,
    since_ms: u64,
    wait_ms: u64,
}

impl Session {
    pub(super) fn pull(&mut self, pull: &Pull<'_>, desk: &Desk) -> Option<()> {
        let id = pull.member.subscription_id;
        let subscription = self.subscriptions.get_mut(&id)?;
        if subscription.stream {
            self.reply(Reply::Empty(Op::Pull));
            return Some(());
        }
        let unlimited = |limit: u32| if limit == 0 { u32::MAX } else { limit };
        let (count, value_bytes) =
            (unlimited(pull.max_msgs.into()), unlimited(pull.max_bytes).into());
        subscription.demand = Some(Demand { count, value_bytes, served: false });
        // A shard's word that it has messages may still be on its way.
        subscription.shards.clone().into_iter().for_each(|shard| subscription.on_ready(shard));
        let wait_ms = desk.server.poll_max_wait_ms.min(pull.wait_ms.into());
        self.barrier =
            Some(Barrier::Pull(Pulling { subscription: id, since_ms: desk.now_ms, wait_ms }));
        Some(())
    }

    /// How much the loans that are out may bring.
    pub(super) fn lent_bytes(&self) -> usize {
        self.subscriptions.values().filter_map(|subscription| subscription.lent_bytes).sum()
    }

    /// Lends credit while the client keeps up, and says whether that ended a PULL.
    pub(super) fn lend(&mut self, hurried: bool, desk: &mut Desk) -> bool {
        let limit = if desk.budget.has_room() { 2 * LOAN_BYTES as usize } else { 1 };
        let (mut committed, mut pulled) = (self.lent_bytes() + self.unsent().len(), None);
        // Starting after the last borrower keeps one subscription from taking every turn.
        let mut ids: Vec<_> = self.subscriptions.keys().copied().collect();
        let after = ids.partition_point(|id| *id <= self.consuming.last_borrower);
        ids.rotate_left(after);
        for id in ids {
            let Some(subscription) = self.subscriptions.get_mut(&id) else { continue };
            let before = subscription.lent_bytes;
            let pause =
                if committed < limit { subscription.lend(self.id, desk) } else { Pause::Lent };
            if let (None, Some(bytes)) = (before, subscription.lent_bytes) {
                (committed, self.consuming.last_borrower) = (committed + bytes, id);
            }
            self.wants_memory |= pause == Pause::NoMemory;
            pulled = pulled.or(subscription
                .demand
                .map(|demand| (pause, demand.served, !subscription.loading.is_empty())));
        }
        let Some(Barrier::Pull(pulling)) = &self.barrier else { return false };
        let waited_ms = desk.now_ms - pulling.since_ms;
        let refusal = match pulled {
            None => Some((
                ErrorCode::UNKNOWN_MEMBER,
                "the subscription ended meanwhile; subscribe again",
            )),
            Some((Pause::Lent, ..)) => return false,
            Some((Pause::NoCredit, false, _)) => Some((
                ErrorCode::NO_CREDIT,
                "the window is full; settle some deliveries, then pull again",
            )),
            Some((Pause::NoMessages, _, true) | (Pause::NoMemory, false, _))
                if waited_ms < LOAD_WAIT_MS =>
            {
                return false;
            }
            Some((_, false, _)) if !hurried && waited_ms < pulling.wait_ms => return false,
            Some(_) => None,
        };
        self.subscriptions
            .entry(pulling.subscription)
            .and_modify(|subscription| subscription.demand = None);
        self.barrier = None;
        match refusal {
            Some(_) if self.is_closing() => self.reply(Reply::Empty(Op::Pull)),
            Some((code, message)) => self.reject(code, Op::Pull, message),
            None => self.reply(Reply::Empty(Op::Pull)),
        }
        true
    }

    pub(super) fn delivery_clocks(&self) -> impl Iterator<Item = u64> {
        let pull = match &self.barrier {
            Some(Barrier::Pull(pulling)) => {
                Some([pulling.wait_ms, LOAD_WAIT_MS].map(|ms| pulling.since_ms + ms))
            }
            _ => None,
        };
        let credit = self.subscriptions.values().filter_map(|own| own.credit.due_ms());
        pull.into_iter().flatten().chain(self.consuming.unread_due_ms()).chain(credit)
    }
}
