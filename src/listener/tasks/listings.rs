//! Runs the ADMIN commands that list a report. Their replies can be very long, so they are written
//! one at a time, on the background task queue.

use std::cell::RefCell;
use std::rc::Rc;

use mortarmq_shards::catalog::AdminAnswer;
use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::RequestError;
use mortarmq_shards::runtime::Core;

use super::mailbox::Mailboxes;
use crate::listener::session::context::Context;
use crate::listener::session::outbox::ListingRequest;
use crate::observe::ReportQueue;

/// A longer reply is refused while the executor's memory budget is spent.
const SHORT_REPLY_BYTES: usize = 64 << 10;

pub async fn serve(
    queue: Rc<ReportQueue<ListingRequest>>,
    core: Core,
    mailboxes: Rc<Mailboxes>,
    context: Rc<RefCell<Context>>,
) {
    loop {
        let (requests, report) = queue.next(&core).await;
        for ListingRequest { connection, write } in requests {
            if !mailboxes.is_open(connection) {
                continue;
            }
            let bytes = write(report.clone()).await;
            let fits = bytes <= SHORT_REPLY_BYTES || context.borrow().budget.has_room();
            let answer = if fits { Ok(AdminAnswer::Done) } else { Err(RequestError::Busy) };
            mailboxes.deliver(connection, ToConnection::Answer(answer));
            glommio::yield_if_needed().await;
        }
    }
}
