//! Consuming, as the application sees it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::consumer_state::{ConsumerShared, State};
use super::delivery::Delivery;
use super::error::Error;

/// A member of a group. It is also a `Stream` of deliveries, which ends after an error.
///
/// It renews the leases of the messages that wait in its buffer, gives those back when their
/// partition moves or it is dropped, and joins again after a restart or a failover. Its task needs
/// the runtime to make progress, so a handler must not block the only thread.
#[derive(Debug)]
pub struct Consumer {
    shared: Arc<ConsumerShared>,
    failed: bool,
}

impl Consumer {
    pub(super) fn new(shared: Arc<ConsumerShared>) -> Self {
        Self { shared, failed: false }
    }

    /// The next message. An error is final: the topic or the group is gone, or no broker answers.
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Delivery, Error> {
        std::future::poll_fn(|context| self.poll_delivery(context)).await
    }

    /// The next message, or `None` once the broker has had none for `idle`. Time without a
    /// subscription does not count, so an outage cannot pass for an empty queue.
    pub async fn next_within(&mut self, idle: Duration) -> Result<Option<Delivery>, Error> {
        let (started, shared) = (Instant::now(), self.shared.clone());
        let idled = async {
            let mut since = started;
            loop {
                tokio::time::sleep(idle.saturating_sub(since.elapsed())).await;
                let asked = Instant::now();
                since = shared.subscribed_since(asked).await.max(started);
                if asked.saturating_duration_since(since) >= idle {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            delivery = self.next() => delivery.map(Some),
            () = idled => Ok(None),
        }
    }

    /// The next message, if one is here already.
    pub fn try_next(&mut self) -> Option<Delivery> {
        let received = self.shared.state.lock().buffer.pop_front()?;
        Some(Delivery::new(received, self.shared.clone()))
    }

    fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Delivery, Error>> {
        let mut state = self.shared.state.lock();
        match (state.buffer.pop_front(), &state.ended) {
            (Some(received), _) => Poll::Ready(Ok(Delivery::new(received, self.shared.clone()))),
            (None, Some(error)) => Poll::Ready(Err(error.clone())),
            (None, None) => {
                state.waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }

    /// Changes the most unsettled messages that the broker sends ahead, before any later ACK.
    pub fn set_window(&self, window: u16) {
        self.shared.state.lock().window = Some(window);
        self.shared.wake_receiver.notify_one();
    }

    /// Waits until every ACK and NACK so far is answered. It fails if any since the last flush was
    /// not made durable.
    pub async fn flush(&self) -> Result<(), Error> {
        self.wait(|state| state.acks.is_empty() && !state.busy).await
    }

    /// Flushes, and leaves the group. What it still holds goes to the other members at once.
    pub async fn close(self) -> Result<(), Error> {
        self.leave();
        self.wait(|_| false).await
    }

    fn leave(&self) {
        self.shared.state.lock().closing = true;
        self.shared.wake_receiver.notify_one();
    }

    async fn wait(&self, is_done: impl Fn(&State) -> bool) -> Result<(), Error> {
        loop {
            let answered = self.shared.answered.notified();
            if let mut state = self.shared.state.lock()
                && (is_done(&state) || state.ended.is_some())
            {
                let unsent = state.acks.drain(..).filter(|(.., kind)| kind.needs_confirmation());
                return match unsent.count() as u64 + std::mem::take(&mut state.unconfirmed) {
                    0 => Ok(()),
                    unconfirmed => Err(Error::Unconfirmed(unconfirmed)),
                };
            }
            answered.await;
        }
    }
}

impl futures_core::Stream for Consumer {
    type Item = Result<Delivery, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failed {
            return Poll::Ready(None);
        }
        let next = std::task::ready!(self.poll_delivery(context));
        self.failed = next.is_err();
        Poll::Ready(Some(next))
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.leave();
    }
}
