//! Judges each request, and carries out CONNECT and PUB.

use mortarmq::protocol::{
    ANY_PARTITION, Connect, ErrorCode, Fault, Frame, Op, Publish, Reply, Request, VERSION, route,
};
use mortarmq_shards::mail::{
    AdminRequest, {self},
};
use mortarmq_shards::model::{Origin, Refusal};
use mortarmq_shards::stored::message::Content;

use super::asking::Asked;
use super::desk::{Desk, error};
use super::session::{Barrier, Session};
use crate::access::{Grant, Token};

/// The most weight of the fence for publishes that were refused before their topic was known.
const UNROUTED_MAX: usize = 65_536;

impl Session {
    /// Says whether the request was taken. If not, it comes again once the barrier has ended.
    #[inline]
    pub(super) fn request(&mut self, frame: Frame<'_>, desk: &mut Desk) -> Result<bool, Fault> {
        if frame.op == Op::Publish && self.token.is_some() {
            return Ok(self.publish(&Publish::decode(frame.payload)?, desk));
        }
        let (request, op) = (Request::decode(frame.op, frame.payload)?, frame.op);
        match request {
            Request::Ping => self.reply(Reply::Empty(op)),
            Request::Connect(connect) => self.connect(&connect, desk),
            _ if self.token.is_none() => {
                self.close_with(
                    ErrorCode::NOT_AUTHENTICATED,
                    op,
                    "only PING may precede CONNECT; send CONNECT first",
                    desk,
                );
            }
            Request::Declare(_) | Request::Subscribe(_) | Request::Admin(_) | Request::Pull(_)
                if !self.has_turn() =>
            {
                self.barrier = Some(Barrier::Turn);
                return Ok(false);
            }
            Request::Admin(json) => self.command(json, desk),
            _ if let Some(refusal) = desk.redirection() => {
                self.unresolved = None;
                self.refuse(op, refusal, desk);
            }
            Request::Declare(declare) => self.declare(&declare, desk),
            Request::Subscribe(subscribe) => return Ok(self.subscribe(&subscribe, desk)),
            request => self.consume(request, desk),
        }
        Ok(true)
    }

    pub(super) fn reply(&mut self, reply: Reply<'_>) {
        self.answers.local(&mut self.output, |output| reply.encode(output));
    }

    pub(super) fn reject(&mut self, code: ErrorCode, op: Op, message: &str) {
        self.answers.local(&mut self.output, |output| error(output, code, op, message));
    }

    pub(super) fn refuse(&mut self, op: Op, refusal: Refusal, desk: &Desk) {
        self.answers.local(&mut self.output, |output| desk.refuse(output, op, refusal));
    }

    /// Whether the token has a grant. If not, the request has been answered.
    pub(super) fn permits(&mut self, op: Op, grant: Grant, topic: &str) -> bool {
        let checked = self.check(grant, topic);
        checked.map_err(|message| self.reject(ErrorCode::NOT_PERMITTED, op, &message)).is_ok()
    }

    fn check(&self, grant: Grant, topic: &str) -> Result<(), String> {
        self.token.as_ref().map_or(Err(String::new()), |token| token.check(grant, topic))
    }

    fn connect(&mut self, connect: &Connect<'_>, desk: &mut Desk) {
        let token = || {
            desk.server
                .tokens
                .as_ref()
                .map_or_else(|| Some(Token::anonymous()), |tokens| tokens.find(connect.token))
        };
        let (code, message) = if self.token.is_some() {
            (ErrorCode::MALFORMED_PAYLOAD, "CONNECT came twice; send it once for each connection")
        } else if connect.version != VERSION {
            (ErrorCode::UNSUPPORTED_VERSION, "this broker speaks protocol version 1; send that")
        } else if let Some(token) = token() {
            (self.token, self.extended) = (Some(token), connect.options.extended);
            return self.reply(Reply::Empty(Op::Connect));
        } else {
            (ErrorCode::AUTH_FAILED, "authentication failed; check the token")
        };
        self.close_with(code, Op::Connect, message, desk);
    }

    /// Asks for a topic's route. If that has just failed, answers the request and says why.
    #[cold]
    pub(super) fn resolve(&mut self, op: Op, topic_id: u16, desk: &mut Desk) -> Option<Refusal> {
        let refusal = self.unresolved.take();
        match refusal {
            Some(Refusal::ReadOnly) if op == Op::Subscribe => {
                self.refuse(op, Refusal::MetadataReadOnly, desk)
            }
            Some(refusal) => self.refuse(op, refusal, desk),
            None => self.ask(AdminRequest::Resolve(topic_id), Asked::Resolve, desk),
        }
        refusal
    }

    #[inline]
    fn publish(&mut self, publish: &Publish<'_>, desk: &mut Desk) -> bool {
        let origin = Origin { producer: publish.producer_id, seq: publish.producer_seq };
        let topic = desk.routes.get(usize::from(publish.topic_id)).and_then(Option::as_deref);
        let Some(topic) = topic.filter(|_| self.unresolved.is_none()) else {
            return self.publish_unrouted(publish, desk);
        };
        let partitions = topic.shards.len() as u16;
        let is_odd =
            topic.topic != self.may_publish || !self.unrouted.is_open() || origin.producer == 0;
        if (is_odd || publish.partition != ANY_PARTITION)
            && let Err((code, message)) = self.admit(publish, topic)
        {
            match desk.redirection() {
                Some(refusal) => self.refuse(Op::Publish, refusal, desk),
                None => self.reject(code, Op::Publish, &message),
            }
            return true;
        }
        let number = match publish.partition {
            ANY_PARTITION => route(publish.key, origin.producer, origin.seq, partitions)
                .unwrap_or_else(|| {
                    let turn = desk.turns.entry(publish.topic_id).or_default();
                    std::mem::replace(turn, (*turn + 1) % partitions) % partitions
                }),
            number => number,
        };
        let shard = topic.shards[usize::from(number)];
        let share_bytes = desk.drafts.share_bytes();
        let draft = desk.drafts.to(shard);
        if draft.contents.is_empty() {
            draft.contents.reserve(share_bytes);
        }
        let content = Content {
            key: publish.key,
            headers: publish.options.headers.as_bytes(),
            value: publish.value,
        };
        let content_bytes = content.encode(&mut draft.contents);
        draft.ops.push(mail::Op::Publish(mail::Publish {
            partition: topic.topic.partition(number),
            origin,
            content_bytes,
        }));
        self.answers.expect(shard, Op::Publish);
        true
    }

    /// Checks that a publish may go to its shard.
    fn admit(
        &mut self,
        publish: &Publish<'_>,
        topic: &mortarmq_shards::model::Route,
    ) -> Result<(), (ErrorCode, String)> {
        let refused = |refusal: Refusal| (crate::refusal::code(refusal), refusal.to_string());
        if topic.topic != self.may_publish {
            if topic.topic.is_dlq() {
                let message = "only the broker writes to a dead-letter twin; publish to its topic";
                return Err((ErrorCode::INVALID_TOPIC, message.to_owned()));
            }
            self.check(Grant::Publish, &topic.name)
                .map_err(|why| (ErrorCode::NOT_PERMITTED, why))?;
            self.may_publish = topic.topic;
        }
        let &Publish { topic_id, partition, producer_id, producer_seq, .. } = publish;
        if partition != ANY_PARTITION && usize::from(partition) >= topic.shards.len() {
            return Err(refused(Refusal::UnknownPartition));
        } else if producer_id == 0 && producer_seq > 0 {
            let message = "a producer_seq needs a producer_id; set both, or neither";
            return Err((ErrorCode::PRODUCER_SEQ_INVALID, message.to_owned()));
        } else if self.unrouted.is_open() {
            return Ok(());
        }
        let passed = self.unrouted.pass(topic_id, producer_id, producer_seq);
        passed.inspect_err(|_| self.fence(publish)).map_err(refused)
    }

    #[cold]
    fn publish_unrouted(&mut self, publish: &Publish<'_>, desk: &mut Desk) -> bool {
        let Some(refusal) = self.resolve(Op::Publish, publish.topic_id, desk) else { return false };
        if refusal.is_fencing() {
            self.fence(publish);
        }
        true
    }

    fn fence(&mut self, publish: &Publish<'_>) {
        let room = self.unrouted.weight() < UNROUTED_MAX;
        self.unrouted.raise(publish.topic_id, publish.producer_id, publish.producer_seq, room);
    }
}
