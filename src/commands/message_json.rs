//! A message as JSON, the same from the broker and from the CLI.

use base64::prelude::{BASE64_STANDARD, Engine};
use mortarmq::protocol::Headers;
use serde_json::Value;

/// Adds what a producer sent.
pub fn put_content(object: &mut Value, key: &[u8], headers: Headers<'_>, value: &[u8]) {
    let header = |(name, value)| {
        let mut header = Value::Null;
        put(&mut header, "name", name);
        put(&mut header, "value", value);
        header
    };
    object["headers"] = headers.iter().map(header).collect();
    put(object, "key", key);
    put(object, "value", value);
}

/// Text stays text. Anything else goes in base64, under a name that says so.
pub fn put(object: &mut Value, name: &str, bytes: &[u8]) {
    match str::from_utf8(bytes) {
        Ok(text) => object[name] = text.into(),
        Err(_) => object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
    }
}

/// The reverse of [`put`].
pub fn bytes_of(object: &Value, name: &str) -> Vec<u8> {
    let encoded = || BASE64_STANDARD.decode(object[format!("{name}_base64")].as_str()?).ok();
    object[name].as_str().map(|text| text.as_bytes().to_vec()).or_else(encoded).unwrap_or_default()
}
