//! The NOTICE frames that a connection has been sent, and may still answer with CONTROL_ACK.

use std::collections::BTreeMap;

use mortarmq_shards::partition::deliver::Notice;

/// Clients need not answer notices, so beyond this many the oldest is forgotten.
const OPEN_MAX: usize = 8192;

#[derive(Default)]
pub struct Notices {
    /// By notice id, each with the id of its subscription.
    open: BTreeMap<u64, (u16, Notice)>,
    last_id: u64,
}

impl Notices {
    /// Remembers a notice, and returns its id.
    pub fn open(&mut self, subscription_id: u16, notice: Notice) -> u64 {
        self.last_id += 1;
        self.open.insert(self.last_id, (subscription_id, notice));
        if self.open.len() > OPEN_MAX {
            self.open.pop_first();
        }
        self.last_id
    }

    pub fn answer(&mut self, notice_id: u64) -> Option<(u16, Notice)> {
        self.open.remove(&notice_id)
    }

    pub fn forget_subscription(&mut self, subscription_id: u16) {
        self.open.retain(|_, (id, _)| *id != subscription_id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::listener::native::fixtures::revoke;

    #[test]
    fn a_notice_is_answered_once_and_only_while_it_is_recent() {
        let mut notices = Notices::default();
        (0..=OPEN_MAX).for_each(|_| _ = notices.open(1, revoke()));
        assert_eq!([1, 2, 2].map(|id| notices.answer(id).is_some()), [false, true, false]);
        notices.forget_subscription(1);
        assert_eq!(notices.answer(3), None);
    }
}
