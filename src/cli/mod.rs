//! The command line. Commands that talk to a broker use the wire protocol alone.
//!
//! A new command needs a variant in `args/` and an arm here. One that is a single ADMIN command
//! and a table needs only an arm in `manage.rs` besides its variant.

mod args;
mod backup;
mod cluster;
mod connect;
mod describe;
mod dlq;
mod doctor;
mod exec;
mod explain;
mod failure;
mod inspect;
mod json;
mod lines;
mod local;
mod manage;
mod notices;
mod output;
mod peek;
mod pipe;
mod printer;
mod publish;
mod scan;
mod scheduled;
mod stop_signals;
mod subscribe;
mod times;
mod tokens;
mod top;
mod units;

use std::io;
use std::process::ExitCode;

use clap::Parser;

use self::args::{Cli, Command, Global, Remote};
use self::connect::{block_on, connect};
use self::failure::{Failure, Outcome};
use self::output::{Style, tell};
use crate::config;
use crate::node::Rescue;

pub fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let style = Style::choose(global.json);
    let outcome = match command {
        Command::Serve { config, salvage, force_new_cluster } => {
            match config::load(config.config.as_deref(), &config.set) {
                Ok(config) => {
                    return crate::node::run(config, Rescue { salvage, force_new_cluster });
                }
                Err(problem) => Err(Failure::Usage(problem)),
            }
        }
        Command::Doctor(config) => doctor::run(&config, style),
        Command::Inspect(command) => inspect::run(command, style),
        Command::Tokens(command) => tokens::run(command, style),
        Command::Completions { shell } => local::completions(shell),
        Command::Man => local::man(),
        Command::Backup(command) => backup::run(command, &global, style),
        Command::Remote(command) => block_on(remote(command, &global, style)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has what it wanted, as in `mortarmq peek orders | head`.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            ExitCode::SUCCESS
        }
        Err(failure) => {
            tell(&format!("mortarmq: {failure}"));
            ExitCode::from(failure.exit_code())
        }
    }
}

async fn remote(command: Remote, global: &Global, style: Style) -> Outcome {
    let client = &match command {
        Remote::Cluster(args::Cluster::Wait { timeout }) => {
            cluster::await_node(global, timeout).await?
        }
        _ => connect(&global.server, global).await?,
    };
    match command {
        Remote::Publish(args) => publish::run(client, args, style).await,
        Remote::Subscribe(args) => subscribe::run(client, args, style).await,
        Remote::Topics(command) => manage::topics(client, command, style).await,
        Remote::Groups(command) => manage::groups(client, command, style).await,
        Remote::Leader(command) => manage::leader(command).run(client, style).await,
        Remote::Cluster(command) => cluster::run(client, command, style).await,
        Remote::Broker(args::Broker::Status) => manage::status().run(client, style).await,
        Remote::Connections(args::Connections::List) => {
            manage::connections().run(client, style).await
        }
        Remote::Peek(args) => peek::run(client, args, style).await,
        Remote::Explain(args) => explain::run(client, args, style).await,
        Remote::Dlq(command) => dlq::run(client, command, style).await,
        Remote::Scheduled(command) => scheduled::run(client, command, style).await,
        Remote::Top { interval, count } => top::run(client, interval, count, style).await,
    }
}
