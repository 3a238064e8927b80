//! Adds up what a topic that has a quota holds on each shard, and tells each shard of the others.

use std::collections::{BTreeMap, BTreeSet};

use super::envelopes::Envelopes;
use crate::messages::ShardMessage;
use crate::model::{ShardId, TopicId};

#[derive(Debug, Default)]
pub struct QuotaUsage {
    topics: BTreeMap<TopicId, BTreeMap<ShardId, Share>>,
    changed: BTreeSet<TopicId>,
}

#[derive(Debug)]
struct Share {
    bytes: u64,
    /// What the shard was last told that the others hold.
    told: Option<u64>,
}

impl QuotaUsage {
    /// Takes a shard's report. `None` says that the topic no longer has a quota there. The
    /// shard is answered even if nothing has changed.
    pub fn on_usage(&mut self, shard: ShardId, usage: Vec<(TopicId, Option<u64>)>) {
        for (topic, bytes) in usage {
            let shares = self.topics.entry(topic).or_default();
            match bytes {
                Some(bytes) => shares.insert(shard, Share { bytes, told: None }),
                None => shares.remove(&shard),
            };
            if shares.is_empty() {
                self.topics.remove(&topic);
            }
            self.changed.insert(topic);
        }
    }

    /// It says nothing of a topic until each shard that is `awaited` has reported, since one could
    /// hold it all.
    pub fn send_changes<'a>(
        &mut self,
        awaited: impl Fn(TopicId) -> &'a [ShardId],
        out: &mut Envelopes,
    ) {
        let mut by_shard: BTreeMap<ShardId, Vec<_>> = BTreeMap::new();
        for topic in std::mem::take(&mut self.changed) {
            let Some(shares) = self.topics.get_mut(&topic) else { continue };
            if !awaited(topic).iter().all(|shard| shares.contains_key(shard)) {
                continue;
            }
            let total: u64 = shares.values().map(|share| share.bytes).sum();
            for (shard, share) in shares {
                let elsewhere = total - share.bytes;
                if share.told.replace(elsewhere) != Some(elsewhere) {
                    by_shard.entry(*shard).or_default().push((topic, elsewhere));
                }
            }
        }
        for (shard, usage) in by_shard {
            out.tell_shard(shard, ShardMessage::UsageElsewhere(usage));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::internal::Envelope;

    /// Takes a shard's report, and returns what each shard is told.
    fn controller(awaited: &[ShardId]) -> impl FnMut(u16, Option<u64>) -> Vec<(u16, u64)> {
        let mut usage = QuotaUsage::default();
        move |shard, bytes| {
            let mut out = Envelopes::default();
            usage.on_usage(ShardId(shard), vec![(TopicId(1), bytes)]);
            usage.send_changes(|_| awaited, &mut out);
            let told = out.drain().map(|message| match message {
                Envelope::Order(shard, _, ShardMessage::UsageElsewhere(usage)) => {
                    (shard.0, usage[0].1)
                }
                other => panic!("{other:?}"),
            });
            told.collect()
        }
    }

    #[test]
    fn a_shard_that_has_not_reported_is_not_taken_to_be_empty() {
        let mut report = controller(&[ShardId(0), ShardId(1)]);
        assert_eq!(report(0, Some(10)), []);
        assert_eq!(report(1, Some(5)), [(0, 5), (1, 10)]);
    }

    #[test]
    fn each_shard_hears_what_the_others_hold_when_that_changes() {
        let mut report = controller(&[]);
        assert_eq!(report(0, Some(10)), [(0, 0)]);
        assert_eq!(report(1, Some(5)), [(0, 5), (1, 10)]);
        assert_eq!(report(1, Some(7)), [(0, 7), (1, 10)]);
        assert_eq!(report(0, None), [(1, 0)]);
    }
}
