//! Removes the topics that a token may not see from a group's description. Permission to see a
//! group does not extend to the topics in its members' subscriptions and assignments.

use bytes::Bytes;
use mortarmq_shards::groups::messages::GroupView;

use crate::auth::{Grant, Token};
use crate::listener::kafka::codec::{Reader, Writer};

pub fn hide_topics(mut group: GroupView, owner: Option<&String>, token: &Token) -> GroupView {
    if group.summary.protocol_type == "consumer" && token.principal.check_all(Grant::See).is_err() {
        let is_owner = owner == token.principal.name.as_ref();
        for member in &mut group.members {
            member.metadata = visible_part(&member.metadata, false, token, is_owner);
            member.assignment = visible_part(&member.assignment, true, token, is_owner);
        }
    }
    group
}

/// Filters a subscription or an assignment. Each is a version, an array of topics, and further
/// fields. Those can name topics too, in an assignor's own format, so only the group's owner gets
/// them, and only if no topic is hidden. Otherwise the result is version 0, without them.
fn visible_part(bytes: &Bytes, has_partitions: bool, token: &Token, is_owner: bool) -> Bytes {
    let mut r = Reader::new(bytes);
    let _version = r.i16();
    let mut topics = r.array(|r| (r.string(), has_partitions.then(|| r.array(Reader::i32))));
    let count = topics.len();
    topics.retain(|(name, _)| token.allows(Grant::See, name));
    if r.check().is_err() {
        return Bytes::new();
    } else if is_owner && topics.len() == count {
        return bytes.clone();
    }
    let mut w = Writer::default();
    w.i16(0).array(topics, |w, (name, partitions)| match partitions {
        Some(numbers) => w.string(name).array(numbers, Writer::i32),
        None => w.string(name),
    });
    w.bytes(&[]);
    w.out.into()
}
