//! The native protocol over WebSocket, for browsers. Only the handshake and the framing differ, so
//! it uses the native session.

mod framed;
mod metered;

use async_tungstenite::tungstenite::Error;
use async_tungstenite::tungstenite::handshake::server::{ErrorResponse, Request, Response};
use async_tungstenite::tungstenite::http::StatusCode;
use futures_lite::AsyncWriteExt;
use mortarmq_shards::runtime::BoxedStream;

use super::session::{LINGER, Transport};
use super::tasks::linger;
use crate::config::origin;

/// Only pages from one of `origins` may connect. `None` drops the connection.
pub async fn handshake(mut stream: BoxedStream, origins: &[String]) -> Option<Transport> {
    #[allow(clippy::result_large_err, reason = "tungstenite sets this signature")]
    let check = |request: &Request, response: Response| {
        let given = request.headers().get("origin").and_then(|given| origin(given.to_str().ok()?));
        if given.is_some_and(|given| origins.contains(&given)) {
            return Ok(response);
        }
        let text = "this Origin is not allowed; add it to ws_origins\n";
        let mut forbidden = ErrorResponse::new(Some(text.to_owned()));
        *forbidden.status_mut() = StatusCode::FORBIDDEN;
        Err(forbidden)
    };
    let config = framed::config();
    // Boxed, or its state would take up room in the connection's task for as long as that runs.
    let accept = async_tungstenite::accept_hdr_async_with_config(&mut stream, check, config);
    match Box::pin(accept).await.map(drop) {
        Ok(()) => return Some(framed::transport(stream)),
        Err(Error::Io(_)) => return None,
        // The rejection from `check` has already been sent.
        Err(Error::Http(_)) => {}
        Err(error) => stream.write_all(bad_request(&error).as_bytes()).await.ok()?,
    }
    linger(stream, LINGER).await;
    None
}

fn bad_request(error: &Error) -> String {
    let text = format!("{error}; this port takes only WebSocket connections, version 13\n");
    format!(
        "HTTP/1.1 400 Bad Request\r\nSec-WebSocket-Version: 13\r\nConnection: close\r\n\
         Content-Type: text/plain; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n\
         Content-Length: {}\r\n\r\n{text}",
        text.len()
    )
}
