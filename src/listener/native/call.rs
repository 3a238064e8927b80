//! A request that has to wait for another part of the broker: DECLARE, SUB, ADMIN, or what a publish
//! lacks. It runs as an async function, and the session parses nothing more until it has ended.

use mortarmq::protocol::{
    DeclareOptions, Declared, ErrorCode, NameError, validate_existing, validate_lookup,
    validate_topic,
};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::partition::query::QueryAnswer;

use crate::auth::Grant;
use crate::commands::Rejected;
use crate::listener::session::port::Port;

/// What a call has come to.
pub enum Finished {
    Declared(Result<Declared, Rejected>),
    Joined(Result<AdminAnswer, RequestError>),
    Command(Result<Vec<u8>, Rejected>),
    /// What a request lacked is there now, or this is why not. The request is parsed again.
    Supplied(Result<Option<Vec<QueryAnswer>>, RequestError>),
}

/// The topic's route, and whether it was there before.
async fn change_topic(port: &Port, request: AdminRequest) -> Result<(Route, bool), RequestError> {
    match port.ask(request).await? {
        AdminAnswer::Topic { route, existed } => Ok((route, existed)),
        other => unreachable!("{other:?} does not answer a DECLARE"),
    }
}

pub async fn declare(
    port: &Port,
    topic: &[u8],
    partitions: u16,
    options: DeclareOptions,
) -> Result<Declared, Rejected> {
    let (name, token) = (validate_existing(topic)?.to_owned(), port.token());
    // Such a name is refused unless a Kafka client has made the topic.
    let misnamed =
        if options.lookup { validate_lookup(topic) } else { validate_topic(topic) }.err();
    token.check(if options.delete { Grant::Admin } else { Grant::See }, &name)?;
    let denied_create = !options.lookup && !token.allows(Grant::Admin, &name);
    let found = if options.delete {
        change_topic(port, AdminRequest::DeleteTopic(name)).await
    } else if options.lookup || denied_create || misnamed.is_some_and(|why| why != NameError::Twin)
    {
        port.existing(&name, partitions).await.map(|route| (route, true))
    } else {
        change_topic(port, AdminRequest::Declare { name, partitions }).await
    };
    match found {
        Ok((route, existed)) => {
            Ok(Declared { topic_id: route.wire_id, partitions: route.shards.len() as u16, existed })
        }
        Err(RequestError::UnknownTopic) if let Some(why) = misnamed => Err(why.into()),
        Err(RequestError::UnknownTopic) if denied_create => {
            let message = "the topic does not exist, and this token lacks the admin grant to \
                           create it; ask an operator";
            Err(Rejected::invalid(ErrorCode::NOT_PERMITTED, message))
        }
        Err(error) => Err(error.into()),
    }
}
