//! A message as JSON, the same from the broker and from the CLI.

use base64::prelude::{BASE64_STANDARD, Engine};
use mortarmq::protocol::Headers;
use serde_json::{Map, Value};

/// What a producer sent.
pub struct Rendered<'a> {
    pub key: &'a [u8],
    pub headers: Headers<'a>,
    pub value: &'a [u8],
}

impl Rendered<'_> {
    pub fn json(&self) -> Map<String, Value> {
        let header = |(name, value)| {
            Value::Object([field("name", name), field("value", value)].into_iter().collect())
        };
        let headers = ("headers".to_owned(), self.headers.iter().map(header).collect());
        [field("key", self.key), field("value", self.value), headers].into_iter().collect()
    }
}

/// Text stays text. Anything else goes in base64, under a name that says so.
pub fn field(name: &str, bytes: &[u8]) -> (String, Value) {
    match str::from_utf8(bytes) {
        Ok(text) => (name.to_owned(), text.into()),
        Err(_) => (format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    }
}

/// The reverse of [`field`].
pub fn bytes_of(object: &Value, name: &str) -> Vec<u8> {
    let encoded = || BASE64_STANDARD.decode(object[format!("{name}_base64")].as_str()?).ok();
    object[name].as_str().map(|text| text.as_bytes().to_vec()).or_else(encoded).unwrap_or_default()
}
