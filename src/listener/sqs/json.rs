//! Reads a request's JSON, in memory that is bounded by its size.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{
    Deserialize, DeserializeOwned, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

use super::fault::{Code, Outcome};

/// How many items of a list or map are kept. No valid request has as many, and the rest are
/// skipped.
pub const KEPT: usize = 128;
const DEPTH_MAX: usize = 32;

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Outcome<T> {
    let fault = |cause: &dyn fmt::Display| {
        Code::SerializationException.because(format!("the body is not this call's JSON: {cause}"))
    };
    match body.trim_ascii_start() {
        [] => serde_json::from_slice(b"{}").map_err(|error| fault(&error)),
        [b'{', ..] if is_deep(body) => Err(fault(&format!("it is nested over {DEPTH_MAX} deep"))),
        [b'{', ..] => serde_json::from_slice(body).map_err(|error| fault(&error)),
        _ => Err(fault(&"it must be an object")),
    }
}

/// The parser sets no limit for the fields that it passes over.
fn is_deep(body: &[u8]) -> bool {
    // Counting is quicker, and mostly enough.
    if body.iter().filter(|byte| matches!(byte, b'[' | b'{')).count() <= DEPTH_MAX {
        return false;
    }
    let (mut bytes, mut depth, mut in_string) = (body.iter(), 0usize, false);
    while let Some(byte) = bytes.next().filter(|_| depth <= DEPTH_MAX) {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    depth > DEPTH_MAX
}

/// The first items of a list, or the first pairs of a map.
pub struct Few<T>(pub Vec<T>);
pub struct Pairs<V>(pub Vec<(String, V)>);
/// A string that may hold half of a surrogate pair, which has an error of its own.
pub struct RawText(pub Vec<u8>);

pub fn items<T>(list: Option<Few<T>>) -> Vec<T> {
    list.map(|list| list.0).unwrap_or_default()
}

pub fn pairs<V>(map: Option<Pairs<V>>) -> Vec<(String, V)> {
    map.map(|map| map.0).unwrap_or_default()
}

struct JsonVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for JsonVisitor<Few<T>> {
    type Value = Few<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Few<T>, A::Error> {
        let items = std::iter::from_fn(|| input.next_element().transpose());
        let kept: Vec<_> = items.take(KEPT).collect::<Result<_, _>>()?;
        while kept.len() == KEPT && input.next_element::<IgnoredAny>()?.is_some() {}
        Ok(Few(kept))
    }
}

impl<'de, V: Deserialize<'de>> Visitor<'de> for JsonVisitor<Pairs<V>> {
    type Value = Pairs<V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Pairs<V>, A::Error> {
        let pairs = std::iter::from_fn(|| input.next_entry().transpose());
        let kept: Vec<_> = pairs.take(KEPT).collect::<Result<_, _>>()?;
        while kept.len() == KEPT && input.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
        Ok(Pairs(kept))
    }
}

impl Visitor<'_> for JsonVisitor<RawText> {
    type Value = RawText;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<RawText, E> {
        Ok(RawText(bytes.to_vec()))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Few<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(JsonVisitor::<Self>(PhantomData))
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Pairs<V> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(JsonVisitor::<Self>(PhantomData))
    }
}

impl<'de> Deserialize<'de> for RawText {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_bytes(JsonVisitor::<Self>(PhantomData))
    }
}
