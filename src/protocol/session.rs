//! The frames that prepare a connection for messages: CONNECT and DECLARE.

use bytes::BufMut;

use super::field::{FieldReader, Layout, pack, put_fixed, put_str16, require};
use super::limits::{MAX_LOOKUP_NAME_BYTES, MAX_NAME_BYTES};
use super::options::{ConnectOptions, DeclareOptions};

/// CONNECT: opens a session.
#[derive(Clone, Copy, PartialEq, Eq, derive_more::Debug)]
pub struct Connect<'a> {
    /// Decoding accepts any; a broker refuses all but [`VERSION`](super::VERSION).
    pub version: u8,
    /// The client's secret, or empty.
    #[debug(skip)]
    pub token: &'a [u8],
    /// Flags.
    pub options: ConnectOptions,
}

impl<'a> Connect<'a> {
    pub(super) fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let version = r.u8()?;
        let [extended] = r.flags()?;
        let token = r.str16()?;
        r.reserved()?;
        Ok(Self { version, token, options: ConnectOptions { extended } })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_fixed!(out, 3; self.version, pack([self.options.extended]));
        put_str16(out, self.token);
        out.put_u32(0);
    }
}

// Written out so that a logged request does not give the token away.
/// DECLARE: creates, looks up or deletes a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Declare<'a> {
    /// Decoding checks only its length. See [`validate_topic`](super::validate_topic) and
    /// [`validate_lookup`](super::validate_lookup).
    pub topic: &'a [u8],
    /// 0 means the broker's default for a new topic, and any count for an existing one.
    pub partitions: u16,
    /// Flags.
    pub options: DeclareOptions,
}

impl<'a> Declare<'a> {
    pub(super) fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let (topic, partitions) = (r.str16()?, r.u16()?);
        let [delete, lookup] = r.flags()?;
        require(!(delete && lookup), "DELETE and LOOKUP exclude each other; set only one")?;
        let cap = if lookup { MAX_LOOKUP_NAME_BYTES } else { MAX_NAME_BYTES };
        require(topic.len() <= cap, "the topic name is over 255 bytes; shorten it")?;
        Ok(Self { topic, partitions, options: DeclareOptions { delete, lookup } })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_str16(out, self.topic);
        put_fixed!(out, 4; self.partitions, pack([self.options.delete, self.options.lookup]));
    }
}

/// The result of DECLARE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Declared {
    /// Odd for a topic; the id of its dead-letter topic is one more.
    pub topic_id: u16,
    /// How many partitions the topic has.
    pub partitions: u16,
    /// Whether the topic was there before this request.
    pub existed: bool,
}

impl Declared {
    pub(super) fn read(r: &mut FieldReader<'_>) -> Layout<Self> {
        Ok(Self { topic_id: r.u16()?, partitions: r.u16()?, existed: r.u8()? != 0 })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_fixed!(out, 5; self.topic_id, self.partitions, u8::from(self.existed));
    }
}
