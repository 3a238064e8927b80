//! Decides when to answer a PULL. Its messages go out before its OK, so the OK is held back until
//! there is nothing more to wait for.

use mortarmq::protocol::ErrorCode;

use super::subscription::{GrantState, PullState};
use crate::commands::Rejected;

/// How long a PULL waits for messages that exist but need a disk read or memory, whatever its own
/// `wait_ms`.
const LOAD_WAIT_MS: u64 = 2000;

pub struct HeldPull {
    pub subscription_id: u16,
    pub since_ms: u64,
    pub wait_ms: u64,
}

impl HeldPull {
    /// The PULL's result, once it is due. `state` is `None` if its subscription has ended.
    /// `hurried` says that another request, or the end of the connection, is waiting behind it.
    pub fn poll(
        &self,
        state: Option<PullState>,
        hurried: bool,
        now_ms: u64,
    ) -> Option<Result<(), Rejected>> {
        let Some(PullState { granting, served, loading }) = state else {
            let message = "the subscription ended meanwhile; subscribe again";
            return Some(Err(Rejected::invalid(ErrorCode::UNKNOWN_MEMBER, message)));
        };
        let waited_ms = now_ms - self.since_ms;
        match (granting, served) {
            (GrantState::Granted, _) => None,
            (GrantState::NoCredit, false) => {
                let message = "the window is full; settle some deliveries, then pull again";
                Some(Err(Rejected::invalid(ErrorCode::NO_CREDIT, message)))
            }
            (GrantState::NoMessages, _) if loading && waited_ms < LOAD_WAIT_MS => None,
            (GrantState::NoMemory, false) if waited_ms < LOAD_WAIT_MS => None,
            (_, false) if !hurried && waited_ms < self.wait_ms => None,
            _ => Some(Ok(())),
        }
    }

    pub fn deadlines(&self) -> [u64; 2] {
        [self.wait_ms, LOAD_WAIT_MS].map(|ms| self.since_ms + ms)
    }
}

#[cfg(test)]
mod tests {
    use GrantState::{Granted, NoCredit, NoDemand, NoMemory, NoMessages};

    use super::*;

    #[test]
    fn a_pull_is_held_only_while_something_may_still_come() {
        let (held, ok, full) = (None, Some(None), Some(Some(ErrorCode::NO_CREDIT)));
        for (granting, served, loading, hurried, now_ms, expected) in [
            (Granted, true, false, true, 9999, held),
            (NoCredit, false, false, false, 0, full),
            (NoCredit, true, false, false, 0, ok),
            (NoDemand, true, false, false, 0, ok),
            (NoMessages, true, false, false, 0, ok),
            (NoMessages, false, false, false, 499, held),
            (NoMessages, false, false, false, 500, ok),
            (NoMessages, false, false, true, 0, ok),
            (NoMessages, true, true, true, 1999, held),
            (NoMessages, true, true, true, 2000, ok),
            (NoMemory, false, false, true, 1999, held),
            (NoMemory, false, false, true, 2000, ok),
            (NoMemory, true, false, false, 0, ok),
        ] {
            let state = PullState { granting, served, loading };
            let pull = HeldPull { subscription_id: 1, since_ms: 0, wait_ms: 500 };
            let result = pull.poll(Some(state), hurried, now_ms);
            let code = result.map(|result| result.err().map(|rejected| rejected.code()));
            assert_eq!(code, expected, "{state:?} at {now_ms}");
        }
    }
}
