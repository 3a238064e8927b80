//! Disk work that a state machine's driver has under way, polled by that driver itself.

use std::pin::Pin;
use std::task::{Context, Poll};

pub(crate) type Task<T> = Pin<Box<dyn Future<Output = T>>>;

#[derive(smart_default::SmartDefault)]
pub(crate) struct Tasks<T>(Vec<Task<T>>);

impl<T> Tasks<T> {
    pub fn push(&mut self, task: impl Future<Output = T> + 'static) {
        self.0.push(Box::pin(task));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Polls them all, and returns the results of those that finished.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Vec<T> {
        let mut finished = Vec::new();
        self.0.retain_mut(|task| match task.as_mut().poll(context) {
            Poll::Ready(result) => {
                finished.push(result);
                false
            }
            Poll::Pending => true,
        });
        finished
    }
}

/// Moves work to where it yields to the message path.
#[derive(Clone)]
pub struct Background(pub std::rc::Rc<dyn Fn(Task<()>) -> Task<()>>);

impl Background {
    /// Runs work where it is polled.
    #[cfg(any(test, feature = "sim"))]
    pub fn inline() -> Self {
        Self(std::rc::Rc::new(|task| task))
    }

    pub(crate) fn run<T: 'static, F: Future<Output = T> + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let slot = std::rc::Rc::new(std::cell::Cell::new(None));
        let result = slot.clone();
        let task = self.0(Box::pin(async move { result.set(Some(work.await)) }));
        async move {
            task.await;
            slot.take().expect("the work ran to its end")
        }
    }
}
