//! Connects to a broker as the global flags say.

use mortarmq::client::{Client, ClientOptions};

use super::args::Global;
use super::failure::{Failure, Outcome};
use crate::config::text;

pub async fn connect(global: &Global) -> Outcome<Client> {
    let mut options = ClientOptions::new(&global.server)
        .token(global.token.as_deref().unwrap_or_default().trim())
        .retry_for(global.retry_for);
    if let Some(ca_file) = &global.tls_ca {
        options = options.tls_with_ca(text::read(ca_file).map_err(Failure::Usage)?);
    } else if global.tls {
        options = options.tls();
    }
    Ok(Client::connect_with(options).await?)
}

pub fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Failure::Failed(format!("cannot start: {error}")))?;
    let outcome = runtime.block_on(command);
    // A thread may still be blocked on standard input.
    runtime.shutdown_background();
    outcome
}
