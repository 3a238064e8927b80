//! The requests that the admin core answers: DECLARE, SUB and ADMIN.

use mortarmq::protocol::{
    Declare, Declared, ErrorCode, Op, Reply, Subscribe, validate_group, validate_lookup,
    validate_topic, {self},
};
use mortarmq_shards::mail::{AdminAnswer, AdminRequest, ToController};
use mortarmq_shards::model::{Refusal, Start, Window};

use super::credit::window;
use super::desk::{Desk, Post};
use super::listings::{
    Slot, {self},
};
use super::session::{Barrier, Session};
use crate::access::Grant;
use crate::admin::commands::{
    Pending, Rejected, Step, {self},
};

const SUBSCRIPTIONS_MAX: usize = 4096;

/// What the answer is for.
pub enum Asked {
    Resolve,
    /// `demoted` says that it only looks up, because the token may not create.
    Declare {
        demoted: bool,
    },
    Join {
        stream: bool,
        window: Window,
    },
    Command(Pending),
    Listing(Slot),
}

impl Session {
    pub(super) fn ask(&mut self, request: AdminRequest, asked: Asked, desk: &mut Desk) {
        desk.posts.push(Post::Admin(ToController::Ask(self.id, request)));
        self.barrier = Some(Barrier::Asked(asked));
    }

    pub(super) fn declare(&mut self, declare: &Declare<'_>, desk: &mut Desk) {
        let (options, partitions) = (declare.options, declare.partitions);
        let name = match if options.lookup {
            validate_lookup(declare.topic)
        } else {
            validate_topic(declare.topic)
        } {
            Ok(name) => name.to_owned(),
            Err(error) => {
                return self.reject(ErrorCode::INVALID_TOPIC, Op::Declare, &error.to_string());
            }
        };
        if !self.permits(Op::Declare, if options.delete { Grant::Admin } else { Grant::See }, &name)
        {
            return;
        }
        let demoted = !options.lookup
            && self.token.as_ref().is_none_or(|token| !token.allows(Grant::Admin, &name));
        let request = match options {
            _ if options.delete => AdminRequest::DeleteTopic(name),
            _ if options.lookup || demoted => AdminRequest::Lookup { name, partitions },
            _ => AdminRequest::Declare { name, partitions },
        };
        self.ask(request, Asked::Declare { demoted }, desk);
    }

    /// Says whether the request was taken.
    pub(super) fn subscribe(&mut self, subscribe: &Subscribe<'_>, desk: &mut Desk) -> bool {
        let (op, topic) = (Op::Subscribe, subscribe.topic_id);
        let route = desk
            .routes
            .get(usize::from(topic))
            .and_then(Option::as_deref)
            .filter(|_| self.unresolved.is_none());
        let Some(route) = route else { return self.resolve(op, topic, desk).is_some() };
        match validate_group(subscribe.group) {
            Err(error) => self.reject(ErrorCode::INVALID_TOPIC, op, &format!("group: {error}")),
            _ if !self.permits(op, Grant::Consume, &route.name) => {}
            _ if self.subscriptions.len() >= SUBSCRIPTIONS_MAX => {
                self.reject(
                    ErrorCode::QUOTA_EXCEEDED,
                    op,
                    "a connection holds at most 4096 subscriptions; open another",
                );
            }
            Ok(group) => {
                let window = window(
                    subscribe.credit_count,
                    subscribe.credit_bytes,
                    desk.server.credit_initial_count,
                );
                let start = if subscribe.start == protocol::Start::Latest {
                    Start::Latest
                } else {
                    Start::Earliest
                };
                let request = AdminRequest::Join {
                    group: group.to_owned(),
                    topic,
                    start,
                    address: self.address.clone(),
                    window,
                };
                self.consuming.has_joined = true;
                if self.subscriptions.is_empty() {
                    self.consuming.demotions = desk.demotions.0;
                }
                self.ask(request, Asked::Join { stream: subscribe.options.stream, window }, desk);
            }
        }
        true
    }

    pub(super) fn command(&mut self, json: &[u8], desk: &mut Desk) {
        if let Some(token) = self.token.clone() {
            self.step(commands::begin(json, &desk.facts(), &desk.server.addresses, token), desk);
        }
    }

    fn step(&mut self, step: Result<Step, Rejected>, desk: &mut Desk) {
        match step {
            Ok(Step::Reply(json)) => self.reply(Reply::Admin(&json)),
            Ok(Step::Ask(request, pending)) => self.ask(request, Asked::Command(pending), desk),
            Ok(Step::List(filter, listing)) => {
                let request =
                    listings::Request { connection: self.id, listing, slot: Slot::default() };
                self.barrier = Some(Barrier::Asked(Asked::Listing(request.slot.clone())));
                desk.posts.push(Post::Listing(filter, request));
            }
            Err(Rejected::Refused(refusal)) => self.refuse(Op::Admin, refusal, desk),
            Err(Rejected::Invalid { code, message }) => {
                self.reject(ErrorCode(code), Op::Admin, &message)
            }
        }
    }

    pub(super) fn on_answer(&mut self, answer: Result<AdminAnswer, Refusal>, desk: &mut Desk) {
        let Some(Barrier::Asked(asked)) = self.barrier.take() else { return };
        match (asked, answer) {
            (Asked::Command(pending), answer) => self.step(pending.resume(answer), desk),
            (Asked::Listing(_), Err(refusal)) => self.refuse(Op::Admin, refusal, desk),
            (Asked::Listing(slot), Ok(_)) => {
                self.step(slot.take().expect("the outcome is left before word of it is sent"), desk)
            }
            (Asked::Resolve, answer) => self.unresolved = answer.err(),
            (Asked::Declare { .. }, Ok(AdminAnswer::Topic { route, existed })) => {
                self.reply(Reply::Declared(Declared {
                    topic_id: route.wire_id,
                    partitions: route.shards.len() as u16,
                    existed,
                }));
            }
            (Asked::Declare { demoted: true, .. }, Err(Refusal::UnknownTopic)) => {
                let message = "the topic does not exist, and this token lacks the admin grant to \
                               create it; ask an operator";
                self.reject(ErrorCode::NOT_PERMITTED, Op::Declare, message);
            }
            (Asked::Declare { .. }, Err(refusal)) => self.refuse(Op::Declare, refusal, desk),
            (Asked::Join { stream, window }, Ok(AdminAnswer::Joined(joined))) => {
                self.joined(joined, stream, window, desk)
            }
            (Asked::Join { .. }, Err(refusal)) => self.refuse(Op::Subscribe, refusal, desk),
            (_, Ok(answer)) => unreachable!("the admin core answers in kind, not with {answer:?}"),
        }
    }
}
