//! Runs the ADMIN commands that list a report. Their replies can be very long, so they are written
//! one at a time, where that yields to the message path.

use std::cell::Cell;
use std::rc::Rc;

use mortarmq_shards::mail::{AdminAnswer, ToConnection};
use mortarmq_shards::model::report::Filter;
use mortarmq_shards::model::{ConnectionId, Refusal};

use super::Frontend;
use crate::admin::commands::{Listing, Rejected, Step};
use crate::admin::rounds::Queue;

/// How many may wait for their round on one executor.
const WAITING_MAX: usize = 1024;
/// A longer reply is refused while the executor's connections have spent their memory.
const FRUGAL_BYTES: usize = 64 << 10;

/// Where the outcome is left. The connection is then told [`AdminAnswer::Done`].
pub type Slot = Rc<Cell<Option<Result<Step, Rejected>>>>;

pub struct Request {
    pub connection: ConnectionId,
    pub listing: Listing,
    pub slot: Slot,
}

impl Frontend {
    pub(super) fn list(&self, filter: Filter, request: Request) {
        let refusal = if self.core.is_bootstrapping() {
            Refusal::MetadataReadOnly
        } else if self.listings.waiting() >= WAITING_MAX {
            Refusal::Busy
        } else {
            return self.listings.push(filter, request);
        };
        self.deliver(request.connection, ToConnection::Answer(Err(refusal)));
    }

    pub(super) async fn serve_listings(self: Rc<Self>, queue: Rc<Queue<Request>>) {
        loop {
            let (requests, report) = queue.next(&self.core).await;
            for Request { connection, listing, slot } in requests {
                if !self.mailboxes.borrow().contains_key(&connection.key) {
                    continue;
                }
                let outcome = listing(report.clone()).await;
                let is_long =
                    matches!(&outcome, Ok(Step::Reply(json)) if json.len() > FRUGAL_BYTES);
                let fits = !is_long || self.desk.borrow().budget.has_room();
                slot.set(Some(if fits { outcome } else { Err(Refusal::Busy.into()) }));
                self.deliver(connection, ToConnection::Answer(Ok(AdminAnswer::Done)));
                glommio::yield_if_needed().await;
            }
        }
    }
}
