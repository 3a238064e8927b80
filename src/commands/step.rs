//! How a command tells its connection what to do next.

use std::pin::Pin;
use std::sync::Arc;

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::messages::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::report::{Filter, Report};
use mortarmq_shards::model::{Principal, RequestError};

use super::rejected::Rejected;

pub type Outcome = Result<Step, Rejected>;

pub enum Step {
    /// Send this JSON object as the result.
    Reply(Vec<u8>),
    /// Ask the controller, and give its answer to [`Pending::resume`].
    Ask(AdminRequest, Pending),
    /// Get a report, and run the listing on it on the background task queue.
    List(Filter, Listing),
    /// Give the node's connections to [`connections`](super::connections).
    ListConnections,
}

impl Step {
    /// Has this step and all that follow it ask the controller in a principal's name.
    pub fn by(self, principal: Arc<Principal>) -> Self {
        let Self::Ask(request, Pending(then)) = self else { return self };
        let request = request.by(&principal);
        Self::Ask(request, Pending::on_any(|answer| Ok(then(answer)?.by(principal))))
    }
}

/// Writes a command's reply from a report, which other commands may share.
pub type Listing = Box<dyn FnOnce(Arc<Report>) -> Pin<Box<dyn Future<Output = Outcome>>>>;

/// A command that waits for the controller.
pub struct Pending(Box<dyn FnOnce(Result<AdminAnswer, RequestError>) -> Outcome>);

impl Pending {
    pub fn new(then: impl FnOnce(AdminAnswer) -> Outcome + 'static) -> Self {
        Self::on_any(|answer| then(answer?))
    }

    /// As [`Pending::new`], for a command that can go on after an error.
    pub fn on_any(
        then: impl FnOnce(Result<AdminAnswer, RequestError>) -> Outcome + 'static,
    ) -> Self {
        Self(Box::new(then))
    }

    /// Goes on with the controller's answer.
    pub fn resume(self, answer: Result<AdminAnswer, RequestError>) -> Outcome {
        self.0(answer)
    }
}

/// Asks the controller, and goes on with its answer, which must match the pattern.
macro_rules! ask {
    ($request:expr, $answer:pat => $then:expr) => {{
        use $crate::commands::step::{self, Pending};
        let request = $request;
        let pending = Pending::new(move |answer| match answer {
            $answer => $then,
            _ => Err(step::mismatch()),
        });
        Ok(step::Step::Ask(request, pending))
    }};
}
pub(super) use ask;

/// The error for an answer of the wrong kind.
pub fn mismatch() -> Rejected {
    let message = "an answer does not fit its question; report this as a bug";
    Rejected::invalid(ErrorCode::INTERNAL, message)
}
