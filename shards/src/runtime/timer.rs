//! A wait that can be polled any number of times.
//!
//! Glommio 0.12 registers its timer anew at every poll, and keeps each registration until it is
//! due. It looks at all of them on every turn. So each of its timers is polled only once here.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// With many timers, glommio can fire one early by up to this much.
const RESOLUTION: Duration = Duration::from_millis(1);

pub struct Sleep {
    deadline: Instant,
    waker: Option<Waker>,
    /// One for the deadline, and a later one that is set near the deadline, in case the first fires
    /// early.
    timers: [Option<glommio::timer::Timer>; 2],
}

/// Waits for at least this long, on a glommio executor.
pub fn sleep(wait: Duration) -> Sleep {
    Sleep { deadline: Instant::now() + wait, waker: None, timers: [None, None] }
}

impl Future for Sleep {
    type Output = ();

    #[expect(clippy::disallowed_methods, reason = "this is the one place for it")]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Poll::Ready(());
        }
        if !self.waker.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
            (self.waker, self.timers) = (Some(context.waker().clone()), [None, None]);
        }
        let waits = [Some(left), (left <= RESOLUTION).then_some(left + RESOLUTION)];
        for (timer, wait) in self.timers.iter_mut().zip(waits) {
            if let (None, Some(wait)) = (&timer, wait)
                && Pin::new(timer.insert(glommio::timer::Timer::new(wait))).poll(context).is_ready()
            {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::task::Wake;

    use futures_util::future::join_all;
    use glommio::LocalExecutor;

    use super::*;

    struct Nobody;

    impl Wake for Nobody {
        fn wake(self: Arc<Self>) {}
    }

    #[test]
    fn polls_leave_nothing_behind() {
        LocalExecutor::default().run(async {
            let (task, mut wait) = (Arc::new(Nobody), sleep(Duration::from_secs(3600)));
            let waker = Waker::from(task.clone());
            for _ in 0..1000 {
                assert!(Pin::new(&mut wait).poll(&mut Context::from_waker(&waker)).is_pending());
            }
            assert_eq!(Arc::strong_count(&task), 4, "these two, the wait's and its timer's");
            drop(wait);
            assert_eq!(Arc::strong_count(&task), 2);
        });
    }

    #[test]
    fn each_of_many_waits_ends_and_none_early() {
        LocalExecutor::default().run(join_all((0..1000).map(|number| async move {
            let (start, wait) = (Instant::now(), Duration::from_micros(20_000 + 37 * number));
            sleep(wait).await;
            assert!(start.elapsed() >= wait);
        })));
    }
}
