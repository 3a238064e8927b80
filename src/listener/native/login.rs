//! What a successful CONNECT establishes: who the client is, and what it understands.

use std::sync::Arc;

use mortarmq::protocol::{Connect, ErrorCode, VERSION};

use crate::auth::Token;
use crate::listener::session::shared::Shared;

pub struct Login {
    token: Arc<Token>,
    extended: bool,
}

impl Login {
    /// Checks a CONNECT. The error is the code and text to close the connection with.
    pub fn new(connect: &Connect<'_>, shared: &Shared) -> Result<Self, (ErrorCode, &'static str)> {
        if connect.version != VERSION {
            let message = "this broker speaks protocol version 1; send that";
            return Err((ErrorCode::UNSUPPORTED_VERSION, message));
        }
        let failed = (ErrorCode::AUTH_FAILED, "authentication failed; check the token");
        let token = shared.authenticate(connect.token).ok_or(failed)?;
        Ok(Self { token, extended: connect.options.extended })
    }

    pub fn token(&self) -> &Arc<Token> {
        &self.token
    }

    /// Whether the client accepts headers and timestamps in MSG.
    pub fn is_extended(&self) -> bool {
        self.extended
    }
}
