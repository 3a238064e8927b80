//! Paces the retries of one request or connection, and says when to give up.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::error::Error;
use super::lock::lock;
use super::redirect::Redirect;

pub(super) struct Retry {
    limit: Duration,
    failing: Option<(Instant, Duration)>,
    redirect: Arc<Mutex<Redirect>>,
}

impl Retry {
    pub fn new(limit: Duration, redirect: Arc<Mutex<Redirect>>) -> Self {
        Self { limit, failing: None, redirect }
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
        // The first redirect is followed even if no time is left for retries.
        let is_redirect = self.failing.is_none() && error.leader().is_some();
        let (since, pause) = self.failing.get_or_insert((Instant::now(), Duration::from_millis(5)));
        if !error.is_transient() || since.elapsed() >= self.limit && !is_redirect {
            self.failing = None;
            return Err(lock(&self.redirect).cause_of(error));
        }
        let wait = pause.mul_f32(0.5 + fastrand::f32() / 2.0);
        *pause = (*pause * 2).min(Duration::from_millis(200));
        Ok(wait)
    }
}
