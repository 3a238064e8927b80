//! Questions about a partition, such as an operator's, and redrives.

pub(crate) mod lookups;
mod messages;
mod queries;

pub use self::messages::{Committer, Page, Query, QueryAnswer, Rank, Scheduled, Stage, Standing};
pub(crate) use self::queries::{Queries, QueryReply};
