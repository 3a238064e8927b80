//! The authoriser: what a principal may do with a topic or a group. Every listener asks it, and so
//! does the controller, where the answer has to hold together with a change.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::error::RequestError;
use super::names::DLQ_SUFFIX;

/// What a principal may do with a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    /// Know that it exists, and see its figures. Any other grant includes this.
    See,
    Publish,
    /// Read its messages, their keys and why they failed.
    Consume,
    /// Create, change and delete it and its groups.
    Admin,
}

/// Who a client is, and the topics that it has each [`Grant`] on, as names or prefixes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    /// `None` on a node that lets everyone in. Such a client owns no group, or its groups would be
    /// closed to everybody once the node has tokens.
    pub name: Option<String>,
    pub publish: Vec<String>,
    pub consume: Vec<String>,
    pub admin: Vec<String>,
    /// The groups that it may use, whoever owns them.
    pub groups: Vec<String>,
}

/// What decides who may use a group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub group: String,
    pub owner: Option<String>,
    /// Its topic. A Kafka group has those that it has committed in or subscribes to, which may be
    /// none.
    pub topics: Vec<Arc<str>>,
}

/// A principal lacks the grant that a request needs.
#[derive(Debug, thiserror::Error)]
#[error("this token lacks {0}; add it in tokens_file, or use another token")]
pub struct Denied(&'static str);

/// The prefix that a grant covers, or `None` if the grant is an exact name.
fn prefix_of(grant: &str) -> Option<&str> {
    let is_open_ended = grant.is_empty() || grant.ends_with(['.', '-', '_']);
    grant.strip_suffix('*').or(is_open_ended.then_some(grant))
}

fn covers(grants: &[String], name: &str) -> bool {
    grants
        .iter()
        .any(|grant| prefix_of(grant).map_or(grant == name, |start| name.starts_with(start)))
}

fn covers_topic(grants: &[String], topic: &str) -> bool {
    covers(grants, topic) || topic.strip_suffix(DLQ_SUFFIX).is_some_and(|base| covers(grants, base))
}

/// Whether the grants cover every name that begins with `start`.
fn covers_prefix(grants: &[String], start: &str) -> bool {
    grants.iter().filter_map(|grant| prefix_of(grant)).any(|wider| start.starts_with(wider))
}

impl Principal {
    /// Every client of a node that has no tokens.
    pub fn anonymous() -> Self {
        let all = || vec![String::new()];
        Self { name: None, publish: all(), consume: all(), admin: all(), groups: all() }
    }

    pub fn is_anonymous(&self) -> bool {
        self.name.is_none() && self.check_all(Grant::Admin).is_ok()
    }

    fn holds(&self, grant: Grant, is_enough: impl Fn(&[String]) -> bool) -> bool {
        match grant {
            Grant::See => [&self.publish, &self.consume, &self.admin]
                .into_iter()
                .any(|grants| is_enough(grants)),
            Grant::Publish => is_enough(&self.publish),
            Grant::Consume => is_enough(&self.consume),
            Grant::Admin => is_enough(&self.admin),
        }
    }

    pub fn allows(&self, grant: Grant, topic: &str) -> bool {
        self.holds(grant, |grants| covers_topic(grants, topic))
    }

    /// As [`Principal::allows`], with an error to show to the client.
    pub fn check(&self, grant: Grant, topic: &str) -> Result<(), Denied> {
        Err(Denied(match grant {
            _ if self.allows(grant, topic) => return Ok(()),
            Grant::See => "any grant for the topic",
            Grant::Publish => "the publish grant for the topic",
            Grant::Consume => "the consume grant for the topic",
            Grant::Admin => "the admin grant for the topic",
        }))
    }

    /// Checks that it has a grant on every topic, as a request about the whole cluster needs.
    pub fn check_all(&self, grant: Grant) -> Result<(), Denied> {
        Err(Denied(match grant {
            _ if self.holds(grant, |grants| covers_prefix(grants, "")) => return Ok(()),
            Grant::See => "a grant for all topics",
            Grant::Publish => "the publish grant for all topics",
            Grant::Consume => "the consume grant for all topics",
            Grant::Admin => "the admin grant for all topics",
        }))
    }

    /// Whether there is any topic that it may consume.
    pub fn is_consumer(&self) -> bool {
        !self.consume.is_empty()
    }

    /// Whether it may use a group whatever that group's topics are, which are slow to find.
    pub fn has_group(&self, group: &str, owner: Option<&str>) -> bool {
        owner.is_some() && owner == self.name.as_deref()
            || covers(&self.groups, group)
            || self.check_all(Grant::Admin).is_ok()
    }

    /// Whether it may join a group, settle, commit, describe it and evict its members. Each of
    /// those takes its grant on the topic as well.
    pub fn allows_group(&self, Ownership { group, owner, topics }: &Ownership) -> bool {
        let may_take =
            || topics.is_empty() || topics.iter().any(|topic| self.allows(Grant::Consume, topic));
        // A group that has no topic yet would otherwise be open to everyone.
        let administers =
            || !topics.is_empty() && topics.iter().all(|topic| self.allows(Grant::Admin, topic));
        self.has_group(group, owner.as_deref()) || administers() || owner.is_none() && may_take()
    }

    /// As [`Principal::allows_group`], with an error to show to the client.
    pub fn check_group(&self, ownership: &Ownership) -> Result<(), RequestError> {
        if self.allows_group(ownership) { Ok(()) } else { Err(RequestError::NotOwner) }
    }

    /// Whether it is the same principal as `other`, and may do all that `other` may.
    pub fn includes(&self, other: &Self) -> bool {
        let has_all = |ours: &[String], theirs: &[String], has: fn(&[String], &str) -> bool| {
            theirs.iter().all(|grant| match prefix_of(grant) {
                Some(start) => covers_prefix(ours, start),
                None => has(ours, grant),
            })
        };
        self.name == other.name
            && has_all(&self.publish, &other.publish, covers_topic)
            && has_all(&self.consume, &other.consume, covers_topic)
            && has_all(&self.admin, &other.admin, covers_topic)
            && has_all(&self.groups, &other.groups, covers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn consumer(grant: &str) -> Principal {
        Principal { name: Some("me".into()), consume: vec![grant.into()], ..Principal::default() }
    }

    #[test]
    fn a_grant_is_a_prefix_only_if_it_says_so() {
        for (grant, topic, expected) in [
            ("orders", "orders", true),
            ("orders", "orders.dlq", true),
            ("orders", "orders-payroll", false),
            ("orders", "orders2.dlq", false),
            ("orders", "orders.dlq2", false),
            ("orders.dlq", "orders", false),
            ("orders*", "orders", true),
            ("orders*", "orders2", true),
            ("orders.", "orders.eu", true),
            ("orders-", "orders-eu", true),
            ("orders_", "orders_eu", true),
            ("orders-", "orders", false),
            ("", "any", true),
            ("*", "any", true),
        ] {
            assert_eq!(consumer(grant).allows(Grant::Consume, topic), expected, "{grant} {topic}");
        }
    }

    #[test]
    fn a_name_does_not_include_the_prefix_that_is_spelled_like_it() {
        for (wide, narrow) in [("a*", "a"), ("a*", "a."), ("", "a*"), ("a", "a.dlq")] {
            assert!(consumer(wide).includes(&consumer(narrow)));
            assert!(!consumer(narrow).includes(&consumer(wide)));
        }
        assert!(!consumer("").includes(&Principal { name: Some("you".into()), ..consumer("") }));
    }

    #[test]
    fn a_group_takes_its_owner_a_grant_or_admin_on_all_its_topics() {
        let granted = |grant: &str| Principal { groups: vec![grant.into()], ..consumer("a") };
        let admin = |grant: &str| Principal { admin: vec![grant.into()], ..Principal::default() };
        for (principal, owner, topics, expected) in [
            (consumer("a"), Some("me"), &["a"][..], true),
            (consumer("a"), Some("you"), &["a"], false),
            (consumer("a"), Some("you"), &[], false),
            (consumer("a"), None, &["a"], true),
            (consumer("a"), None, &["b"], false),
            (granted("worker"), Some("you"), &["a"], true),
            (granted("work"), Some("you"), &["a"], false),
            (granted("work*"), Some("you"), &["a"], true),
            (admin("a"), Some("you"), &["a"], true),
            (admin("a"), Some("you"), &["a", "b"], false),
            (admin("a"), Some("you"), &[], false),
            (admin(""), Some("you"), &[], true),
        ] {
            let ownership = Ownership {
                group: "worker".into(),
                owner: owner.map(Into::into),
                topics: topics.iter().map(|topic| (*topic).into()).collect(),
            };
            assert_eq!(principal.allows_group(&ownership), expected, "{principal:?} {ownership:?}");
        }
    }
}
