//! Asks the broker again and again, and works out the rates between two answers.

use std::time::{Duration, Instant};

use mortarmq::client::{Client, Error};
use serde_json::Value;

use super::sections::{add_followers, add_leaders, add_members, add_rates};
use crate::cli::admin;
use crate::commands::grammar::Command;

pub struct Watch<'a> {
    client: &'a Client,
    interval: Duration,
    before: (Value, Instant),
}

impl<'a> Watch<'a> {
    pub async fn new(client: &'a Client, interval: Duration) -> Result<Self, Error> {
        Ok(Self { client, interval, before: ask(client).await? })
    }

    pub fn last(&self) -> &Value {
        &self.before.0
    }

    pub async fn next(&mut self) -> Result<Value, Error> {
        tokio::time::sleep(self.interval).await;
        let (mut now, at) = ask(self.client).await?;
        add_rates(&mut now, &self.before.0, at - self.before.1);
        add_followers(&mut now);
        add_leaders(&mut now);
        add_members(&mut now);
        self.before = (now.clone(), at);
        Ok(now)
    }
}

async fn ask(client: &Client) -> Result<(Value, Instant), Error> {
    Ok((admin::ask(client, Command::Top {}).await?, Instant::now()))
}
