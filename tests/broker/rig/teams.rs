//! A tokens file whose tokens a test knows by name.

use std::collections::BTreeMap;

use mortarmq::client::{Client, ClientOptions};
use serde_json::Value;
use tempfile::TempDir;

use super::kafka::{self, Kafka};
use super::sqs::{self, Sqs};
use super::{Node, Ran, Wire, block_on, new_token, scratch};

pub struct Teams {
    dir: TempDir,
    secrets: BTreeMap<String, String>,
    setting: String,
}

impl Teams {
    /// Each is a name and its flags. `root`, which may do everything, is always there.
    pub fn new(tokens: &[&str]) -> Self {
        let dir = scratch();
        let setting = format!("tokens_file={}/tokens", dir.path().display());
        let mut teams = Self { dir, secrets: BTreeMap::new(), setting };
        for token in ["root --admin * --publish * --consume *"].iter().chain(tokens) {
            teams.add(token);
        }
        teams
    }

    pub fn add(&mut self, token: &str) {
        let words: Vec<_> = token.split(' ').collect();
        self.secrets
            .insert(words[0].to_owned(), new_token(&self.dir.path().join("tokens"), &words));
    }

    /// For a node that has these tokens, and every listener.
    pub fn settings(&self) -> [&str; 3] {
        [&self.setting, kafka::LISTEN, sqs::LISTEN]
    }

    pub fn secret(&self, name: &str) -> &str {
        &self.secrets[name]
    }

    pub fn cli(&self, node: &Node, name: &str, command: &str) -> Ran {
        node.cli(&format!("--token {} {command}", self.secret(name)), b"")
    }

    #[track_caller]
    pub fn root(&self, node: &Node, command: &str) -> String {
        self.cli(node, "root", command).ok()
    }

    /// Sends an ADMIN frame. The error is its code.
    pub fn admin(&self, node: &Node, name: &str, command: &Value) -> Result<Value, u16> {
        let options = ClientOptions::new(&node.address("client")).token(self.secret(name));
        let answer = block_on(async { Client::connect_with(options).await?.admin(command).await });
        answer.map_err(|error| error.code().unwrap_or_else(|| panic!("{error}")).0)
    }

    pub fn wire(&self, node: &Node, name: &str) -> Wire {
        Wire::connect(&node.address("client"), self.secret(name).as_bytes())
    }

    pub fn kafka(&self, node: &Node, name: &str) -> Kafka {
        Kafka::with_token(node, self.secret(name))
    }

    pub fn sqs(&self, node: &Node, name: &str) -> Sqs {
        Sqs::with_token(node, self.secret(name))
    }
}
