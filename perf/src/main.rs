//! `mortarmq-perf`: loads a broker, or runs the whole benchmark beside its peers.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it runs in real time")]

mod broker;
mod compaction;
mod copies;
mod crowd;
mod drain;
mod endurance;
mod host;
mod jobs;
mod kafka;
mod link;
mod measure;
mod peers;
mod plot;
mod producers;
mod publish;
mod report;
mod restarts;
mod scale;
mod spread;
mod sqs;
mod suite;
mod versus;
mod via_client;

use std::io::Write;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::measure::Measurement;

/// Load generator and benchmark for MortarMQ.
#[derive(Parser)]
#[command(
    name = "mortarmq-perf",
    version,
    after_help = "Example: mortarmq-perf publish --size 100 --partitions 4 --cpu 1"
)]
struct Cli {
    /// Pin the load to this CPU
    #[arg(long, global = true)]
    cpu: Option<usize>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Publish to a running broker, as fast as it goes or at a fixed rate
    Publish {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        load: publish::Load,
    },
    /// Publish from many connections, each of which waits for its receipt
    Crowd {
        #[command(flatten)]
        target: Target,
        #[arg(long, default_value_t = 1000)]
        connections: usize,
        #[arg(long, default_value_t = 5.0)]
        seconds: f64,
    },
    /// Consume a topic's backlog with durable ACKs
    Drain {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        drain: drain::Drain,
    },
    /// Find the highest rate whose p99 stays under a bound
    Capacity {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        load: publish::Load,
        #[arg(long, default_value_t = 10_000)]
        p99_us: u64,
    },
    /// Start a broker for each value of one variable, and publish to it
    Sweep {
        variable: Variable,
        #[arg(required = true, value_delimiter = ',')]
        values: Vec<u32>,
        #[command(flatten)]
        rig: broker::Rig,
        #[command(flatten)]
        load: publish::Load,
    },
    /// Run every workload beside Redis, NATS and fio, and write JSON, a table and plots
    Suite(suite::Suite),
    /// Send the same requests to MortarMQ and to Apache Kafka, and write a table and a plot
    Kafka(versus::Versus),
    /// Plot throughput and p99 against the number of pinned cores
    Scale(scale::Scale),
    /// Plot throughput against the number of nodes, each with a limited link of its own
    Spread(spread::Spread),
    /// Fill the dedup windows of many keyed producers, and retry their oldest messages
    Producers {
        #[command(flatten)]
        rig: broker::Rig,
        #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u64).range(1..))]
        count: u64,
    },
    /// Measure what scheduled messages cost while they wait, spread over a month
    Scheduled {
        #[command(flatten)]
        rig: broker::Rig,
        #[arg(long, default_value_t = 10_000_000)]
        count: u64,
    },
    /// Measure memory and restart time under large backlogs
    Backlog {
        #[command(flatten)]
        rig: broker::Rig,
        #[arg(long, value_delimiter = ',', default_value = "2,20")]
        gib: Vec<u64>,
    },
    /// Measure what compaction leaves, and what it costs
    Compaction(compaction::Compaction),
    /// Measure a backup, beside fio
    Backup(copies::Copies),
    /// Measure how a new member catches up, beside fio, and what that does to the p99
    CatchUp(copies::Copies),
    /// Measure the longest wait for a receipt through restarts, kills and a stalled backup, beside
    /// Apache Kafka
    Restarts(restarts::Restarts),
    /// Watch memory, descriptors and disk use under all three protocols, while space is being
    /// reclaimed
    Soak {
        #[command(flatten)]
        rig: broker::Rig,
        #[arg(long, default_value_t = 20)]
        minutes: u64,
        /// Messages of 1 KiB a second
        #[arg(long, default_value_t = 20_000)]
        rate: u64,
    },
}

/// A running broker, here or on another host.
#[derive(Args, Clone)]
struct Target {
    /// Its address; in a cluster, the leader's
    #[arg(long, env = "MORTARMQ_SERVER", default_value = "127.0.0.1:7188")]
    server: String,
    #[arg(
        long,
        env = "MORTARMQ_TOKEN",
        default_value = "",
        hide_env_values = true,
        hide_default_value = true
    )]
    token: String,
    #[arg(long, default_value = "perf")]
    topic: String,
    /// Its process ids, if it runs here, for CPU per message and RSS
    #[arg(long = "pid")]
    pids: Vec<u32>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Variable {
    Size,
    Partitions,
    Connections,
    /// The first N of --broker-cpus
    Cores,
    Shards,
}

fn main() -> Result<()> {
    let Cli { cpu, json, command } = Cli::parse();
    cpu.map(host::pin).transpose()?;
    let rows = |measurements: Vec<(String, Measurement)>| report::measurements(&measurements, json);
    let text = match command {
        Command::Publish { target, load } => {
            rows(vec![("publish".to_owned(), publish::run(&target, &load)?)])
        }
        Command::Drain { target, drain } => {
            rows(vec![("drain".to_owned(), drain::run(&target, &drain)?)])
        }
        Command::Capacity { target, load, p99_us } => {
            rows(vec![("capacity".to_owned(), publish::capacity(&target, &load, p99_us)?)])
        }
        Command::Sweep { variable, values, rig, load } => {
            let point = |value: &u32| {
                Ok((value.to_string(), suite::sweep_point(&rig, &load, variable, *value)?))
            };
            rows(values.iter().map(point).collect::<Result<_>>()?)
        }
        Command::Crowd { target, connections, seconds } => {
            rows(vec![("crowd".to_owned(), crowd::publish(&target, connections, seconds)?)])
        }
        Command::Scale(scale) => report::rows(&scale.run()?, json),
        Command::Spread(spread) => spread.run(json)?,
        Command::Producers { rig, count } => report::rows(&[producers::run(&rig, count)?], json),
        Command::Scheduled { rig, count } => report::rows(&[jobs::waiting(&rig, count)?], json),
        Command::Compaction(compaction) => report::rows(&[compaction.run()?], json),
        Command::Backup(copies) => report::rows(&copies.backup()?, json),
        Command::CatchUp(copies) => report::rows(&copies.catch_up()?, json),
        Command::Restarts(restarts) => restarts.run(json)?,
        Command::Suite(suite) => suite.run()?,
        Command::Kafka(versus) => versus.run()?,
        Command::Backlog { rig, gib } => report::rows(&endurance::backlog(&rig, &gib)?, json),
        Command::Soak { rig, minutes, rate } => {
            let (minutes, counts) = endurance::soak(&rig, minutes, rate)?;
            eprint!("{}", report::rows(&[counts], false));
            report::rows(&minutes, json)
        }
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
