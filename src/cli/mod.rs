//! The command line. Commands that talk to a broker use the wire protocol alone.

mod args;
mod cluster;
mod dlq;
mod doctor;
mod explain;
mod inspect;
mod local;
mod manage;
mod output;
mod peek;
mod publish;
mod subscribe;
mod top;
mod units;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use mortarmq::client::{
    Client, ClientOptions, {self},
};

use self::args::{Cli, Command, Global, Remote};
use self::output::Style;
use crate::config::Config;

/// Why a command failed, which decides its exit code.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Client(#[from] client::Error),
    /// The broker has no such thing, or a line of input cannot be a message.
    #[error("{0}")]
    Refused(String),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{0}")]
    Failed(String),
}

type Outcome<T = ()> = Result<T, Failure>;

pub fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let style = Style::choose(global.json);
    let outcome = match command {
        Command::Serve { config, salvage } => {
            match Config::load(config.config.as_deref(), &config.set) {
                Ok(config) => return crate::serve::run(config, salvage),
                Err(problem) => Err(Failure::Usage(problem)),
            }
        }
        Command::Doctor(config) => doctor::run(&config, style),
        Command::Inspect(command) => inspect::run(command, style),
        Command::Tokens(command) => local::tokens(command, style),
        Command::Completions { shell } => local::completions(shell),
        Command::Man => local::man(),
        Command::Remote(command) => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| Failure::Failed(format!("cannot start: {error}")))
            .and_then(|runtime| {
                let outcome = runtime.block_on(remote(command, &global, style));
                // A thread may still be blocked on standard input.
                runtime.shutdown_background();
                outcome
            }),
    };
    let code = match &outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Output(_) | Failure::Failed(_)) => 1,
        Err(Failure::Usage(_)) => 2,
        Err(Failure::Client(client::Error::Unreachable(_) | client::Error::Protocol(_))) => 3,
        Err(Failure::Client(_) | Failure::Refused(_)) => 4,
    };
    outcome.unwrap_or_else(|failure| note(&format!("mortarmq: {failure}")));
    ExitCode::from(code)
}

/// Writes a line to standard error, which may be closed.
fn note(line: &str) {
    use io::Write;
    _ = writeln!(io::stderr(), "{}", output::printable(line.as_bytes()));
}

async fn connect(servers: &str, global: &Global) -> Outcome<Client> {
    let mut options = ClientOptions::new(servers)
        .token(global.token.as_deref().unwrap_or_default().trim())
        .retry_for(global.retry_for);
    if let Some(ca_file) = &global.tls_ca {
        options = options.tls_with_ca(crate::config::text::read(ca_file).map_err(Failure::Usage)?);
    } else if global.tls {
        options = options.tls();
    }
    Ok(Client::connect_with(options).await?)
}

async fn remote(command: Remote, global: &Global, style: Style) -> Outcome {
    let client = &connect(&global.server, global).await?;
    match command {
        Remote::Publish(args) => publish::run(client, args, style).await,
        Remote::Subscribe(args) => subscribe::run(client, args, style).await,
        Remote::Topics(command) => manage::topics(command).run(client, style).await,
        Remote::Groups(command) => manage::groups(command).run(client, style).await,
        Remote::Leader(command) => manage::leader(command).run(client, style).await,
        Remote::Cluster(command) => cluster::run(client, command, global, style).await,
        Remote::Broker(args::Broker::Status) => manage::status().run(client, style).await,
        Remote::Peek(args) => peek::run(client, args, style).await,
        Remote::Explain(args) => explain::run(client, args, style).await,
        Remote::Dlq(command) => dlq::run(client, command, style).await,
        Remote::Top { interval, count } => top::run(client, interval, count, style).await,
    }
}

/// The items of a JSON array, or none.
fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &serde_json::Value) -> u64 {
    value.as_u64().unwrap_or(0)
}
