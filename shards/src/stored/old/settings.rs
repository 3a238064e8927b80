//! Topics' limits and groups' rules, each in the part of format 1 and the part that format 2 added.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::model::{GroupId, TopicId};
use crate::partition::compact::{Cleanup, Lags};
use crate::partition::deliver::{GroupKind, GroupRules};
use crate::partition::retain::{DEFAULT_AGE_MS, DefaultAge};
use crate::shard::Command;

#[derive(Deserialize)]
pub struct Limits {
    retention_ms: Option<u64>,
    max_age_ms: Option<u64>,
    max_bytes: Option<u64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct LimitsTail {
    when_full: WhenFull,
    dedup_window_ms: Option<u64>,
    firm_retention: bool,
    cleanup: Cleanup,
    lags: Lags,
}

#[derive(Deserialize)]
pub struct Rules {
    lease_ms: Option<u64>,
    max_attempts: Option<u16>,
    backoff_ms: Option<u64>,
    ordered: bool,
    paused: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct RulesTail {
    shared: bool,
    max_backoff_ms: Option<u64>,
    kafka: bool,
    max_age_ms: Option<u64>,
    letters_to: Option<GroupId>,
}

/// The tails in a state. Those that are the default are left out.
#[derive(Default, Deserialize)]
pub struct Tails {
    limits: BTreeMap<TopicId, LimitsTail>,
    rules: BTreeMap<GroupId, RulesTail>,
}

impl Tails {
    pub fn limits(&self, topic: TopicId, head: Limits) -> TopicLimits {
        limits(head, self.limits.get(&topic).copied().unwrap_or_default())
    }

    pub fn rules(&self, group: GroupId, head: Rules) -> GroupRules {
        rules(head, self.rules.get(&group).copied().unwrap_or_default())
    }
}

#[allow(clippy::needless_update, reason = "later settings keep their defaults")]
fn limits(head: Limits, tail: LimitsTail) -> TopicLimits {
    let Limits { retention_ms, max_age_ms, max_bytes } = head;
    let LimitsTail { when_full, dedup_window_ms, firm_retention, cleanup, lags } = tail;
    // Only Kafka's listener made a retention firm, and it stored its default as if that had been
    // set.
    let is_default = |age_ms| firm_retention && age_ms == Some(DEFAULT_AGE_MS);
    let default_age = match (is_default(max_age_ms), is_default(retention_ms)) {
        (true, _) if retention_ms <= max_age_ms => DefaultAge::Limit,
        (true, _) | (_, true) => DefaultAge::Retention,
        (false, false) => DefaultAge::None,
    };
    TopicLimits {
        retention_ms: retention_ms.filter(|_| !is_default(retention_ms)),
        max_age_ms: max_age_ms.filter(|_| !is_default(max_age_ms)),
        max_bytes,
        when_full,
        dedup_window_ms,
        default_age,
        keeps_max_bytes: firm_retention,
        cleanup,
        lags,
        ..TopicLimits::default()
    }
}

pub fn rules(head: Rules, tail: RulesTail) -> GroupRules {
    let kind = match (tail.kafka, tail.shared) {
        (true, _) => GroupKind::Kafka,
        (false, true) => GroupKind::Shared,
        (false, false) => GroupKind::Assigned,
    };
    GroupRules {
        kind,
        lease_ms: head.lease_ms,
        max_attempts: head.max_attempts,
        backoff_ms: head.backoff_ms,
        ordered: head.ordered,
        paused: head.paused,
        max_backoff_ms: tail.max_backoff_ms,
        max_age_ms: tail.max_age_ms,
        letters_to: tail.letters_to,
    }
}

pub fn configure_topic((topic, head): (TopicId, Limits)) -> Command {
    limit_topic((topic, head, LimitsTail::default()))
}

pub fn limit_topic((topic, head, tail): (TopicId, Limits, LimitsTail)) -> Command {
    Command::ConfigureTopic(topic, limits(head, tail))
}

pub fn configure_group((group, head): (GroupId, Rules)) -> Command {
    rule_group((group, head, RulesTail::default()))
}

pub fn rule_group((group, head, tail): (GroupId, Rules, RulesTail)) -> Command {
    Command::ConfigureGroup(group, rules(head, tail))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_seven_days_from_kafkas_listener_is_the_default() {
        let (day, week, year) = (Some(86_400_000), Some(DEFAULT_AGE_MS), Some(31_536_000_000));
        for (is_kafkas, retention_ms, max_age_ms, expected) in [
            (true, week, week, (week, week, true)),
            (true, year, week, (year, None, false)),
            (true, week, day, (day, day, false)),
            (true, day, day, (day, day, false)),
            (false, None, week, (None, week, false)),
        ] {
            let tail = LimitsTail { firm_retention: is_kafkas, ..LimitsTail::default() };
            let read = limits(Limits { retention_ms, max_age_ms, max_bytes: None }, tail);
            assert_eq!(
                (read.guaranteed_retention_ms(), read.age_limit_ms(), read.has_default_limit()),
                expected
            );
        }
    }
}
