//! Listing, describing and deleting Kafka's groups.

use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future::yield_now;
use mortarmq_shards::catalog::{AdminRequest, GroupKey, OwnerRequest};
use mortarmq_shards::groups::messages::{
    GroupAnswer, GroupRequest, GroupSummary, GroupView, RebalancePhase,
};
use mortarmq_shards::model::RequestError;

use super::coordinator::{
    catalog_with_slots, check_group, committed_topics, coordinate, ownership, summaries,
};
use super::hidden_topics::hide_topics;
use crate::auth::Grant;
use crate::listener::kafka::codec::{NO_OPERATIONS, Parsed, Reader, Writer};
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::session::Port;

/// The memory of a member in an answer, besides the bytes that members exchange.
const MEMBER_BYTES: usize = 400;
/// A group takes the memory of so many lines of a listing.
const GROUP_WEIGHT: usize = 3;
/// How many groups are looked at in one turn of the executor.
const TURN: usize = 1024;

fn state(phase: RebalancePhase) -> &'static str {
    match phase {
        RebalancePhase::Empty => "Empty",
        RebalancePhase::Joining => "PreparingRebalance",
        RebalancePhase::Syncing => "CompletingRebalance",
        RebalancePhase::Stable => "Stable",
    }
}

/// A group, if it exists. One that has only offsets or an owner is empty.
pub async fn view(port: &Port, name: &str) -> Outcome<Option<GroupView>> {
    check_group(port, name, []).await?;
    let view = match coordinate(port, name, GroupRequest::Describe(name.to_owned())).await? {
        GroupAnswer::Described(view) => view,
        other => unreachable!("{other:?} describes no group"),
    };
    let catalog = port.catalog().await;
    let is_in_catalog = || {
        catalog.owners.contains_key(&GroupKey::kafka(name))
            || committed_topics(&catalog, name).next().is_some()
    };
    Ok(view.or_else(|| is_in_catalog().then(GroupView::default)))
}

/// The groups that this node coordinates and the token may use. Clients ask every node, and put the
/// answers together.
async fn groups_here(port: &Port) -> Outcome<BTreeMap<String, (RebalancePhase, String)>> {
    let (catalog, token) = (catalog_with_slots(port).await?, port.token());
    let _turn = port.begin_listing(GROUP_WEIGHT * catalog.group_count()).await;
    let map = port.map.borrow().clone();
    let (mut groups, mut shards) = (BTreeMap::new(), BTreeSet::new());
    let mut add = async |(at, (name, summary)): (usize, (String, GroupSummary))| {
        let ownership = || ownership(&catalog, &name, committed_topics(&catalog, &name), &summary);
        if !groups.contains_key(&name)
            && (token.principal.has_group(&name, None)
                || token.principal.allows_group(&ownership()))
        {
            groups.insert(name, (summary.phase, summary.protocol_type));
        }
        if at % TURN == TURN - 1 {
            yield_now().await;
        }
    };
    let mut coordinated = BTreeSet::new();
    for shard in catalog.slots.shards() {
        let lead = map.lead(shard).ok_or(Code::CoordinatorNotAvailable)?;
        if lead.node_id == port.shared.node_id {
            for group in summaries(port, shard, None).await?.into_iter().enumerate() {
                // Its subscriptions may close it to the token, though its commits would not.
                coordinated.extend((!token.principal.is_anonymous()).then(|| group.1.0.clone()));
                add(group).await;
            }
            shards.insert(shard);
        }
    }
    let others =
        catalog.kafka_groups().map(|(name, ..)| name).chain(catalog.owned_kafka_groups(""));
    let is_here = |name: &&String| {
        catalog.slots.shard_of(name).is_some_and(|shard| shards.contains(&shard))
            && !coordinated.contains(*name)
    };
    for group in others.filter(is_here).map(|name| (name.clone(), Default::default())).enumerate() {
        add(group).await;
    }
    Ok(groups)
}

pub async fn list(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let [states, kinds] =
        [4, 5].map(|version| r.since(version, |r| r.array(Reader::string)).unwrap_or_default());
    r.finish()?;
    let passes = |filter: &[&str], value: &str| {
        filter.is_empty() || filter.iter().any(|each| each.eq_ignore_ascii_case(value))
    };
    use RebalancePhase::{Empty, Joining, Stable, Syncing};
    let phases = [Empty, Joining, Syncing, Stable].into_iter();
    let phases = Vec::from_iter(phases.filter(|phase| passes(&states, state(*phase))));
    let is_classic = passes(&kinds, "classic");
    let groups = groups_here(port).await.map_err(|_| Code::CoordinatorLoadInProgress.into());
    let listed =
        (groups.iter().flatten()).filter(|(_, (phase, _))| is_classic && phases.contains(phase));
    w.throttle(1).code(&groups).structs(listed.collect::<Vec<_>>(), |w, (name, (phase, kind))| {
        w.string(name)
            .string(kind)
            .since(4, |w| w.string(state(*phase)))
            .since(5, |w| w.string("classic"))
    });
    Ok(())
}

/// Reads group names in the order given, without duplicates.
fn names<'a>(r: &mut Reader<'a>) -> Vec<&'a str> {
    let mut seen = BTreeSet::new();
    r.array(Reader::string).into_iter().filter(|name| seen.insert(*name)).collect()
}

pub async fn describe(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (names, _operations) = (names(r), r.since(3, Reader::bool));
    r.finish()?;
    let mut groups = Vec::new();
    for name in names {
        let group = view(port, name).await;
        let members = group.iter().flatten().flat_map(|group| &group.members);
        let sizes = members.map(|it| MEMBER_BYTES + it.metadata.len() + it.assignment.len());
        port.make_room(sizes.sum()).await;
        groups.push((name, group));
        if groups.len() % TURN == 0 {
            yield_now().await;
        }
    }
    let (catalog, token) = (port.catalog().await, port.token());
    w.throttle(1).structs(groups, |w, (name, group)| {
        let state = match &group {
            Ok(Some(group)) => state(group.summary.phase),
            Ok(None) => "Dead",
            Err(_) => "",
        };
        w.code(&group).string(name).string(state);
        let owner = catalog.owners.get(&GroupKey::kafka(name));
        let group = hide_topics(group.ok().flatten().unwrap_or_default(), owner, &token);
        w.string(&group.summary.protocol_type)
            .string(&group.protocol)
            .structs(group.members, |w, member| {
                let host = member.address.rsplit_once(':').unwrap_or_default().0;
                w.string(&member.id)
                    .since(4, |w| w.nullable_string(member.instance.as_deref()))
                    .string(&member.client_id)
                    .string(&format!("/{host}"))
                    .bytes(&member.metadata)
                    .bytes(&member.assignment)
            })
            .since(3, |w| w.i32(NO_OPERATIONS))
    });
    Ok(())
}

pub async fn delete(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let names = names(r);
    r.finish()?;
    let mut outcomes = Vec::new();
    for name in names {
        outcomes.push((name, delete_one(port, name).await));
    }
    w.throttle(0).structs(outcomes, |w, (name, outcome)| w.string(name).code(&outcome));
    Ok(())
}

async fn delete_one(port: &Port, name: &str) -> Outcome {
    view(port, name).await?.ok_or(Code::GroupIdNotFound)?;
    let (catalog, token) = (port.catalog().await, port.token());
    if !committed_topics(&catalog, name).all(|route| token.allows(Grant::Admin, &route.name)) {
        return Err(Code::GroupAuthorizationFailed.into());
    }
    coordinate(port, name, GroupRequest::Forget(name.to_owned())).await?;
    for route in committed_topics(&catalog, name) {
        let (topic, group) = (route.name.to_string(), name.to_owned());
        match port.ask(AdminRequest::DeleteGroup { topic, group }).await {
            Ok(_) | Err(RequestError::UnknownTopic | RequestError::UnknownGroup) => {}
            Err(error) => return Err(Fault::of_group(error)),
        }
    }
    match port.ask(AdminRequest::Owner(OwnerRequest::Release(name.to_owned()))).await {
        // Another principal has taken the name already.
        Ok(_) | Err(RequestError::NotOwner) => Ok(()),
        Err(error) => Err(Fault::of_group(error)),
    }
}
