//! A JSON object whose lists can be very long. It yields to its executor between their rows.

use serde::Serialize;

use super::chunks::ChunkedText;

pub struct JsonObject {
    text: ChunkedText,
    max_bytes: usize,
}

impl JsonObject {
    pub fn new() -> Self {
        Self::up_to(usize::MAX)
    }

    /// An object that takes no more rows once it is over this size. The caller must then discard
    /// it.
    pub fn up_to(max_bytes: usize) -> Self {
        Self { text: ChunkedText::default(), max_bytes }
    }

    pub fn field(mut self, name: &str, value: impl Serialize) -> Self {
        self.name(name);
        self.value(value);
        self
    }

    pub async fn list(mut self, name: &str, rows: impl IntoIterator<Item: Serialize>) -> Self {
        self.name(name);
        self.text.push(b"[");
        for (number, row) in rows.into_iter().enumerate() {
            if self.text.len() > self.max_bytes {
                break;
            } else if number > 0 {
                self.text.push(b",");
            }
            self.value(row);
            glommio::yield_if_needed().await;
        }
        self.text.push(b"]");
        self
    }

    pub fn finish(mut self) -> ChunkedText {
        self.text.push(if self.text.len() == 0 { b"{}" } else { b"}" });
        self.text
    }

    fn name(&mut self, name: &str) {
        self.text.push(if self.text.len() == 0 { b"{" } else { b"," });
        self.value(name);
        self.text.push(b":");
    }

    fn value(&mut self, value: impl Serialize) {
        serde_json::to_writer(&mut self.text, &value).expect("plain data always encodes");
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_object_of_many_chunks_is_whole() {
        let object = block_on(JsonObject::new().field("a\"", 1).list("none", [0; 0]));
        let chunks = block_on(object.list("rows", 0..50_000)).finish().into_chunks();
        assert!(chunks.len() > 1);
        assert_eq!(
            serde_json::from_slice::<Value>(&chunks.concat()).unwrap(),
            json!({"a\"": 1, "none": [], "rows": (0..50_000).collect::<Vec<_>>()})
        );
    }

    #[test]
    fn an_object_stops_growing_just_past_its_limit() {
        let text = block_on(JsonObject::up_to(100).list("rows", 0..)).finish();
        assert!((101..110).contains(&text.len()));
    }
}
