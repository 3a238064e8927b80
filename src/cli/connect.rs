//! Connects to a broker as the global flags say.

use mortarmq::client::{Client, ClientOptions};

use super::args::Global;
use super::failure::{Failure, Outcome};
use crate::config::text;

pub async fn connect(servers: &str, global: &Global) -> Outcome<Client> {
    let mut options = ClientOptions::new(servers)
        .token(global.token.as_deref().unwrap_or_default().trim())
        .retry_for(global.retry_for);
    if let Some(ca_file) = &global.tls_ca {
        options = options.tls_with_ca(text::read(ca_file).map_err(Failure::Usage)?);
    } else if global.tls {
        options = options.tls();
    }
    Ok(Client::connect_with(options).await?)
}
