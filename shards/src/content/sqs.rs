//! The parts of an SQS message that a native message cannot hold. They are stored in its extension.

use bytes::Bytes;
use mortarmq_storage::layout;

/// The extension of a Kafka record never starts like this.
pub(super) const MARKER: [u8; 2] = [0, 2];

/// An SQS message's extra fields. Most messages have none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extension {
    /// When it was sent, as a Unix time in nanoseconds, if it was delayed and so had no sequence
    /// yet.
    pub sent_ns: Option<u64>,
    /// Its dedup id, as it was given.
    pub dedup_id: Option<String>,
    pub trace: Option<String>,
    /// The name and the type of each attribute that is no plain string, with its value if the
    /// headers had no room for that.
    pub attributes: Vec<(String, String, Option<Bytes>)>,
}

layout! {
    struct Extension {
        sent_ns: Option<u64>,
        dedup_id: Option<String>,
        trace: Option<String>,
        attributes: Vec<(String, String, Option<Bytes>)>,
    }
}

impl Extension {
    /// The stored form, which is empty if no field is set.
    pub fn encode(&self) -> Vec<u8> {
        if *self == Self::default() { Vec::new() } else { layout::encode(self, MARKER.into()) }
    }

    /// Any other kind of extension decodes as the default.
    pub fn decode(bytes: &[u8]) -> Self {
        bytes.strip_prefix(&MARKER).and_then(layout::decode).unwrap_or_default()
    }
}
