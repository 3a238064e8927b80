//! Asks the broker again and again, and works out the rates between two answers.

use std::time::{Duration, Instant};

use mortarmq::client::{Client, Error};
use serde_json::Value;

use super::sections::{add_followers, add_leaders, add_members, add_rates};
use crate::cli::admin::ask;
use crate::commands::grammar::Command;

pub struct Watch<'a> {
    client: &'a Client,
    interval: Duration,
    pub last: Value,
    last_at: Instant,
}

impl<'a> Watch<'a> {
    pub async fn new(client: &'a Client, interval: Duration) -> Result<Self, Error> {
        let first = ask(client, Command::Top {}).await?;
        Ok(Self { client, interval, last: first, last_at: Instant::now() })
    }

    pub async fn next(&mut self) -> Result<Value, Error> {
        tokio::time::sleep(self.interval).await;
        let (mut now, at) = (ask(self.client, Command::Top {}).await?, Instant::now());
        add_rates(&mut now, &self.last, at - self.last_at);
        add_followers(&mut now);
        add_leaders(&mut now);
        add_members(&mut now);
        (self.last, self.last_at) = (now.clone(), at);
        Ok(now)
    }
}
