//! Apache Kafka and its tools, through the script that fetches them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::Args;
use serde::Deserialize;

use crate::host;

#[derive(Args, Clone)]
pub struct Launcher {
    /// The script that fetches and starts Apache Kafka and its Java clients
    #[arg(long = "launcher", default_value = "scripts/apache_kafka.py")]
    pub script: PathBuf,
}

/// A cluster that is formatted, and not started yet.
pub struct Prepared {
    /// Each node's port for clients.
    pub ports: Vec<u16>,
    pub commands: Vec<Command>,
    /// Ends when every node is in sync, and leads its share.
    pub wait: Command,
}

impl Launcher {
    pub fn prepare(
        &self,
        dir: &Path,
        nodes: usize,
        cpus: &[usize],
        settings: &[&str],
    ) -> Result<Prepared> {
        #[derive(Deserialize)]
        struct Printed {
            ports: Vec<u16>,
            commands: Vec<Vec<String>>,
        }

        let mut prepare = Command::new(&self.script);
        prepare.arg("prepare").arg(dir).args(["--nodes", &nodes.to_string()]);
        prepare.args(settings.iter().flat_map(|setting| ["--set", setting]));
        let Printed { ports, commands } = serde_json::from_str(&host::output(&mut prepare)?)?;
        let pinned = |words: &Vec<String>| {
            let mut command = host::pinned(cpus, &words[0]);
            command.args(&words[1..]);
            command
        };
        let mut wait = Command::new(&self.script);
        wait.arg("wait").args(ports.iter().map(u16::to_string));
        Ok(Prepared { ports, commands: commands.iter().map(pinned).collect(), wait })
    }

    /// Runs one of Kafka's tools, and returns what it printed.
    pub fn tool(&self, class: &str, arguments: &str) -> Result<String> {
        let mut command = Command::new(&self.script);
        command.args(["java", &format!("org.apache.kafka.tools.{class}")]);
        host::output(command.args(arguments.split(' ')))
    }
}
