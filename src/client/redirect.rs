//! Remembers where the leader was said to be, and how the last call there went.

use std::time::Duration;

use super::error::Error;

#[derive(Default)]
pub(super) struct Redirect {
    address: Option<String>,
    /// How long it took to connect, or why that failed.
    outcome: Option<Result<Duration, Error>>,
}

impl Redirect {
    pub fn address(&self) -> Option<&str> {
        self.address.as_deref()
    }

    pub fn point_to(&mut self, address: &str) {
        if self.address() != Some(address) {
            *self = Self { address: Some(address.to_owned()), outcome: None };
        }
    }

    pub fn record(&mut self, address: &str, outcome: Result<Duration, Error>) {
        if self.address() == Some(address) {
            self.outcome = Some(outcome);
        }
    }

    /// How long to wait for the leader alone, so that a nearer follower does not always win.
    pub fn head_start(&self) -> Duration {
        self.outcome.clone().and_then(Result::ok).unwrap_or_default() * 2
    }

    /// If `error` is a redirect that could not be followed, why that was.
    pub fn cause_of(&self, error: Error) -> Error {
        let told = |cause| format!("the leader is another node, but {cause}");
        match &self.outcome {
            _ if error.leader().is_none() || error.leader() != self.address() => error,
            Some(Err(Error::Protocol(cause))) => Error::Protocol(told(cause)),
            Some(Err(Error::Unreachable(cause))) => Error::Unreachable(told(cause)),
            Some(Err(refused)) => refused.clone().doubted(),
            Some(Ok(_)) | None => error,
        }
    }
}
