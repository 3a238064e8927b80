//! Checks who may run a command and where, and starts it.

use std::sync::Arc;

use mortarmq_shards::FORMAT;
use mortarmq_shards::messages::{AdminAnswer, AdminRequest, BackupRequest};
use mortarmq_shards::model::{Limit, Order, RequestError, RulesChange};

use super::grammar::{self, Command};
use super::listing::{View, list};
use super::query::outline;
use super::step::{Outcome, Step, ask};
use super::{
    backup, cluster, explain, groups, peek, permission, replay, replies, scheduled, topics,
};
use crate::auth::{Grant, Token};
use crate::config::Addresses;
use crate::observe::NodeFacts;

/// Reads a command, and answers it if that takes no other core.
pub fn begin(json: &[u8], node: &NodeFacts, addresses: &Addresses, token: Arc<Token>) -> Outcome {
    let command = grammar::parse(json)?;
    match (&command, node.health.redirection()) {
        (Command::LeaderGet {}, ..) => return replies::leader(&node.health, addresses),
        (Command::BrokerStatus {}, ..) => return replies::status(node),
        // Any node that serves has the format in force.
        (Command::ClusterUpgrade {}, ..) => {}
        // Each node has connections of its own.
        (Command::ConnectionsList {}, ..) => {}
        // A pinned snapshot stays on the node that pinned it. The upper half of its id, `cut`, is
        // the epoch in which that node led.
        (
            Command::BackupImage { cut, .. }
            | Command::BackupRead { cut, .. }
            | Command::BackupEnd { cut },
            ..,
        ) if cut >> 32 < node.health.leader_epoch => {}
        (_, Some(leader)) => return Err(RequestError::NotLeader(leader).into()),
        _ => {}
    }
    permission::check(&command, &token.principal)?;
    dispatch(command, *node, addresses.clone(), token)
}

fn dispatch(command: Command, node: NodeFacts, addresses: Addresses, token: Arc<Token>) -> Outcome {
    use AdminAnswer as A;
    use AdminRequest as R;
    let pause = |paused| RulesChange { paused: Some(paused), ..RulesChange::default() };
    match command {
        Command::LeaderGet {} | Command::BrokerStatus {} => {
            unreachable!("every node answers these itself")
        }
        Command::LeaderTransfer { node_id } => {
            ask!(R::Transfer(node_id), A::Leader(id) => replies::number("leader_id", id))
        }
        Command::ClusterStatus {} => cluster::status(addresses),
        Command::ClusterAdd { node_id, peer, client, zone } => {
            cluster::add(node_id, (&peer, &client), zone, addresses)
        }
        Command::ClusterRemove { node_id } => cluster::order(node_id, Order::Remove, addresses),
        Command::ClusterSetAddress { node_id, peer, client } => {
            cluster::set_address(node_id, peer.as_deref(), client.as_deref(), addresses)
        }
        Command::ClusterConfigure(settings) => cluster::configure(settings.change()?),
        Command::TopicsRoutes { topic } => cluster::routes(topic, addresses),
        Command::ClusterSafeToStop { node_id } => cluster::safe_to_stop(node_id),
        Command::BackupBegin {} => backup::step(BackupRequest::Begin),
        Command::BackupImage { cut, from } => {
            backup::step(BackupRequest::ClusterSnapshot(cut, from))
        }
        Command::BackupRead { cut, shard, ranges, bytes } => {
            backup::read(cut, shard, ranges, bytes)
        }
        Command::ClusterUpgrade {} => replies::number("level", FORMAT.into()),
        Command::BackupEnd { cut } => backup::step(BackupRequest::End(cut)),
        Command::TopicsCreate { topic, partitions } => {
            let partitions = u16::try_from(partitions.unwrap_or(0))
                .map_err(|_| RequestError::Quota(Limit::TopicPartitions))?;
            topics::create(topic, partitions)
        }
        Command::TopicsDelete { topic } => {
            ask!(R::DeleteTopic(topic), A::Topic { .. } => replies::deleted())
        }
        Command::TopicsPurge { topic, unread: true } => {
            ask!(R::PurgeUnread(topic), A::Count(purged) => replies::purged(purged, 0))
        }
        Command::TopicsPurge { topic, unread: false } => {
            ask!(R::Purge(topic), A::Purged(purged, cancelled) => replies::purged(purged, cancelled))
        }
        Command::TopicsSalvage { topic } => {
            ask!(R::Salvage(topic), A::Count(count) => replies::number("given_up", count))
        }
        Command::TopicsConfigure(configure) => topics::configure(configure),
        Command::TopicsDescribe { topic } => list(Some(topic), None, token, replies::topic),
        Command::ConnectionsList {} => Ok(Step::ListConnections),
        Command::TopicsList {} => list(None, None, token, replies::topics),
        Command::GroupsCreate(create) => groups::create(create),
        Command::GroupsList { topic } => list(topic, None, token, replies::groups),
        Command::GroupsDescribe { group, topic } => {
            list(topic, Some(group), token, replies::assignment)
        }
        Command::GroupsDelete { group, topic } => {
            ask!(R::DeleteGroup { topic, group }, A::Done => replies::deleted())
        }
        Command::GroupsRules { group, topic } => {
            groups::change_rules(topic, group, RulesChange::default())
        }
        Command::GroupsPause { group, topic } => groups::change_rules(topic, group, pause(true)),
        Command::GroupsResume { group, topic } => groups::change_rules(topic, group, pause(false)),
        Command::GroupsConfigure(configure) => groups::configure(configure),
        Command::GroupsSeek(seek) => {
            // A dry run asks only the shards, which know no owners.
            let request =
                R::ConfigureGroup(seek.topic.clone(), seek.group.clone(), RulesChange::default());
            ask!(request, A::Rules(_) => outline(seek.topic.clone(), |outline| replay::seek(seek, outline)))
        }
        Command::Top {} => {
            list(None, None, token, async move |view: &View| replies::top(view, &node).await)
        }
        Command::Peek(peek) => peek::start(peek.topic.clone(), peek, &token),
        Command::DlqList(peek) => peek::start(format!("{}.dlq", peek.topic), peek, &token),
        Command::DlqRedrive(redrive) => {
            outline(format!("{}.dlq", redrive.topic), |outline| replay::redrive(redrive, &outline))
        }
        Command::ScheduledList(list) => {
            outline(list.topic.clone(), |outline| scheduled::list(list, &outline))
        }
        Command::ScheduledCancel { topic, key, key_base64 } => {
            let key = grammar::key(key.as_deref(), key_base64.as_deref())?;
            outline(topic, |outline| scheduled::cancel(key, &outline))
        }
        Command::ExplainGroup { topic, group } => list(Some(topic), group, token, explain::groups),
        Command::ExplainMessage { topic, partition, sequence } => {
            let shows_failures = token.allows(Grant::Consume, &topic);
            outline(topic, move |outline| {
                explain::message(outline, partition, sequence, shows_failures)
            })
        }
    }
}
