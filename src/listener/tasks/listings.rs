//! Runs the ADMIN commands that list a report. Their replies can be very long, so they are written
//! one at a time, on the background task queue.

use std::rc::Rc;

use mortarmq_shards::catalog::AdminAnswer;
use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::RequestError;
use mortarmq_shards::reports::Filter;
use mortarmq_shards::runtime::Core;

use super::mailbox::Mailboxes;
use crate::listener::session::outbox::ListingRequest;
use crate::observe::{ReportQueue, ReportQueues};

/// How many requests may wait for a report on one executor.
const WAITING_MAX: usize = 1024;
/// A longer reply is refused while the executor's memory budget is spent.
const SHORT_REPLY_BYTES: usize = 64 << 10;

pub struct Listings(ReportQueues<ListingRequest>);

impl Listings {
    /// Starts the tasks. `has_memory` says whether the memory budget has room.
    pub fn start(
        core: &Core,
        mailboxes: &Rc<Mailboxes>,
        has_memory: impl Fn() -> bool + Clone + 'static,
    ) -> Self {
        Self(ReportQueues::start(core, |queue| {
            serve(queue, core.clone(), mailboxes.clone(), has_memory.clone())
        }))
    }

    pub fn push(&self, filter: Filter, request: ListingRequest) -> Result<(), RequestError> {
        if self.0.waiting() >= WAITING_MAX {
            return Err(RequestError::Busy);
        }
        self.0.push(filter, request);
        Ok(())
    }
}

async fn serve(
    queue: Rc<ReportQueue<ListingRequest>>,
    core: Core,
    mailboxes: Rc<Mailboxes>,
    has_memory: impl Fn() -> bool,
) {
    loop {
        let (requests, report) = queue.next(&core).await;
        for ListingRequest { connection, write } in requests {
            if !mailboxes.is_open(connection) {
                continue;
            }
            let fits = write(report.clone()).await <= SHORT_REPLY_BYTES || has_memory();
            let answer = if fits { Ok(AdminAnswer::Done) } else { Err(RequestError::Busy) };
            mailboxes.deliver(connection, ToConnection::Answer(answer));
            glommio::yield_if_needed().await;
        }
    }
}
