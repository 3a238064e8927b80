//! A connection's hold on the token that it has shown.

use std::sync::Arc;

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::model::ConnectionId;

use super::context::Context;
use super::shared::Shared;
use crate::auth::{Reservation, Token, TokenHolder};

pub struct Login {
    holder: TokenHolder,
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

/// Counts a connection against its token's quota, and lists it under the token's name.
pub fn hold(
    token: Arc<Token>,
    id: ConnectionId,
    shared: &Shared,
) -> Result<TokenHolder, &'static str> {
    let crowded = "this token is at its max_connections; close some, or raise it in tokens_file";
    let holder = TokenHolder::new(token).ok_or(crowded)?;
    shared.connections.identify(id, holder.token().name());
    Ok(holder)
}

impl Login {
    /// The error is the code and text to close the connection with.
    pub fn new(
        secret: &[u8],
        id: ConnectionId,
        context: &Context,
    ) -> Result<Self, (ErrorCode, &'static str)> {
        let failed = (ErrorCode::AUTH_FAILED, "authentication failed; check the token");
        let token = context.shared.authenticate(secret).ok_or(failed)?;
        let holder =
            hold(token, id, &context.shared).map_err(|why| (ErrorCode::QUOTA_EXCEEDED, why))?;
        Ok(Self { holder, reloads: context.reloads, reservation: None })
    }

    pub fn token(&self) -> &Arc<Token> {
        self.holder.token()
    }

    /// Takes on the token's new grants and quotas, if there has been a reload.
    pub fn follow_reload(&mut self, context: &Context) -> Result<(), Withdrawn> {
        if std::mem::replace(&mut self.reloads, context.reloads) == context.reloads {
            return Ok(());
        }
        let token = context.shared.renewed(self.token()).ok_or(Withdrawn::Revoked)?;
        if !token.principal.includes(&self.token().principal) {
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
