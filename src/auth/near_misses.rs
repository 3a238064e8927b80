//! Finds the topics whose names start with a grant that does not cover them. An operator who took
//! the grant for a prefix would otherwise learn of it from refused clients.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use mortarmq_shards::model::Grant;
use mortarmq_shards::model::names::DLQ_SUFFIX;

use super::tokens_file::Tokens;

/// One sentence for each such grant, with its topics and the fix.
pub fn near_misses(tokens: &Tokens, topics: &BTreeSet<String>) -> Vec<String> {
    let mut sentences = Vec::new();
    for token in tokens.iter() {
        let principal = &token.principal;
        for (grant, key, names) in [
            (Grant::Publish, "publish", &principal.publish),
            (Grant::Consume, "consume", &principal.consume),
            (Grant::Admin, "admin", &principal.admin),
        ] {
            for name in names {
                let lost: BTreeSet<_> = topics
                    .range::<str, _>((Included(name.as_str()), Unbounded))
                    .map(String::as_str)
                    .take_while(|topic| topic.starts_with(name))
                    .filter(|topic| !principal.allows(grant, topic))
                    .collect();
                // Leave out a dead-letter topic whose own topic is named.
                let named: Vec<_> = lost
                    .iter()
                    .filter(|topic| {
                        topic.strip_suffix(DLQ_SUFFIX).is_none_or(|base| !lost.contains(base))
                    })
                    .map(|topic| format!("{topic:?}"))
                    .collect();
                if !named.is_empty() {
                    sentences.push(format!(
                        "the {key} grant {name:?} of the token {:?} names one topic, and no longer \
                         covers {}; if it should, add them, or write \"{name}*\"",
                        token.name(),
                        named.join(", "),
                    ));
                }
            }
        }
    }
    sentences
}
