//! Reads the fields of an ADMIN reply. A missing field reads as empty, since a broker of another
//! release may lack it.

use serde_json::Value;

/// The items of a JSON array, or none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}
