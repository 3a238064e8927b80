//! The MortarMQ client, on tokio, and the wire protocol under it.
//!
//! ```no_run
//! use mortarmq::client::{Client, ConsumerOptions, Message};
//!
//! # async fn example() -> Result<(), mortarmq::client::Error> {
//! let client = Client::connect("127.0.0.1:7188").await?;
//! client.declare("orders", 4).await?;
//!
//! // Sending only queues the message. The receipt comes once it is on stable storage.
//! let producer = client.producer("orders").await?;
//! let pending = producer.send(Message::new("charge 17").key("order-17")).await?;
//! println!("stored at sequence {}", pending.await?.sequence);
//!
//! let mut consumer = client.consumer("orders", "billing", ConsumerOptions::new()).await?;
//! let delivery = consumer.next().await?;
//! println!("{}", String::from_utf8_lossy(delivery.value()));
//! delivery.ack();
//! consumer.close().await?;
//! # Ok(())
//! # }
//! ```
//!
//! With `default-features = false` this crate holds nothing of the broker, and builds anywhere.

#[expect(clippy::disallowed_methods, clippy::disallowed_types, reason = "it is not simulated")]
pub mod client;
pub mod protocol;

// A fuzzer can link only to a library, so one that is built for it holds the listeners too.
#[cfg(all(fuzzing, feature = "broker"))]
include!("fuzzing.rs");
