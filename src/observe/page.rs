//! An HTTP response, before its headers are added.

use hyper::StatusCode;

use super::bodies::Body;

pub const JSON: &str = "application/json";

/// A status, a content type and a body.
pub type HttpPage = (StatusCode, &'static str, Body);

pub fn json(status: StatusCode, value: &impl serde::Serialize) -> HttpPage {
    let mut body = serde_json::to_vec(value).expect("plain data always encodes");
    body.push(b'\n');
    (status, JSON, body.into())
}

pub fn error(status: StatusCode, message: &str) -> HttpPage {
    json(status, &serde_json::json!({ "error": message }))
}
