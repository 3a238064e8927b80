//! Listing, describing and deleting Kafka's groups.

use std::collections::BTreeSet;

use mortarmq_shards::messages::{AdminRequest, GroupAnswer, GroupRequest, GroupView, OwnerRequest};
use mortarmq_shards::model::{RequestError, Role};

use super::hidden_topics::hide_topics;
use super::members::{check_name, coordinate};
use crate::auth::Grant;
use crate::listener::kafka::codec::{NO_OPERATIONS, Parsed, Reader, Writer};
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::kafka::port::Port;

async fn views(port: &Port, names: Option<Vec<String>>) -> Outcome<Vec<GroupView>> {
    match coordinate(port, GroupRequest::Describe(names)).await? {
        GroupAnswer::Groups(groups) => Ok(groups),
        other => unreachable!("{other:?} describes no group"),
    }
}

pub async fn view(port: &Port, name: &str) -> Outcome<Option<GroupView>> {
    check_name(name)?;
    Ok(views(port, Some(vec![name.to_owned()])).await?.pop())
}

pub async fn list(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let [states, kinds] =
        [4, 5].map(|version| r.since(version, |r| r.array(Reader::string)).unwrap_or_default());
    r.finish()?;
    let passes = |filter: &[&str], value: &str| {
        filter.is_empty() || filter.iter().any(|each| each.eq_ignore_ascii_case(value))
    };
    // Clients ask every node, and put the answers together.
    let groups = match port.health.get().role {
        Role::Follower => Ok(Vec::new()),
        _ => views(port, None).await.map_err(|_| Code::CoordinatorLoadInProgress.into()),
    };
    let is_listed = |group: &&GroupView| {
        port.token().principal.allows_group(&group.ownership)
            && passes(&states, &group.state)
            && passes(&kinds, "classic")
    };
    w.throttle(1).code(&groups).structs(
        groups.iter().flatten().filter(is_listed).collect::<Vec<_>>(),
        |w, group| {
            w.string(&group.name)
                .string(&group.protocol_type)
                .since(4, |w| w.string(&group.state))
                .since(5, |w| w.string("classic"))
        },
    );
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
        groups.push((
            name,
            view(port, name).await.map(|group| match group {
                Some(group) => hide_topics(group, &port.token()),
                None => GroupView { state: "Dead".to_owned(), ..GroupView::default() },
            }),
        ));
    }
    w.throttle(1).structs(groups, |w, (name, group)| {
        w.code(&group).string(name);
        let group = group.unwrap_or_default();
        w.string(&group.state)
            .string(&group.protocol_type)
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
    let (group, token) = (view(port, name).await?.ok_or(Code::GroupIdNotFound)?, port.token());
    if !group.topics.iter().all(|route| token.allows(Grant::Admin, &route.name)) {
        return Err(Code::GroupAuthorizationFailed.into());
    }
    coordinate(port, GroupRequest::Forget(name.to_owned())).await?;
    for route in group.topics {
        match port
            .ask(AdminRequest::DeleteGroup {
                topic: route.name.to_string(),
                group: name.to_owned(),
            })
            .await
        {
            Ok(_) | Err(RequestError::UnknownTopic | RequestError::UnknownGroup) => {}
            Err(error) => return Err(Fault::of_group(error)),
        }
    }
    // The sweep for unused groups may have listed it again meanwhile.
    _ = coordinate(port, GroupRequest::Forget(name.to_owned())).await;
    match port.ask(AdminRequest::Owner(OwnerRequest::Release(name.to_owned()))).await {
        // Another principal has taken the name already.
        Ok(_) | Err(RequestError::NotOwner) => Ok(()),
        Err(error) => Err(Fault::of_group(error)),
    }
}
