//! The two steps of a command that reads a topic's partitions: look the topic up, and then query
//! them.

use mortarmq_shards::messages::{AdminAnswer, AdminRequest, Outline, Query, QueryAnswer};
use mortarmq_shards::model::RequestError;

use super::step::{Outcome, ask};

/// Asks the controller for a topic's route and groups.
pub fn outline(topic: String, then: impl FnOnce(Outline) -> Outcome + 'static) -> Outcome {
    ask!(AdminRequest::Outline(topic), AdminAnswer::Outline(outline) => then(outline))
}

/// Sends each query to its partition. The answers come in the same order.
pub fn query(
    outline: &Outline,
    queries: impl IntoIterator<Item = (u16, Query)>,
    then: impl FnOnce(Vec<QueryAnswer>) -> Outcome + 'static,
) -> Outcome {
    let address = |(number, query): (u16, _)| match usize::from(number) < outline.route.shards.len()
    {
        true => Ok((outline.route.topic.partition(number), query)),
        false => Err(RequestError::UnknownPartition),
    };
    let queries = queries.into_iter().map(address).collect::<Result<_, _>>()?;
    ask!(AdminRequest::Query(queries), AdminAnswer::QueryAnswers(answers) => then(answers))
}
