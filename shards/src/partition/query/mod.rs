//! Questions about a partition, such as an operator's, and redrives.

mod messages;
mod queries;
mod redrive;
mod repeat;

pub use self::messages::{Committer, Page, Query, QueryAnswer, Rank, Scheduled, Stage, Standing};
pub(crate) use self::queries::{Queries, QueryContext, QueryReply};
