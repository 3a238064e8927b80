//! Publishers to topics that nobody reads, and that have limits of their own.

use super::clients::{Client, Link};
use crate::content::message::Content;
use crate::messages::{
    AdminAnswer, AdminRequest, Op, Outcome, Publish, Requests, ToConnection, ToShard,
};
use crate::model::{LimitsChange, Origin, RequestError, WhenFull};

/// Its limits are beyond what any run reaches, so it must never drop a message.
pub const AGED: &str = "aged";

/// It refuses publishes at its quota, so it must never drop a message, or grow far beyond that.
pub const CAPPED: &str = "capped";
pub const QUOTA_BYTES: u64 = 4000;

pub struct Tenant {
    has_quota: bool,
    /// How many topics it has deleted, if it is the tenant that keeps creating and deleting them.
    deleted: Option<u64>,
    configured: bool,
    waiting: bool,
}

impl Tenant {
    pub fn steady() -> Self {
        Self { has_quota: false, deleted: None, configured: false, waiting: false }
    }

    pub fn capped() -> Self {
        Self { has_quota: true, ..Self::steady() }
    }

    pub fn restless() -> Self {
        Self { deleted: Some(0), ..Self::steady() }
    }

    fn limits(&self) -> LimitsChange {
        if self.has_quota {
            let (max_bytes, when_full) = (Some(Some(QUOTA_BYTES)), Some(WhenFull::Refuse));
            return LimitsChange { max_bytes, when_full, ..LimitsChange::default() };
        }
        let (age_ms, bytes) =
            if self.deleted.is_some() { (700, 6000) } else { (1_800_000, 1 << 30) };
        LimitsChange {
            max_age_ms: Some(Some(age_ms)),
            max_bytes: Some(Some(bytes)),
            ..LimitsChange::default()
        }
    }
}

impl Client for Tenant {
    fn topic(&self) -> String {
        let lasting = if self.has_quota { CAPPED } else { AGED };
        self.deleted.map_or(lasting.to_owned(), |number| format!("brief-{number}"))
    }

    fn connected(&mut self, link: &mut Link<'_>) {
        self.waiting = true;
        link.ask(AdminRequest::ConfigureTopic(self.topic(), self.limits()));
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        self.waiting = false;
        if let ToConnection::Answers { outcomes, .. } = &message
            && matches!(outcomes[..], [Outcome::Refused(RequestError::TopicFull)])
        {
            link.world.count("refused at its quota");
        } else if let ToConnection::Answer(answer) = message {
            self.configured = matches!(answer, Ok(AdminAnswer::Limits(_)));
            link.hang_up = !self.configured;
            if matches!(answer, Ok(AdminAnswer::Topic { .. })) {
                link.world.count("topic deleted");
            }
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        if self.waiting || !self.configured || !link.world.is_stormy() || !link.world.one_in(8) {
            return;
        }
        self.waiting = true;
        if self.deleted.is_some() && link.world.one_in(15) {
            link.ask(AdminRequest::DeleteTopic(self.topic()));
            self.deleted = self.deleted.map(|count| count + 1);
            return;
        }
        // Each message names its topic, so that one that turns up in another shows.
        let number = link.world.rng.u16(..link.route.shards.len() as u16);
        let (key, mut contents) = (link.route.name.as_bytes(), Vec::new());
        let content_bytes = Content::new(key, &[], &[7; 900]).encode(&mut contents);
        let partition = link.route.topic.partition(number);
        let ops =
            vec![Op::Publish(Publish { partition, origin: Origin::default(), content_bytes })];
        let requests = Requests { connection: link.id, ops, contents };
        link.send(link.route.shards[usize::from(number)], ToShard::Requests(requests));
    }

    fn is_waiting(&self) -> bool {
        self.waiting
    }

    fn is_done(&self) -> bool {
        true
    }
}
