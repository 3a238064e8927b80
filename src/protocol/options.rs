//! What each op's flag bits and tails stand for: the part of a frame that may grow.
//!
//! A tail is an optional field at the end of a frame, which is present if its flag bit is set.

use super::headers::Headers;
use super::routing::KeyHash;

macro_rules! options {
    ($(
        $(#[$doc:meta])*
        $name:ident $(<$life:lifetime>)? {
            $($(#[$field_doc:meta])* $field:ident: $type:ty = $none:expr,)+
        }
    )+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $name $(<$life>)? {
            $($(#[$field_doc])* pub $field: $type,)+
        }

        impl $(<$life>)? $name $(<$life>)? {
            /// No flag set.
            pub const NONE: Self = Self { $($field: $none,)+ };

            $(
                $(#[$field_doc])*
                #[inline]
                #[must_use]
                pub const fn $field(mut self, $field: $type) -> Self {
                    self.$field = $field;
                    self
                }
            )+
        }
    )+};
}

options! {
    /// The flags of CONNECT.
    ConnectOptions {
        /// The client accepts MSG tails.
        extended: bool = false,
    }

    /// The flags of DECLARE. They exclude each other.
    DeclareOptions {
        /// Delete the topic, its dead-letter topic and its groups.
        delete: bool = false,
        /// Never create the topic.
        lookup: bool = false,
    }

    /// The flags and tails of PUB.
    PublishOptions<'a> {
        /// The message's headers. An empty block travels as no tail.
        headers: Headers<'a> = Headers::EMPTY,
        /// The message joins its partition only after this long. 0 is a plain publish.
        delay_ms: u64 = 0,
        /// A partition stores one message with this id within its topic's dedup window. It has at
        /// most 128 bytes, and an empty one travels as no tail.
        dedup_id: &'a [u8] = &[],
    }

    /// The flags of PUB's result.
    PublishedOptions {
        /// An earlier try had stored the message already.
        deduplicated: bool = false,
        /// A majority has the message, but some follower is away or behind.
        follower_lag: bool = false,
        /// The message is scheduled, and has no sequence yet.
        scheduled: bool = false,
        /// The hash that chose its partition, if its key did.
        key_hash: KeyHash = KeyHash::Fnv1a32,
    }

    /// The flags of SUB.
    SubscribeOptions {
        /// Push messages as credit allows, with no PULL.
        stream: bool = false,
        /// If this creates the group, any member takes the next message of any partition.
        shared: bool = false,
    }

    /// The flags and tails of ACK.
    AckOptions {
        /// Renew the lease and settle nothing.
        progress: bool = false,
        /// Cover the subscription's earlier deliveries of this partition too.
        cumulative: bool = false,
        /// Also acknowledge this many deliveries before it, whose sequences and ids count down by
        /// one. It cannot be combined with `progress` or `cumulative`.
        earlier: u8 = 0,
    }

    /// The flags and tails of NACK.
    NackOptions {
        /// Replaces the backoff before the next attempt.
        delay_ms: Option<u32> = None,
        /// Give the message back at once, spending no attempt.
        release: bool = false,
    }

    /// The tails of MSG, for a client that connected as EXTENDED.
    MsgOptions<'a> {
        /// The message's headers. An empty block travels as no tail.
        headers: Headers<'a> = Headers::EMPTY,
        /// When the message was appended, in microseconds since the Unix epoch.
        appended_unix_us: Option<u64> = None,
    }
}
