//! One client's conversation, as a state machine: bytes, mail and the time go in; bytes and mail
//! come out. `requests`, `asking`, `consuming` and `lending` hold the rest of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use mortarmq::protocol::{ErrorCode, Frame, MAX_FRAME_BYTES, MAX_FRAME_BYTES_BEFORE_CONNECT, Op};
use mortarmq_shards::mail::{Fence, ToConnection, ToController, ToShard};
use mortarmq_shards::model::{ConnectionId, Refusal, TopicId};

use super::answers::Answers;
use super::asking::Asked;
use super::consuming::Consuming;
use super::desk::{Desk, Post, error};
use super::lending::Pulling;
use crate::access::Token;

const CONNECT_MS: u64 = 10_000;
const PROGRESS_MS: u64 = 10_000;
const SILENCE_MS: u64 = 45_000;
/// A slow consumer has until then to catch up with the ERR that says so.
const ABANDON_MS: u64 = SILENCE_MS + 10_000;
/// How often a connection that waits for memory looks again.
const MEMORY_RETRY_MS: u64 = 10;
/// Reading stops at this much unanswered work, or this much unsent output.
const UNANSWERED_MAX_BYTES: usize = 8 << 20;
const UNSENT_MAX_BYTES: usize = 4 << 20;
/// What a connection may hold even when the executor's memory is spent.
const FRUGAL_BYTES: usize = 16 << 10;
pub const READ_BYTES: usize = 256 << 10;

/// What must end before the next request is read.
pub enum Barrier {
    /// Every earlier request has to be answered, and most of that sent.
    Turn,
    Asked(Asked),
    Pull(Pulling),
}

/// How a connection ends: once earlier requests are answered, and not before `at_ms`.
struct Closing {
    farewell: Vec<u8>,
    at_ms: u64,
}

pub struct Session {
    pub id: ConnectionId,
    pub address: String,
    /// Set by CONNECT.
    pub token: Option<Arc<Token>>,
    pub extended: bool,
    /// The topic that it was last found to be allowed to publish to.
    pub may_publish: TopicId,
    /// Why the topic of the next request could not be resolved.
    pub unresolved: Option<Refusal>,
    /// The publishes that were refused before they reached a shard, by their topic's id.
    pub unrouted: Fence<u16>,
    pub barrier: Option<Barrier>,
    pub answers: Answers,
    pub consuming: Consuming,
    pub subscriptions: BTreeMap<u16, super::subscription::Subscription>,
    /// Received, and not yet carried out.
    input: Vec<u8>,
    /// Received by the transport, and not yet passed on.
    withheld: usize,
    pub output: Vec<u8>,
    sent_bytes: usize,
    ended_input: bool,
    closing: Option<Closing>,
    /// When the clocks for CONNECT, for input and for output started.
    opened_ms: u64,
    heard_ms: u64,
    taken_ms: u64,
    counted_bytes: usize,
    pub wants_memory: bool,
}

impl Session {
    pub fn new(id: ConnectionId, address: String, now_ms: u64) -> Self {
        Self {
            id,
            address,
            token: None,
            extended: false,
            may_publish: TopicId(0),
            unresolved: None,
            unrouted: Fence::default(),
            barrier: None,
            answers: Answers::default(),
            consuming: Consuming::default(),
            subscriptions: BTreeMap::new(),
            input: Vec::new(),
            withheld: 0,
            output: Vec::new(),
            sent_bytes: 0,
            ended_input: false,
            closing: None,
            opened_ms: now_ms,
            heard_ms: now_ms,
            taken_ms: now_ms,
            counted_bytes: 0,
            wants_memory: false,
        }
    }

    /// How many bytes to read from the client now.
    pub fn appetite(&mut self, desk: &mut Desk) -> usize {
        let (work, roomy) = (self.answers.weight(), desk.budget.has_room());
        let waits = match &self.barrier {
            Some(Barrier::Pull(_)) => !self.input.is_empty(),
            other => other.is_some(),
        };
        let backed_up = work >= UNANSWERED_MAX_BYTES || self.unsent().len() >= UNSENT_MAX_BYTES;
        let appetite = match self.token {
            _ if waits || backed_up || self.ended_input || self.closing.is_some() => 0,
            None => MAX_FRAME_BYTES_BEFORE_CONNECT,
            _ if roomy => READ_BYTES,
            _ if work + self.unsent().len() >= FRUGAL_BYTES => 0,
            _ if self.unparsed_bytes() < FRUGAL_BYTES => FRUGAL_BYTES,
            _ if desk.budget.grant(self.id) => READ_BYTES,
            _ => {
                self.wants_memory = true;
                0
            }
        };
        if appetite == 0 || self.barrier.is_some() {
            self.heard_ms = desk.now_ms;
        }
        self.note_reading(appetite > 0 || self.closing.is_some(), desk);
        appetite
    }

    /// Moves the start of an unfinished frame to where the next read will continue it.
    pub fn prefill(&self, scratch: &mut [u8]) -> usize {
        let kept =
            if self.input.len() <= scratch.len() - READ_BYTES { self.input.len() } else { 0 };
        scratch[..kept].copy_from_slice(&self.input[..kept]);
        kept
    }

    /// Takes what was read after the `prefilled` bytes. Nothing more means the end of the input.
    pub fn received(&mut self, bytes: &[u8], prefilled: usize, desk: &mut Desk) {
        self.heard_ms = desk.now_ms;
        self.ended_input = bytes.len() == prefilled;
        if prefilled == self.input.len() {
            let used = self.parse(bytes, desk);
            self.input.clear();
            self.input.extend_from_slice(&bytes[used..]);
        } else {
            self.input.extend_from_slice(bytes);
            self.parse_input(desk);
        }
    }

    /// Counts what the transport holds of a frame as input, for the caps, clocks and budget.
    pub fn set_withheld(&mut self, bytes: usize, desk: &mut Desk) {
        if std::mem::replace(&mut self.withheld, bytes) == bytes {
            return;
        }
        self.heard_ms = desk.now_ms;
        // The slack is for the transport's own framing. The exact cap applies to the whole frame.
        if self.token.is_none() && bytes > 2 * MAX_FRAME_BYTES_BEFORE_CONNECT {
            let message = "a frame before CONNECT is at most 4096 bytes; send CONNECT first";
            self.close_with(ErrorCode::BAD_LENGTH, Op::Err, message, desk);
        }
        self.advance(desk);
    }

    fn unparsed_bytes(&self) -> usize {
        self.input.len() + self.withheld
    }

    fn parse_input(&mut self, desk: &mut Desk) {
        let mut input = std::mem::take(&mut self.input);
        input.drain(..self.parse(&input, desk));
        self.input = input;
    }

    /// Carries out whole frames up to a barrier, and returns how many bytes they took.
    fn parse(&mut self, bytes: &[u8], desk: &mut Desk) -> usize {
        let mut rest = bytes;
        desk.drafts.hint_bytes = bytes.len();
        while self.barrier.is_none() && self.closing.is_none() {
            let cap =
                if self.token.is_some() { MAX_FRAME_BYTES } else { MAX_FRAME_BYTES_BEFORE_CONNECT };
            let done = Frame::split(rest, cap).and_then(|frame| match frame {
                Some(frame) => Ok(self.request(frame, desk)?.then(|| frame.wire_bytes())),
                None => Ok(None),
            });
            match done {
                Ok(Some(used)) => rest = &rest[used..],
                Ok(None) => break,
                Err(fault) => self.close_with(fault.code, fault.request_op, fault.message, desk),
            }
        }
        desk.post_drafts(self.id, &mut self.answers);
        if self.closing.is_some() { bytes.len() } else { bytes.len() - rest.len() }
    }

    pub fn on_mail(&mut self, mail: ToConnection, desk: &mut Desk) {
        match mail {
            ToConnection::Answers { shard, outcomes } => self.answers.arrived(shard, outcomes),
            ToConnection::Answer(answer) => {
                self.on_answer(answer, desk);
                self.parse_input(desk);
            }
            mail => self.on_member_mail(mail, desk),
        }
    }

    /// Does whatever has become possible or due.
    pub fn advance(&mut self, desk: &mut Desk) {
        self.wants_memory = false;
        if self.unsent().is_empty() {
            self.taken_ms = desk.now_ms;
        }
        // Becoming a follower ends every membership, even if the node has moved on since.
        let (demotions, leader) = desk.demotions;
        if !self.subscriptions.is_empty() && demotions != self.consuming.demotions {
            let mut farewell = Vec::new();
            desk.refuse(&mut farewell, Op::Err, Refusal::NotLeader(leader));
            self.close(farewell, 0, false, desk);
        }
        loop {
            self.answers.emit(&mut self.output, desk);
            let hurried = !self.input.is_empty() || self.ended_input || self.closing.is_some();
            let pulled = self.lend(hurried, desk);
            let has_turn = self.has_turn();
            let turn = self.barrier.take_if(|barrier| matches!(barrier, Barrier::Turn) && has_turn);
            if !pulled && turn.is_none() {
                break;
            }
            self.parse_input(desk);
        }
        if self.ended_input && self.barrier.is_none() {
            self.close(Vec::new(), 0, true, desk);
        }
        self.check_clocks(desk);
        let is_due = |closing: &&mut Closing| {
            closing.at_ms <= desk.now_ms && self.answers.is_empty() && self.barrier.is_none()
        };
        if let Some(closing) = self.closing.as_mut().filter(is_due) {
            self.output.append(&mut closing.farewell);
        }
        self.account(desk);
    }

    /// Whether a request may begin whose answer can be large.
    pub fn has_turn(&self) -> bool {
        self.answers.is_empty() && self.unsent().len() < UNSENT_MAX_BYTES
    }

    fn check_clocks(&mut self, desk: &mut Desk) {
        let (now_ms, silent_ms) = (desk.now_ms, desk.now_ms - self.heard_ms);
        if !self.unsent().is_empty() && now_ms - self.taken_ms >= SILENCE_MS {
            let message =
                "this client took nothing for 45 s; read faster, or ask for a smaller window";
            self.close_with(ErrorCode::SLOW_CONSUMER, Op::Err, message, desk);
        } else if self.token.is_none() && now_ms - self.opened_ms >= CONNECT_MS {
            self.close_with(
                ErrorCode::AUTH_TIMEOUT,
                Op::Err,
                "no CONNECT came within 10 s; send it first",
                desk,
            );
        } else if self.consuming.is_unread() || self.barrier.is_some() {
            self.heard_ms = now_ms;
        } else if self.unparsed_bytes() > 0 && silent_ms >= PROGRESS_MS {
            let message = "a frame made no progress for 10 s; check its length, and send all of it";
            self.close_with(ErrorCode::MALFORMED_PAYLOAD, Op::Err, message, desk);
        } else if silent_ms >= SILENCE_MS {
            self.close(Vec::new(), 0, true, desk);
        }
    }

    /// When to advance it again, at the latest.
    pub fn due_ms(&self, now_ms: u64) -> u64 {
        let patience_ms = if self.unparsed_bytes() == 0 { SILENCE_MS } else { PROGRESS_MS };
        let clocks = [
            self.token.is_none().then_some(self.opened_ms + CONNECT_MS),
            Some(self.heard_ms + patience_ms),
            (!self.unsent().is_empty()).then_some(self.taken_ms + SILENCE_MS),
            (!self.unsent().is_empty()).then_some(self.taken_ms + ABANDON_MS),
            self.closing.as_ref().map(|closing| closing.at_ms),
            self.wants_memory.then_some(now_ms + MEMORY_RETRY_MS),
        ];
        let ahead = clocks
            .into_iter()
            .flatten()
            .chain(self.delivery_clocks())
            .filter(|due_ms| *due_ms > now_ms);
        ahead.fold(now_ms + SILENCE_MS, u64::min)
    }

    pub fn unsent(&self) -> &[u8] {
        &self.output[self.sent_bytes..]
    }

    pub fn sent(&mut self, bytes: usize, now_ms: u64) {
        (self.sent_bytes, self.taken_ms) = (self.sent_bytes + bytes, now_ms);
        if self.sent_bytes >= self.output.len() / 2 {
            self.output.drain(..std::mem::take(&mut self.sent_bytes));
        }
    }

    /// Gives back the buffers that are empty, and counts the rest against the budget.
    pub fn account(&mut self, desk: &mut Desk) {
        for buffer in [&mut self.input, &mut self.output] {
            if buffer.capacity() > 2 * buffer.len() + 1024
                && (buffer.is_empty() || buffer.capacity() > 4 * READ_BYTES)
            {
                *buffer = buffer.to_vec();
            }
        }
        let buffered = self.input.capacity() + self.withheld + self.output.capacity();
        let bytes = buffered + self.answers.weight() + self.lent_bytes();
        desk.budget.used =
            desk.budget.used + bytes - std::mem::replace(&mut self.counted_bytes, bytes);
        if bytes < 2 * FRUGAL_BYTES {
            desk.budget.release(self.id);
        }
    }

    pub fn close_with(&mut self, code: ErrorCode, op: Op, message: &str, desk: &mut Desk) {
        let mut farewell = Vec::new();
        error(&mut farewell, code, op, message);
        tracing::debug!(address = self.address, %code, "closing a connection: {message}");
        self.close(farewell, if code == ErrorCode::AUTH_FAILED { 101 } else { 0 }, true, desk);
    }

    /// Reads no more. `lost` says that the client is to blame, as far as its deliveries go.
    pub fn close(&mut self, farewell: Vec<u8>, delay_ms: u64, lost: bool, desk: &mut Desk) {
        self.closing.get_or_insert(Closing { farewell, at_ms: desk.now_ms + delay_ms });
        self.barrier.take_if(|barrier| matches!(barrier, Barrier::Turn));
        while let Some(&id) = self.subscriptions.keys().next() {
            self.leave(id, lost, desk);
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    /// Whether nothing more will be sent.
    pub fn is_over(&self, now_ms: u64) -> bool {
        let settled = self.answers.is_empty() && self.barrier.is_none() && self.unsent().is_empty();
        let abandoned = !self.unsent().is_empty() && now_ms - self.taken_ms >= ABANDON_MS;
        self.closing
            .as_ref()
            .is_some_and(|closing| (settled && closing.farewell.is_empty()) || abandoned)
    }

    /// Whether the client may still be working through messages that it was sent.
    pub fn may_be_behind(&self) -> bool {
        self.consuming.has_joined && self.unsent().is_empty()
    }

    /// The connection is gone.
    pub fn end(mut self, desk: &mut Desk) {
        self.close(Vec::new(), 0, true, desk);
        for shard in self.answers.refusers.iter().copied().chain(self.answers.awaited()) {
            desk.posts.push(Post::Shard(shard, ToShard::Closed(self.id)));
        }
        if self.consuming.has_joined {
            desk.posts.push(Post::Admin(ToController::Closed(self.id)));
        }
        desk.budget.used -= self.counted_bytes;
        desk.budget.release(self.id);
    }
}
