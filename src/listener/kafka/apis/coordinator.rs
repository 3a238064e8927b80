//! How a request reaches a group's coordinator, and whether its token may use the group.

use std::collections::BTreeMap;
use std::rc::Rc;

use mortarmq::protocol::MAX_NAME_BYTES;
use mortarmq_shards::catalog::{AdminRequest, CatalogSnapshot, GroupKey, OwnerRequest, Topic};
use mortarmq_shards::groups::messages::{GroupAnswer, GroupRequest, GroupSummary};
use mortarmq_shards::messages::{ShardAnswer, ShardRequest};
use mortarmq_shards::model::{Ownership, Route, ShardId};
use mortarmq_shards::queues::QueueName;

use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::session::Port;

/// The catalog, once it says which shard has each slot.
pub async fn catalog_with_slots(port: &Port) -> Outcome<Rc<CatalogSnapshot>> {
    if port.catalog().await.slots.is_empty() {
        port.ask(AdminRequest::PlaceSlots).await.map_err(Fault::of_group)?;
    }
    // A node that lags may still lack them, and would then say that a group has no offsets.
    let catalog = port.catalog().await;
    if catalog.slots.is_empty() { Err(Code::CoordinatorNotAvailable.into()) } else { Ok(catalog) }
}

/// Sends a request to the shard that coordinates a group.
pub async fn coordinate(port: &Port, group: &str, request: GroupRequest) -> Outcome<GroupAnswer> {
    let shard = catalog_with_slots(port).await?.slots.shard_of(group);
    ask(port, shard.ok_or(Code::CoordinatorNotAvailable)?, request).await
}

async fn ask(port: &Port, shard: ShardId, request: GroupRequest) -> Outcome<GroupAnswer> {
    match port.ask_shard(shard, ShardRequest::Group(request)).await.map_err(Fault::of_group)? {
        ShardAnswer::Group(GroupAnswer::Failed(error)) => Err(error.into()),
        ShardAnswer::Group(answer) => Ok(answer),
        other => unreachable!("{other:?} is not a coordinator's"),
    }
}

/// The named group, or all, as far as a shard knows them.
pub async fn summaries(
    port: &Port,
    shard: ShardId,
    name: Option<&str>,
) -> Outcome<BTreeMap<String, GroupSummary>> {
    match ask(port, shard, GroupRequest::Summarize(name.map(str::to_owned))).await? {
        GroupAnswer::Summaries(summaries) => Ok(summaries),
        other => unreachable!("{other:?} summarizes no group"),
    }
}

pub fn committed_topics<'a>(
    catalog: &'a CatalogSnapshot,
    group: &'a str,
) -> impl Iterator<Item = &'a Route> {
    catalog.kafka_topics(group).map(|(topic, _)| &topic.route)
}

pub fn ownership<'a>(
    catalog: &CatalogSnapshot,
    group: &str,
    committed: impl IntoIterator<Item = &'a Route>,
    summary: &GroupSummary,
) -> Ownership {
    let subscribed = summary.subscriptions.iter().map(|topic| topic.as_str().into());
    Ownership {
        group: group.to_owned(),
        owner: catalog.owners.get(&GroupKey::kafka(group)).cloned(),
        topics: committed.into_iter().map(|route| route.name.clone()).chain(subscribed).collect(),
    }
}

/// Checks a group's name, and that the token may use the group. If one of the `topics` has a
/// native group of the same name, the token must be allowed that one too.
pub async fn check_group<'a>(
    port: &Port,
    group: &str,
    topics: impl IntoIterator<Item = &'a str>,
) -> Outcome {
    if !(1..=MAX_NAME_BYTES).contains(&group.len())
        || group.contains(char::is_control)
        || QueueName::of_dlq_subscription(group).is_some()
    {
        return Err(Code::InvalidGroupId.into());
    }
    let (catalog, token) = (catalog_with_slots(port).await?, port.token());
    let is_native =
        |topic: &&Topic| topic.groups.get(group).is_some_and(|known| !known.rules.is_kafka());
    for Topic { route, .. } in
        topics.into_iter().flat_map(|name| catalog.named(name)).filter(is_native)
    {
        let owner = catalog.owners.get(&GroupKey::native(route.topic, group)).cloned();
        let native = Ownership { group: group.to_owned(), owner, topics: vec![route.name.clone()] };
        token.principal.check_group(&native).map_err(Fault::of_group)?;
    }
    let owner = catalog.owners.get(&GroupKey::kafka(group));
    if token.principal.has_group(group, owner.map(String::as_str)) {
        return Ok(());
    }
    let shard = catalog.slots.shard_of(group).ok_or(Code::CoordinatorNotAvailable)?;
    let summary = summaries(port, shard, Some(group)).await?.remove(group).unwrap_or_default();
    let ownership = ownership(&catalog, group, committed_topics(&catalog, group), &summary);
    token.principal.check_group(&ownership).map_err(Fault::of_group)
}

/// Gives a group to the token, unless it has an owner. That is durable before the coordinator hears
/// of the member, and of two tokens that try at once the second is refused.
pub async fn claim_group(port: &Port, group: &str) -> Outcome {
    let has_owner = port.catalog().await.owners.contains_key(&GroupKey::kafka(group));
    if has_owner || port.token().principal.name.is_none() {
        // The token may have been let in while the group was open, just before another claimed it.
        return check_group(port, group, []).await;
    }
    let claim = AdminRequest::Owner(OwnerRequest::ClaimKafka(group.to_owned()));
    port.ask(claim).await.map(drop).map_err(Fault::of_group)
}
