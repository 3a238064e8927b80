//! Authenticates a request by a bearer token or a Signature Version 4, and applies the token's
//! quotas.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use hyper::http::request::Parts;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use subtle::ConstantTimeEq;

use super::fault::{Code, Outcome};
use super::names::{DEFAULT_REGION, is_plain};
use crate::auth::{Token, TokenHolder};
use crate::listener::session::{Port, Shared, hold};

/// How far a signature's time may be from this node's.
const SKEW: SignedDuration = SignedDuration::from_mins(15);
/// A send that the token's rate would hold up for longer is refused, so that its client does not
/// time out.
const THROTTLE_MS: u64 = 10_000;

pub fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

/// Who a request says that it is from.
pub struct Credential<'a> {
    pub region: &'a str,
    /// `None` if the node has no `tokens_file`.
    token: Option<Arc<Token>>,
    signature: Option<Signature<'a>>,
}

struct Signature<'a> {
    key_id: &'a str,
    region: &'a str,
    /// The names of the headers that it covers.
    headers: &'a str,
    hex: &'a str,
}

impl<'a> Signature<'a> {
    fn parse(authorization: &'a str) -> Option<Self> {
        let fields = authorization.strip_prefix("AWS4-HMAC-SHA256 ")?;
        let field =
            |name| fields.split(',').find_map(|field| field.trim_start().strip_prefix(name));
        let mut scope = field("Credential=")?.split('/');
        let (key_id, region) = (scope.next()?, scope.nth(1)?);
        Some(Self { key_id, region, headers: field("SignedHeaders=")?, hex: field("Signature=")? })
    }

    fn covers(&self, name: &str) -> bool {
        self.headers.split(';').any(|header| header == name)
    }

    /// The signature that this secret would give the request.
    fn expected(&self, secret: &str, time: Timestamp, head: &Parts, body: &[u8]) -> Option<String> {
        let identity = Credentials::new(self.key_id, secret, None, None, "tokens_file").into();
        let mut settings = SigningSettings::default();
        settings.excluded_headers = None;
        let params = SigningParams::builder()
            .identity(&identity)
            .region(self.region)
            .name("sqs")
            .time(UNIX_EPOCH + time.as_duration().unsigned_abs())
            .settings(settings)
            .build()
            .ok()?;
        let covered = head.headers.iter().filter(|(name, _)| self.covers(name.as_str()));
        let as_text = covered.map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let (headers, body) = (as_text.collect::<Option<Vec<_>>>()?, SignableBody::Bytes(body));
        let path = head.uri.path_and_query()?.as_str();
        let request = SignableRequest::new("POST", path, headers.into_iter(), body);
        Some(sign(request.ok()?, &params.into()).ok()?.into_parts().1)
    }
}

impl<'a> Credential<'a> {
    /// Uses only the headers, so that the body of an unknown client is never read.
    pub fn of(head: &'a Parts, shared: &Shared) -> Outcome<Self> {
        let authorization = header(head, "authorization");
        let signature = authorization.and_then(Signature::parse);
        let region = match &signature {
            Some(Signature { region, .. }) if is_plain(region, 64) => region,
            _ => DEFAULT_REGION,
        };
        let Some(tokens) = shared.tokens.as_ref().map(|tokens| tokens.borrow()) else {
            return Ok(Self { region, token: None, signature: None });
        };
        let unsigned =
            "sign the request with Signature Version 4, or send `Authorization: Bearer TOKEN`";
        let token = match (&signature, authorization.map(|value| value.split_once(' '))) {
            (Some(Signature { key_id, .. }), _) => tokens
                .iter()
                .find(|token| token.sqs_access_key_id.as_deref() == Some(key_id))
                .cloned(),
            (None, Some(Some((scheme, secret)))) if scheme.eq_ignore_ascii_case("bearer") => {
                tokens.find(secret.trim().as_bytes())
            }
            (None, Some(_)) => return Err(Code::IncompleteSignature.because(unsigned)),
            (None, None) => return Err(Code::MissingAuthenticationToken.because(unsigned)),
        };
        let unknown = "no token has this access key id or secret; `tokens new --sqs` makes one";
        let token = token.ok_or_else(|| Code::InvalidClientTokenId.because(unknown))?;
        Ok(Self { region, token: Some(token), signature })
    }

    /// Verifies the signature, if there is one, and returns the token.
    pub fn prove(&self, head: &Parts, body: &[u8], now: Timestamp) -> Outcome<Option<&Arc<Token>>> {
        let Some((token, signature)) = self.token.as_ref().zip(self.signature.as_ref()) else {
            return Ok(self.token.as_ref());
        };
        let time = header(head, "x-amz-date").and_then(|text| {
            Offset::UTC.to_timestamp(DateTime::strptime("%Y%m%dT%H%M%SZ", text).ok()?).ok()
        });
        let is_whole = ["host", "x-amz-date", "x-amz-target"]
            .iter()
            .all(|name| head.headers.contains_key(*name) && signature.covers(name));
        let Some(time) = time.filter(|_| is_whole) else {
            let why = "the request must have Host, X-Amz-Date and X-Amz-Target, and sign all three";
            return Err(Code::IncompleteSignature.because(why));
        };
        if time.duration_since(now).abs() > SKEW {
            return Err(Code::SignatureDoesNotMatch.because(format!(
                "Signature expired: it is from {time}, over 15 minutes from this node's {now:.0}; check the clocks"
            )));
        }
        let secret = token.sqs_secret_access_key.as_ref();
        let expected = secret.and_then(|secret| signature.expected(secret, time, head, body));
        match expected.is_some_and(|hex| hex.as_bytes().ct_eq(signature.hex.as_bytes()).into()) {
            true => Ok(Some(token)),
            false => Err(Code::SignatureDoesNotMatch.because("the signature is wrong; check the secret access key, and that no proxy changes the request")),
        }
    }
}

/// A connection counts against the token of its last request.
#[derive(Default)]
pub struct Access(RefCell<Option<TokenHolder>>);

impl Access {
    pub fn admit(&self, token: Option<&Arc<Token>>, port: &Port) -> Outcome {
        let holder = &mut *self.0.borrow_mut();
        let is_same = |held: &TokenHolder| token.is_none_or(|new| Arc::ptr_eq(new, held.token()));
        if holder.as_ref().is_some_and(is_same) {
            return Ok(());
        }
        // The two may be one token before and after a reload, so the old one lets go first.
        *holder = None;
        let token = token.cloned().unwrap_or_else(Token::anonymous);
        let held = hold(token.clone(), port.id, &port.shared);
        *holder = Some(held.map_err(|why| Code::RequestThrottled.because(why))?);
        port.token.replace(token);
        Ok(())
    }

    /// Whether the token has kept its grants and its secret through the last reload.
    pub fn is_in_force(&self, shared: &Shared) -> bool {
        let is_kept = |old: &Arc<Token>| {
            shared.renewed(old).is_some_and(|new| {
                new.principal.includes(&old.principal)
                    && new.sqs_secret_access_key == old.sqs_secret_access_key
            })
        };
        self.0.borrow().as_ref().is_none_or(|holder| is_kept(holder.token()))
    }

    /// Waits until the token's rate allows a send.
    pub async fn pay(&self, bytes: usize, port: &Port) -> Outcome {
        let now_ms = port.now_ms.get();
        let Some(turn) = self.0.borrow().as_ref().and_then(|holder| holder.reserve(bytes, now_ms))
        else {
            return Ok(());
        };
        if turn.due_ms > now_ms + THROTTLE_MS {
            if let Some(holder) = &*self.0.borrow() {
                holder.refund(turn);
            }
            return Err(Code::RequestThrottled.because(
                "this token is over its publish_rate; send less, or raise it in tokens_file",
            ));
        }
        port.wait(turn.due_ms, || false).await;
        Ok(())
    }
}
