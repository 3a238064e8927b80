//! The command line. Commands that talk to a broker use the wire protocol alone.
//!
//! A new command needs a variant in `args/` and an arm here. One that is a single ADMIN command
//! and a table needs only an arm in `manage.rs` besides its variant.

mod admin;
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

use std::io;
use std::process::ExitCode;

use clap::Parser;

use self::args::{BrokerVerb, Cli, ClusterVerb, ConnectionsVerb, Global, Remote, Verb};
use self::connect::{block_on, connect};
use self::failure::{Failure, Outcome};
use self::output::{Style, tell};
use crate::config;

pub fn main() -> ExitCode {
    let Cli { global, verb } = Cli::parse();
    let style = Style::choose(global.json);
    let outcome = match verb {
        Verb::Serve { config, rescue } => match config::load(config.config.as_deref(), &config.set)
        {
            Ok(config) => return crate::node::run(config, rescue),
            Err(problem) => Err(Failure::Usage(problem)),
        },
        Verb::Doctor(config) => doctor::run(&config, style),
        Verb::Inspect(verb) => inspect::run(verb, style),
        Verb::Tokens(verb) => tokens::run(verb, style),
        Verb::Completions { shell } => local::completions(shell),
        Verb::Man => local::man(),
        Verb::Backup(verb) => backup::run(verb, &global, style),
        Verb::Remote(verb) => block_on(remote(verb, &global, style)),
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

async fn remote(verb: Remote, global: &Global, style: Style) -> Outcome {
    let client = &match verb {
        Remote::Cluster(ClusterVerb::Wait { timeout }) => {
            cluster::await_node(global, timeout).await?
        }
        _ => connect(global).await?,
    };
    match verb {
        Remote::Publish(args) => publish::run(client, args, style).await,
        Remote::Subscribe(args) => subscribe::run(client, args, style).await,
        Remote::Topics(verb) => manage::topics(client, verb, style).await,
        Remote::Groups(verb) => manage::groups(client, verb, style).await,
        Remote::Leader(verb) => manage::leader(client, verb, style).await,
        Remote::Cluster(verb) => cluster::run(client, verb, style).await,
        Remote::Broker(BrokerVerb::Status) => manage::status(client, style).await,
        Remote::Connections(ConnectionsVerb::List) => manage::connections(client, style).await,
        Remote::Peek(args) => peek::run(client, args, style).await,
        Remote::Explain(args) => explain::run(client, args, style).await,
        Remote::Dlq(verb) => dlq::run(client, verb, style).await,
        Remote::Scheduled(verb) => scheduled::run(client, verb, style).await,
        Remote::Top { interval, count } => top::run(client, interval, count, style).await,
    }
}
