//! What operators see of a node: `/healthz`, `/metrics` and `/stats`, and the parts of them that
//! the ADMIN commands reuse.

mod bodies;
mod chunks;
mod error_codes;
mod exposition;
mod facts;
#[cfg(test)]
pub mod fixtures;
mod healthz;
mod http;
mod json_object;
mod metrics;
mod page;
mod report_queue;
mod scrapes;
mod selection;
pub mod stats;
mod stats_families;

pub use self::error_codes::error_code;
pub use self::facts::{ConnectionFacts, NodeFacts};
pub use self::http::Endpoints;
pub use self::json_object::JsonObject;
pub use self::report_queue::{ReportQueue, ReportQueues};
