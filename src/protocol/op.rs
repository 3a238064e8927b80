//! The byte that says what a frame is.

use super::field::{FieldReader, Layout};
use super::fixed::{Fixed, byte_enum};

byte_enum! {
    /// What a frame is.
    Op {
        /// Opens a session.
        Connect = 0x01,
        /// Creates, looks up or deletes a topic.
        Declare = 0x02,
        /// Publishes a message.
        Publish = 0x03,
        /// Joins a group.
        Subscribe = 0x04,
        /// Settles a delivery, or renews its lease.
        Ack = 0x05,
        /// Gives a delivery back.
        Nack = 0x06,
        /// Asks for a sign of life.
        Ping = 0x07,
        /// From the broker: a request failed.
        Err = 0x08,
        /// From the broker: a request succeeded.
        Ok = 0x09,
        /// From the broker: a delivery.
        Msg = 0x0A,
        /// Asks for deliveries.
        Pull = 0x0B,
        /// Stays in a group, or leaves it.
        Heartbeat = 0x0C,
        /// From the broker: a partition changes owner.
        Notice = 0x0D,
        /// Answers a NOTICE.
        ControlAck = 0x0E,
        /// Resizes a credit window.
        Credit = 0x0F,
        /// Runs an operator's command.
        Admin = 0x80,
    }
    else "the answer names an op that this client never sends"
}
