//! Paces the retries of one request or connection, and says when to give up.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::error::Error;

pub(super) struct Retry {
    limit: Duration,
    /// When the failures began, and the longest that the next pause may be.
    failing: Option<(Instant, Duration)>,
}

impl Retry {
    pub fn new(limit: Duration) -> Self {
        Self { limit, failing: None }
    }

    pub fn succeeded(&mut self) {
        self.failing = None;
    }

    /// Waits for the next try, or gives the error back.
    pub async fn after(&mut self, error: Error) -> Result<(), Error> {
        sleep(self.pause_after(error)?).await;
        Ok(())
    }

    /// How long that wait is.
    pub fn pause_after(&mut self, error: Error) -> Result<Duration, Error> {
        let (since, pause) = self.failing.get_or_insert((Instant::now(), Duration::from_millis(5)));
        if !error.is_transient() || since.elapsed() >= self.limit {
            self.failing = None;
            return Err(error);
        }
        let wait = pause.mul_f32(0.5 + fastrand::f32() / 2.0);
        *pause = (*pause * 2).min(Duration::from_millis(200));
        Ok(wait)
    }
}
