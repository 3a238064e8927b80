//! A request that has to wait for another part of the broker: DECLARE, SUB, ADMIN, or what a publish
//! lacks. It runs as an async function, and the session parses nothing more until it has ended.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use mortarmq::protocol::{
    DeclareOptions, Declared, ErrorCode, NameError, validate_existing, validate_lookup,
    validate_topic,
};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, Joined};
use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::partition::query::QueryAnswer;

use crate::auth::Grant;
use crate::commands::Rejected;
use crate::listener::session::budget::Account;
use crate::listener::session::context::Context;
use crate::listener::session::port::Port;

/// A session has at most one.
pub struct Call {
    port: Rc<Port>,
    work: LocalBoxFuture<'static, Finished>,
}

/// What a call has come to.
pub enum Finished {
    Declared(Result<Declared, Rejected>),
    Joined(Result<Joined, RequestError>),
    Command(Result<Vec<u8>, Rejected>),
    /// The catalog is usable or has the key hash now, or this is why not. The request that needed it is
    /// parsed again.
    Resolved(Option<RequestError>),
    /// The answer to the search for an earlier try of a publish in another partition. The publish
    /// is parsed again.
    Searched(Result<Vec<QueryAnswer>, RequestError>),
}

impl Call {
    pub fn new(port: Port, work: impl AsyncFnOnce(&Port) -> Finished + 'static) -> Self {
        let port = Rc::new(port);
        let its_port = port.clone();
        Self { port, work: Box::pin(async move { work(&its_port).await }) }
    }

    pub fn receive(&self, message: ToConnection) {
        self.port.receive(message);
    }

    /// Goes on as far as it can.
    pub fn poll(&mut self, account: &mut Account, context: &mut Context) -> Option<Finished> {
        self.port.follow(context);
        let finished = self.port.run(self.work.as_mut(), &mut context.budget, account);
        self.port.flush(&mut context.outbox);
        finished
    }

    pub fn due_ms(&self, now_ms: u64) -> u64 {
        self.port.due_ms(now_ms)
    }
}

/// Sends the request that `Consumer::begin_join` made.
pub async fn join(port: &Port, request: AdminRequest) -> Result<Joined, RequestError> {
    match port.ask(request).await? {
        AdminAnswer::Joined(joined) => Ok(joined),
        other => unreachable!("{other:?} does not answer a join"),
    }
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
