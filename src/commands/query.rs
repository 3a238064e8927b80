//! How a command asks the controller, and a topic's partitions.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::partition::query::{Query, QueryAnswer};

use super::rejected::{Outcome, Rejected};
use crate::listener::Port;

/// Asks the controller, and goes on with its answer, which must match the pattern.
macro_rules! ask {
    ($port:expr, $request:expr, $answer:pat => $then:expr) => {
        match $port.ask($request).await? {
            $answer => $then,
            _ => return Err($crate::commands::query::mismatch()),
        }
    };
}
pub(super) use ask;

/// The error for an answer of the wrong kind.
pub fn mismatch() -> Rejected {
    let message = "an answer does not fit its question; report this as a bug";
    Rejected::invalid(ErrorCode::INTERNAL, message)
}

/// Sends each query to its partition. The answers come in the same order.
pub async fn query_each(
    port: &Port,
    route: &Route,
    queries: impl IntoIterator<Item = (u16, Query)>,
) -> Outcome<Vec<QueryAnswer>> {
    let address = |(number, query): (u16, _)| match usize::from(number) < route.shards.len() {
        true => Ok((route.topic.partition(number), query)),
        false => Err(RequestError::UnknownPartition),
    };
    let queries = queries.into_iter().map(address).collect::<Result<Vec<_>, _>>()?;
    Ok(port.query(queries).await?)
}

pub async fn query(port: &Port, route: &Route, number: u16, query: Query) -> Outcome<QueryAnswer> {
    query_each(port, route, [(number, query)]).await?.pop().ok_or_else(mismatch)
}
