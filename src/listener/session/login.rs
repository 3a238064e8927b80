//! What a successful login establishes: who the client is, and what it understands.

use std::sync::Arc;

use mortarmq::protocol::{Connect, ErrorCode, VERSION};

use crate::auth::{Reservation, Token, TokenHolder};
use crate::listener::session::context::Context;

pub struct Login {
    holder: TokenHolder,
    extended: bool,
    /// The number of reloads that the token has been checked against.
    reloads: u64,
    /// The turn of the next publish, while that has to wait.
    reservation: Option<Reservation>,
}

/// Why a reload of the tokens has ended a login.
pub enum Withdrawn {
    Revoked,
    /// The token has lost a grant, which the connection may be using.
    Narrowed,
}

impl Login {
    /// Checks a CONNECT. The error is the code and text to close the connection with.
    pub fn new(
        connect: &Connect<'_>,
        context: &Context,
    ) -> Result<Self, (ErrorCode, &'static str)> {
        if connect.version != VERSION {
            let message = "this broker speaks protocol version 1; send that";
            return Err((ErrorCode::UNSUPPORTED_VERSION, message));
        }
        Self::with_secret(connect.token, connect.options.extended, context)
    }

    pub fn with_secret(
        secret: &[u8],
        extended: bool,
        context: &Context,
    ) -> Result<Self, (ErrorCode, &'static str)> {
        let failed = (ErrorCode::AUTH_FAILED, "authentication failed; check the token");
        let token = context.shared.authenticate(secret).ok_or(failed)?;
        let crowded =
            "this token is at its max_connections; close some, or raise it in tokens_file";
        let holder = TokenHolder::new(token).ok_or((ErrorCode::QUOTA_EXCEEDED, crowded))?;
        Ok(Self { holder, extended, reloads: context.reloads, reservation: None })
    }

    pub fn token(&self) -> &Arc<Token> {
        self.holder.token()
    }

    /// Whether the client accepts headers and timestamps in MSG.
    pub fn is_extended(&self) -> bool {
        self.extended
    }

    /// Takes on the token's new grants and quotas, if there has been a reload.
    pub fn follow_reload(&mut self, context: &Context) -> Result<(), Withdrawn> {
        if std::mem::replace(&mut self.reloads, context.reloads) == context.reloads {
            return Ok(());
        }
        let token = context.shared.renewed(self.token()).ok_or(Withdrawn::Revoked)?;
        if !token.includes(self.token()) {
            return Err(Withdrawn::Narrowed);
        }
        self.reservation.take_if(|_| token.publish_rate != self.holder.token().publish_rate);
        self.holder.renew(token);
        Ok(())
    }

    /// Whether the token's rate allows the next publish now. If not, the publish keeps its turn.
    #[inline]
    pub fn may_publish(&mut self, bytes: usize, now_ms: u64) -> bool {
        if self.reservation.is_none() {
            self.reservation = self.holder.reserve(bytes, now_ms);
        }
        self.publish_due_ms() <= now_ms
    }

    pub fn publish_due_ms(&self) -> u64 {
        self.reservation.map_or(0, |reservation| reservation.due_ms)
    }

    /// The publish has been handled, which uses up its turn.
    #[inline]
    pub fn published(&mut self) {
        self.reservation = None;
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        if let Some(unused) = self.reservation {
            self.holder.refund(unused);
        }
    }
}
