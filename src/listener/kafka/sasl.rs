//! SASL PLAIN, with a token as the password. The user name is not looked at.

use mortarmq_shards::model::ConnectionId;

use super::codec::{Parsed, Reader, Writer};
use super::fault::{Code, Outcome};
use crate::listener::session::{Context, Login};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sasl {
    #[default]
    Unused,
    /// After a handshake of version 0, the credentials come in a frame with no header.
    AwaitsBare,
    AwaitsRequest,
    /// The connection is to close.
    Failed,
}

impl Sasl {
    pub fn handshake(&mut self, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
        let is_plain = r.string() == "PLAIN";
        r.finish()?;
        *self = match r.version {
            _ if !is_plain => Self::Failed,
            0 => Self::AwaitsBare,
            _ => Self::AwaitsRequest,
        };
        w.i16(if is_plain { 0 } else { Code::UnsupportedSaslMechanism as i16 })
            .array(["PLAIN"], Writer::string);
        Ok(())
    }

    pub fn log_in(
        &mut self,
        credentials: &[u8],
        id: ConnectionId,
        context: &Context,
    ) -> Outcome<Login> {
        if std::mem::replace(self, Self::Failed) == Self::Unused {
            return Err(Code::IllegalSaslState.because("send SaslHandshake first"));
        }
        let secret = credentials.splitn(3, |byte| *byte == 0).nth(2).unwrap_or_default();
        let login = Login::new(secret, id, context);
        let login = login.map_err(|(_, reason)| Code::SaslAuthenticationFailed.because(reason))?;
        *self = Self::Unused;
        Ok(login)
    }
}
