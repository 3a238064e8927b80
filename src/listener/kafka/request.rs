//! The APIs that are served, and a request's header.

use std::ops::RangeInclusive;

use super::codec::{Malformed, Parsed, Reader, Writer};
use super::fault::Code;

macro_rules! apis {
    ($($name:ident = $key:literal, $versions:expr, $flexible:literal;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Api {
            $($name = $key,)+
        }

        /// Each API with its versions, and its first flexible version.
        pub const APIS: &[(Api, RangeInclusive<i16>, i16)] = &[$((Api::$name, $versions, $flexible),)+];
    };
}

// Produce is served from version 3, but listed from 0. Otherwise older librdkafka would turn off
// compression.
apis! {
    Produce = 0, 0..=11, 9;
    Fetch = 1, 4..=12, 12;
    ListOffsets = 2, 1..=7, 6;
    Metadata = 3, 0..=12, 9;
    OffsetCommit = 8, 2..=9, 8;
    OffsetFetch = 9, 1..=9, 6;
    FindCoordinator = 10, 0..=4, 3;
    JoinGroup = 11, 0..=9, 6;
    Heartbeat = 12, 0..=4, 4;
    LeaveGroup = 13, 0..=5, 4;
    SyncGroup = 14, 0..=5, 4;
    DescribeGroups = 15, 0..=5, 5;
    ListGroups = 16, 0..=5, 3;
    SaslHandshake = 17, 0..=1, 2;
    Versions = 18, 0..=4, 3;
    CreateTopics = 19, 2..=7, 5;
    DeleteTopics = 20, 1..=6, 4;
    DeleteRecords = 21, 0..=2, 2;
    InitProducerId = 22, 0..=4, 2;
    OffsetForLeaderEpoch = 23, 2..=4, 4;
    DescribeConfigs = 32, 1..=4, 4;
    AlterConfigs = 33, 0..=2, 2;
    SaslAuthenticate = 36, 0..=2, 2;
    CreatePartitions = 37, 0..=3, 2;
    DeleteGroups = 42, 0..=2, 2;
    IncrementalAlterConfigs = 44, 0..=1, 1;
    OffsetDelete = 47, 0..=0, 1;
    DescribeCluster = 60, 0..=1, 0;
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub api: Api,
    /// -1 for a version of ApiVersions that is too new.
    pub version: i16,
    correlation: i32,
    is_flexible: bool,
}

impl Header {
    /// Also returns the client's id, and a reader of the body.
    pub fn read(frame: &[u8]) -> Parsed<(Self, &str, Reader<'_>)> {
        let mut r = Reader::new(frame);
        let (key, version, correlation, client_id) = (r.i16(), r.i16(), r.i32(), r.string());
        let (api, versions, flexible) =
            APIS.iter().find(|(api, ..)| *api as i16 == key).ok_or(Malformed)?;
        r.version = match api {
            _ if versions.contains(&version) => version,
            Api::Versions => -1,
            _ => return Err(Malformed),
        };
        r.is_flexible = r.version >= *flexible;
        r.tags();
        r.check()?;
        let (version, is_flexible) = (r.version, r.is_flexible);
        Ok((Self { api: *api, version, correlation, is_flexible }, client_id, r))
    }

    /// Starts the response at the end of `out`.
    pub fn respond(self, out: Vec<u8>) -> Writer {
        let mut w = Writer::new(out, self.correlation, self.version, self.is_flexible);
        // A client has to read this one before it knows what the broker speaks.
        if self.api != Api::Versions {
            w.tags();
        }
        w
    }
}

pub fn api_versions(w: &mut Writer) {
    w.i16(if w.version < 0 { Code::UnsupportedVersion as i16 } else { 0 })
        .structs(APIS, |w, (api, versions, _)| {
            w.i16(*api as i16).i16(*versions.start()).i16(*versions.end())
        })
        .throttle(1);
}
