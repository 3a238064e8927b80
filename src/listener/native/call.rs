//! A request that waits for the controller: DECLARE, SUB, ADMIN, or the lookup of a topic's route
//! or key hash.

use mortarmq::protocol::{
    Declare, Declared, ErrorCode, NameError, Op, Reply, validate_existing, validate_lookup,
    validate_topic,
};
use mortarmq_shards::messages::{AdminAnswer, AdminRequest, ToController};
use mortarmq_shards::model::{ConnectionId, RequestError};

use super::consumer::Consumer;
use super::replies::Replies;
use crate::auth::Grant;
use crate::commands::{self, Outcome, Pending, Rejected, Step};
use crate::listener::session::context::Context;
use crate::listener::session::keys::{Decision, for_writer};
use crate::listener::session::login::Login;
use crate::listener::session::outbox::{ListingRequest, Outbox, OutcomeSlot};

/// A request that has been sent to the controller. A session has at most one.
#[must_use]
pub struct Call(Purpose);

enum Purpose {
    Resolve,
    /// `denied_create` says that the DECLARE went as a lookup, because the token may not create.
    Declare {
        denied_create: bool,
        /// Why the name is refused unless a Kafka client has made such a topic.
        misnamed: Option<NameError>,
    },
    Decide(Decision),
    Search,
    Join,
    Command(Pending),
    Listing(OutcomeSlot),
}

/// What the session does next.
#[must_use]
pub enum Progress {
    /// The request has its reply.
    Replied,
    Waiting(Call),
    /// The route or the key hash is cached now, or this is why not. The request that needed it is
    /// parsed again.
    Resolved(Option<RequestError>),
    /// The answer to the search for an earlier try of a publish in another partition. The publish
    /// is parsed again.
    Searched(Result<AdminAnswer, RequestError>),
}

impl Call {
    pub fn resolve(id: ConnectionId, topic_id: u16, outbox: &mut Outbox) -> Self {
        Self::send(id, AdminRequest::Resolve(topic_id), Purpose::Resolve, outbox)
    }

    pub fn decide(
        id: ConnectionId,
        (decision, request): (Decision, AdminRequest),
        outbox: &mut Outbox,
    ) -> Self {
        Self::send(id, request, Purpose::Decide(decision), outbox)
    }

    pub fn search(id: ConnectionId, request: AdminRequest, outbox: &mut Outbox) -> Self {
        Self::send(id, request, Purpose::Search, outbox)
    }

    /// Sends the request that [`Consumer::begin_join`] made.
    pub fn join(id: ConnectionId, request: AdminRequest, outbox: &mut Outbox) -> Self {
        Self::send(id, request, Purpose::Join, outbox)
    }

    pub fn declare(
        id: ConnectionId,
        &Declare { topic, partitions, options }: &Declare<'_>,
        login: &Login,
        outbox: &mut Outbox,
    ) -> Result<Self, Rejected> {
        let name = validate_existing(topic)?.to_owned();
        let misnamed =
            if options.lookup { validate_lookup(topic) } else { validate_topic(topic) }.err();
        login.token().check(if options.delete { Grant::Admin } else { Grant::See }, &name)?;
        let denied_create = !options.lookup && !login.token().allows(Grant::Admin, &name);
        let request = if options.delete {
            AdminRequest::DeleteTopic(name)
        } else if options.lookup
            || denied_create
            || misnamed.is_some_and(|why| why != NameError::Twin)
        {
            AdminRequest::Lookup { name, partitions }
        } else {
            AdminRequest::Declare { name, partitions }
        };
        Ok(Self::send(id, request, Purpose::Declare { denied_create, misnamed }, outbox))
    }

    /// Starts an ADMIN command. Some are answered at once.
    pub fn command(
        id: ConnectionId,
        json: &[u8],
        login: &Login,
        replies: &mut Replies,
        context: &mut Context,
    ) -> Progress {
        let facts = context.shared.facts(context.leadership.health());
        let step = commands::begin(json, &facts, &context.shared.addresses, login.token().clone());
        let step = step.map(|step| step.by(login.token().principal.clone()));
        Self::step(id, step, replies, context)
    }

    /// Takes the controller's answer.
    pub fn finish(
        self,
        id: ConnectionId,
        answer: Result<AdminAnswer, RequestError>,
        consumer: &mut Consumer,
        replies: &mut Replies,
        context: &mut Context,
    ) -> Progress {
        match (self.0, answer) {
            (Purpose::Resolve, answer) => return Progress::Resolved(answer.err().map(for_writer)),
            (Purpose::Search, answer) => return Progress::Searched(answer.map_err(for_writer)),
            (Purpose::Decide(mut decision), answer) => {
                return match decision.resume(answer, &context.keys) {
                    Ok(Some(next)) => {
                        Progress::Waiting(Self::decide(id, (decision, next), &mut context.outbox))
                    }
                    ended => Progress::Resolved(ended.err()),
                };
            }
            (Purpose::Command(pending), answer) => {
                return Self::step(id, pending.resume(answer), replies, context);
            }
            (Purpose::Listing(slot), Ok(_)) => {
                let step = slot.take().expect("the slot is filled before the answer is sent");
                return Self::step(id, step, replies, context);
            }
            (Purpose::Listing(_), Err(error)) => {
                replies.reject(Op::Admin, error.into(), context);
            }
            (Purpose::Declare { .. }, Ok(AdminAnswer::Topic { route, existed })) => {
                let (topic_id, partitions) = (route.wire_id, route.shards.len() as u16);
                replies.ok(Reply::Declared(Declared { topic_id, partitions, existed }));
            }
            (Purpose::Declare { misnamed: Some(why), .. }, Err(RequestError::UnknownTopic)) => {
                replies.reject(Op::Declare, why.into(), context);
            }
            (Purpose::Declare { denied_create: true, .. }, Err(RequestError::UnknownTopic)) => {
                let message = "the topic does not exist, and this token lacks the admin grant to \
                               create it; ask an operator";
                let rejected = Rejected::invalid(ErrorCode::NOT_PERMITTED, message);
                replies.reject(Op::Declare, rejected, context);
            }
            (Purpose::Declare { .. }, Err(error)) => {
                replies.reject(Op::Declare, error.into(), context);
            }
            (Purpose::Join, Ok(AdminAnswer::Joined(joined))) => {
                consumer.finish_join(Ok(joined), replies, context);
            }
            (Purpose::Join, Err(error)) => consumer.finish_join(Err(error), replies, context),
            (_, Ok(answer)) => unreachable!("{answer:?} does not answer the request"),
        }
        Progress::Replied
    }

    fn send(
        id: ConnectionId,
        request: AdminRequest,
        purpose: Purpose,
        outbox: &mut Outbox,
    ) -> Self {
        outbox.tell_controller(ToController::Ask(id, request));
        Self(purpose)
    }

    /// Carries out the next step of an ADMIN command.
    fn step(
        id: ConnectionId,
        step: Outcome,
        replies: &mut Replies,
        context: &mut Context,
    ) -> Progress {
        match step {
            Ok(Step::Reply(json)) => replies.ok(Reply::Admin(&json)),
            Err(rejected) => replies.reject(Op::Admin, rejected, context),
            Ok(Step::ListConnections) => {
                let listed = commands::connections(&context.shared.connections.list());
                return Self::step(id, listed, replies, context);
            }
            Ok(Step::Ask(request, pending)) => {
                let call = Self::send(id, request, Purpose::Command(pending), &mut context.outbox);
                return Progress::Waiting(call);
            }
            Ok(Step::List(filter, listing)) => {
                let slot = OutcomeSlot::default();
                let request = ListingRequest { connection: id, listing, slot: slot.clone() };
                context.outbox.request_listing(filter, request);
                return Progress::Waiting(Self(Purpose::Listing(slot)));
            }
        }
        Progress::Replied
    }
}
